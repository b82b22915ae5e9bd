// Notices writes to the storage of a tensor.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/StorageWatch.h"
#include "Weights/OutsideMemory.h"

#include <ATen/ops/record_stream_ops.h>
#include <c10/core/impl/COW.h>
#include <c10/util/ParallelGuard.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_map>

namespace husk::runtime {

using Flag = std::atomic<bool>;

namespace {
/// The storages that have not been seen to be written since they were armed.
/// Each entry's weak reference keeps its address from being used again.
struct Watches {
  struct Watch {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::shared_ptr<Flag> wasWritten;
  };

  static Watches &get() {
    // Never destroyed: tensors may be written while the process exits.
    static auto *instance = new Watches;
    return *instance;
  }
  Watches();

  /// Call it with the lock.
  void noteWrite(c10::StorageImpl *storage) {
    if (auto watch = pending.extract(storage))
      *watch.mapped().wasWritten = true;
  }

  std::mutex mutex;
  std::unordered_map<c10::StorageImpl *, Watch> pending;
  size_t nextSweep = 0;
  torch::Library library{torch::Library::IMPL, "aten",
                         c10::DispatchKey::BackendSelect, __FILE__, __LINE__};
};
} // namespace

static bool isCopyOnWrite(c10::StorageImpl *storage) {
  return c10::impl::cow::is_cow_data_ptr(
      storage->_mutable_data_ptr_no_checks());
}

#if __has_include(<c10/core/StorageMaterializer.h>)

/// PyTorch calls this before it hands out a writable pointer, and then unhooks
/// it.
static void onWrite(c10::StorageImpl *storage) {
  Watches &watches = Watches::get();
  std::scoped_lock lock(watches.mutex);
  watches.noteWrite(storage);
  if (isCopyOnWrite(storage)) {
    // PyTorch forbids this in parallel loops for fear of the race that the lock
    // prevents. The user did not ask for copy-on-write, so it must not fail.
    c10::ParallelGuard serial(false);
    c10::impl::cow::materialize_cow(storage);
  }
}

static bool arm(c10::StorageImpl *storage) {
  if (storage->has_materializer() && !isCopyOnWrite(storage))
    return false;
  // A storage takes one hook at a time, and `torch._lazy_clone` sets its own
  // unless the storage is copy-on-write already. So make it that, with no
  // other owner, and let `onWrite` do the work of both hooks.
  c10::impl::cow::lazy_clone_storage(*storage);
  storage->clear_materializer();
  storage->set_materializer(onWrite);
  return true;
}

static bool isArmed(c10::StorageImpl *) { return true; }

#else

/// Only memory that is its own deleter's argument can be copy-on-write. That of
/// a checkpoint is made so, and its former owner kept here.
static void simplify(c10::StorageImpl *storage) {
  static auto *mutex = new std::mutex;
  static auto *owners = new std::unordered_multimap<void *, c10::DataPtr>;
  auto release = [](void *data) {
    std::unique_lock lock(*mutex);
    auto owner = owners->extract(data);
    lock.unlock(); // It may be the last to hold another storage.
  };
  c10::DataPtr &pointer = storage->_mutable_data_ptr_no_checks();
  c10::DataPtr simple(pointer.get(), pointer.get(), release, pointer.device());
  std::scoped_lock lock(*mutex);
  owners->emplace(simple.get(), std::move(pointer));
  storage->set_data_ptr_noswap(std::move(simple));
}

/// Older releases of torch have no hook. There a storage is made copy-on-write,
/// with no other owner, and the first request for a writable pointer ends that.
static bool arm(c10::StorageImpl *storage) {
  if (!c10::impl::cow::has_simple_data_ptr(*storage) &&
      !isCopyOnWrite(storage) && isInPrivateFileMapping(storage->data()))
    simplify(storage);
  return c10::impl::cow::lazy_clone_storage(*storage).defined();
}

static bool isArmed(c10::StorageImpl *storage) {
  return isCopyOnWrite(storage);
}

#endif

/// A GPU's allocator takes copy-on-write memory for somebody else's, and would
/// ignore the call. So the watch ends first, until the weight's next use.
static void recordStream(c10::DispatchKeySet keys, at::Tensor &tensor,
                         c10::Stream stream) {
  if (tensor.has_storage()) {
    c10::StorageImpl *storage = tensor.storage().unsafeGetStorageImpl();
    Watches &watches = Watches::get();
    std::unique_lock lock(watches.mutex);
    bool isWatched = watches.pending.contains(storage);
    lock.unlock();
    if (isWatched)
      storage->mutable_data_ptr();
  }
  at::_ops::record_stream::redispatch(
      keys.remove(c10::DispatchKey::BackendSelect), tensor, stream);
}

Watches::Watches() { library.impl("record_stream", TORCH_FN(recordStream)); }

static std::shared_ptr<Flag> watch(const c10::Storage &owner) {
  c10::StorageImpl *storage = owner.unsafeGetStorageImpl();
  Watches &watches = Watches::get();
  std::scoped_lock lock(watches.mutex);
  if (!isArmed(storage))
    watches.noteWrite(storage);
  if (auto found = watches.pending.find(storage);
      found != watches.pending.end())
    return found->second.wasWritten;
  if (!arm(storage))
    return nullptr;

  if (watches.pending.size() >= watches.nextSweep) {
    std::erase_if(watches.pending,
                  [](auto &entry) { return entry.second.storage.expired(); });
    watches.nextSweep = 2 * watches.pending.size() + 64;
  }
  auto flag = std::make_shared<Flag>(false);
  watches.pending.emplace(storage,
                          Watches::Watch{owner.getWeakStorageImpl(), flag});
  return flag;
}

static int64_t getVersion(const at::Tensor &tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

StorageStamp::StorageStamp(const at::Tensor &tensor)
    : isOutside(isOutsideMemory(tensor.storage())),
      data(tensor.storage().data()), wasWritten(watch(tensor.storage())),
      version(getVersion(tensor)) {
  // With somebody else's hook on it, a write would go unreported.
  isOutside |= !wasWritten && !isVouchedFor(tensor.storage());
}

bool StorageStamp::isCurrent(const at::Tensor &tensor) const {
  return !isOutside && tensor.storage().data() == data &&
         (wasWritten
              ? !*wasWritten && isArmed(tensor.storage().unsafeGetStorageImpl())
              : getVersion(tensor) == version);
}

} // namespace husk::runtime
