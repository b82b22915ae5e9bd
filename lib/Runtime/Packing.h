// Writes a weight in the byte order of husk/Support/PackedLayout.h.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_PACKING_H
#define HUSK_LIB_RUNTIME_PACKING_H

#include "Measure.h"

namespace husk::runtime {

at::Tensor pack(const MeasuredWeight &weight);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_PACKING_H
