// Leaves out of a backward pass the outputs that have got no gradient.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ABSENTTANGENTS_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ABSENTTANGENTS_H

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "llvm/ADT/BitVector.h"

namespace husk {

/// Autograd does not visit what only `absent` tangents lead to. Multiplying
/// zeros through would differ: it makes NaN of an infinity, and gives an input
/// a gradient of zero where it should have none.
///
/// Cuts those ops off from the rest of the block of `gradients`, and says which
/// of its operands are absent too. The `absent` tangents must be zeros.
llvm::BitVector dropAbsentTangents(GradientsOp gradients,
                                   mlir::ValueRange present,
                                   mlir::ValueRange absent);

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ABSENTTANGENTS_H
