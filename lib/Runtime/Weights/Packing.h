// Writes a weight in the byte order that its kernel reads.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_WEIGHTS_PACKING_H
#define HUSK_LIB_RUNTIME_WEIGHTS_PACKING_H

#include "Weights/Measure.h"

namespace husk::runtime {

/// For the CPU: see husk/Support/PackedLayout.h.
at::Tensor pack(const MeasuredWeight &weight);

/// For a GPU, on the device of the codes: see husk/Support/FragmentLayout.h.
at::Tensor packFragments(const MeasuredWeight &weight);

/// For either, on the device of the matrix `values`, which is mostly zeros.
at::Tensor packSparse(const at::Tensor &values);

/// The table, the book and the keys of `weight`, as bytes on the CPU.
at::Tensor packTables(const MeasuredWeight &weight);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_WEIGHTS_PACKING_H
