// Notices writes to the storage of a tensor.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_WEIGHTS_STORAGEWATCH_H
#define HUSK_LIB_RUNTIME_WEIGHTS_STORAGEWATCH_H

#include <ATen/core/Tensor.h>

#include <atomic>
#include <memory>

namespace husk::runtime {

/// The state of a tensor's storage at one time. It keeps neither alive.
///
/// A version counter is not enough: `load_state_dict` on a subclass and writes
/// through `.data` move none. So a stamp hooks the storage itself, where
/// PyTorch reports every request for a writable pointer. What it cannot see is
/// a write through a pointer that was taken earlier, such as a NumPy array's.
/// So the stamp of memory that is known to be shared is never current.
class StorageStamp {
public:
  explicit StorageStamp(const at::Tensor &tensor);

  /// Whether `tensor`, which has the same storage, still has the same contents.
  bool isCurrent(const at::Tensor &tensor) const;

  bool isOutside;

private:
  const void *data;
  /// Null where the storage cannot be hooked. If it is frozen, `version` stands
  /// in.
  std::shared_ptr<const std::atomic<bool>> wasWritten;
  int64_t version;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_WEIGHTS_STORAGEWATCH_H
