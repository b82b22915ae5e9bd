// Allocates the memory of packed weights.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_WEIGHTS_WEIGHTMEMORY_H
#define HUSK_LIB_RUNTIME_WEIGHTS_WEIGHTMEMORY_H

#include <ATen/core/Tensor.h>

namespace husk::runtime {

/// `size` uninitialized bytes. Kernels stream through every weight once a call,
/// and do that a quarter faster from huge pages. So weights lie one after the
/// other, and small ones share such pages too.
at::Tensor allocateWeight(int64_t size);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_WEIGHTS_WEIGHTMEMORY_H
