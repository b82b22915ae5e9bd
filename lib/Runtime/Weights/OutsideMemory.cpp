// Tells memory that only PyTorch writes to from memory that others can.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/OutsideMemory.h"
#include "husk/Runtime/Executable.h"

#include <c10/core/impl/COW.h>

#include <fstream>
#include <mutex>
#include <sstream>
#include <unordered_map>

namespace husk::runtime {
namespace {

enum class Trust : uint8_t { None, Checkpoint, Frozen };

/// What has been found out about each storage that is not plainly PyTorch's.
/// Each entry's weak reference keeps its address from being used again.
struct Findings {
  struct Finding {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    /// A storage can be given other memory, as by `share_memory_`.
    const void *data;
    Trust trust;
  };

  static Findings &get() {
    // Never destroyed: a program may run while the process exits.
    static auto *instance = new Findings;
    return *instance;
  }

  // Call these with the lock.
  std::optional<Trust> find(const c10::Storage &storage) const {
    auto found = known.find(storage.unsafeGetStorageImpl());
    if (found == known.end() || found->second.data != storage.data())
      return std::nullopt;
    return found->second.trust;
  }
  void add(const c10::Storage &storage, Trust trust) {
    if (known.size() >= nextSweep) {
      std::erase_if(known,
                    [](auto &entry) { return entry.second.storage.expired(); });
      nextSweep = 2 * known.size() + 64;
    }
    known.insert_or_assign(
        storage.unsafeGetStorageImpl(),
        Finding{storage.getWeakStorageImpl(), storage.data(), trust});
  }

  std::mutex mutex;
  std::unordered_map<c10::StorageImpl *, Finding> known;
  size_t nextSweep = 0;
};

} // namespace

bool isInPrivateFileMapping(const void *data) {
  auto address = reinterpret_cast<uintptr_t>(data);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    char *rest = nullptr;
    uintptr_t start = std::strtoull(line.c_str(), &rest, 16);
    if (address < start || address >= std::strtoull(rest + 1, &rest, 16))
      continue;
    std::string permissions, offset, device;
    uint64_t inode = 0;
    std::istringstream(rest) >> permissions >> offset >> device >> inode;
    return permissions.ends_with('p') && inode != 0;
  }
  return false;
}

/// Whether PyTorch was given it with a closure that gives it back, which is how
/// it takes the memory of an array, a buffer or a DLPack capsule.
static bool isBorrowed(const c10::Storage &storage) {
  static const c10::DeleterFnPtr callClosure =
      c10::InefficientStdFunctionContext::makeDataPtr(nullptr, {}, c10::kCPU)
          .get_deleter();
  return storage.data_ptr().get_deleter() == callClosure;
}

bool isOutsideMemory(const c10::Storage &storage) {
  namespace cow = c10::impl::cow;
  Findings &findings = Findings::get();
  std::scoped_lock lock(findings.mutex);
  if (std::optional<Trust> trust = findings.find(storage))
    return trust == Trust::None;

  const c10::StorageImpl &impl = *storage.unsafeGetStorageImpl();
  // `Tensor.numpy` leaves its mark by forbidding a resize.
  bool isLent = impl.allocator() && !impl.resizable();
  if (!isLent &&
      (cow::has_simple_data_ptr(impl) || cow::is_cow_data_ptr(impl.data_ptr())))
    return false;
  bool isCheckpoint =
      !isBorrowed(storage) && isInPrivateFileMapping(storage.data());
  findings.add(storage, isCheckpoint ? Trust::Checkpoint : Trust::None);
  return !isCheckpoint;
}

bool isVouchedFor(const c10::Storage &storage) {
  Findings &findings = Findings::get();
  std::scoped_lock lock(findings.mutex);
  return findings.find(storage).value_or(Trust::None) != Trust::None;
}

void noteExport(const c10::Storage &storage) {
  Findings &findings = Findings::get();
  std::scoped_lock lock(findings.mutex);
  if (findings.find(storage) != Trust::Frozen)
    findings.add(storage, Trust::None);
}

void freezeStorage(const c10::Storage &storage) {
  Findings &findings = Findings::get();
  std::scoped_lock lock(findings.mutex);
  findings.add(storage, Trust::Frozen);
}

} // namespace husk::runtime
