// Notices writes to the storage of a tensor.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "StorageWatch.h"

#include <c10/core/impl/COW.h>
#include <c10/util/ParallelGuard.h>

#include <mutex>
#include <unordered_map>

namespace husk::runtime {

using Flag = std::atomic<bool>;

#if __has_include(<c10/core/StorageMaterializer.h>)

namespace {
/// The storages whose hook is set and has not fired. Each entry's weak
/// reference keeps its address from being used again.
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

  std::mutex mutex;
  std::unordered_map<c10::StorageImpl *, Watch> pending;
  size_t nextSweep = 0;
};
} // namespace

/// PyTorch calls this before it hands out a writable pointer, and then unhooks
/// it.
static void onWrite(c10::StorageImpl *storage) {
  Watches &watches = Watches::get();
  std::scoped_lock lock(watches.mutex);
  if (auto watch = watches.pending.extract(storage))
    *watch.mapped().wasWritten = true;
  if (c10::impl::cow::is_cow_data_ptr(storage->_mutable_data_ptr_no_checks())) {
    // PyTorch forbids this in parallel loops for fear of the race that the lock
    // prevents. The user did not ask for copy-on-write, so it must not fail.
    c10::ParallelGuard serial(false);
    c10::impl::cow::materialize_cow(storage);
  }
}

static std::shared_ptr<Flag> watch(const c10::Storage &storage) {
  Watches &watches = Watches::get();
  std::scoped_lock lock(watches.mutex);
  c10::StorageImpl *impl = storage.unsafeGetStorageImpl();
  if (auto found = watches.pending.find(impl); found != watches.pending.end())
    return found->second.wasWritten;
  if (impl->has_materializer() &&
      !c10::impl::cow::is_cow_data_ptr(impl->data_ptr()))
    return nullptr;

  // A storage takes one hook at a time, and `torch._lazy_clone` sets its own
  // unless the storage is copy-on-write already. So make it that, with no
  // other owner, and let `onWrite` do the work of both hooks.
  c10::impl::cow::lazy_clone_storage(*impl);
  impl->clear_materializer();
  impl->set_materializer(onWrite);

  if (watches.pending.size() >= watches.nextSweep) {
    std::erase_if(watches.pending,
                  [](auto &entry) { return entry.second.storage.expired(); });
    watches.nextSweep = 2 * watches.pending.size() + 64;
  }
  auto flag = std::make_shared<Flag>(false);
  watches.pending.emplace(impl,
                          Watches::Watch{storage.getWeakStorageImpl(), flag});
  return flag;
}

#else

/// Older releases of torch have no hook.
static std::shared_ptr<Flag> watch(const c10::Storage &) { return nullptr; }

#endif

static int64_t getVersion(const at::Tensor &tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

StorageStamp::StorageStamp(const at::Tensor &tensor)
    : data(tensor.storage().data()), wasWritten(watch(tensor.storage())),
      version(getVersion(tensor)) {}

bool StorageStamp::isCurrent(const at::Tensor &tensor) const {
  return tensor.storage().data() == data &&
         (wasWritten ? !*wasWritten : getVersion(tensor) == version);
}

} // namespace husk::runtime
