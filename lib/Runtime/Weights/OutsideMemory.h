// Tells memory that only PyTorch writes to from memory that others can.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_WEIGHTS_OUTSIDEMEMORY_H
#define HUSK_LIB_RUNTIME_WEIGHTS_OUTSIDEMEMORY_H

#include <c10/core/Storage.h>

namespace husk::runtime {

/// Whether `storage` is shared with NumPy, another library or another process,
/// and has not been frozen. A checkpoint that was mapped privately for PyTorch
/// alone is not.
bool isOutsideMemory(const c10::Storage &storage);

bool isInPrivateFileMapping(const void *data);

/// Whether the user has frozen it, or it has been found to be a checkpoint's.
bool isVouchedFor(const c10::Storage &storage);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_WEIGHTS_OUTSIDEMEMORY_H
