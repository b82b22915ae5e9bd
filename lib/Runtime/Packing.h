// Writes a weight in the byte order that its kernel reads.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_PACKING_H
#define HUSK_LIB_RUNTIME_PACKING_H

#include "Measure.h"

namespace husk::runtime {

/// For the CPU: see husk/Support/PackedLayout.h.
at::Tensor pack(const MeasuredWeight &weight);

/// For a GPU, in the CPU's memory: see husk/Support/FragmentLayout.h.
at::Tensor packFragments(const MeasuredWeight &weight);

/// The bytes of a part of a `MeasuredWeight`, or null if it is absent.
inline const uint8_t *getData(const at::Tensor &tensor) {
  return tensor.defined()
             ? static_cast<const uint8_t *>(tensor.const_data_ptr())
             : nullptr;
}

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_PACKING_H
