// Finds the uses of low-bit tensors that are no product that Husk knows.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_UNKNOWNUSES_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_UNKNOWNUSES_H

#include "Recipe.h"

namespace husk {

/// A weight with an obstacle for each unknown operator that takes a low-bit
/// tensor, and for each low-bit matrix of the state that nothing else accounts
/// for. `known` has the users of the weights that have been found, and what
/// those are made from.
llvm::SmallVector<Weight>
findUnknownUses(mlir::func::FuncOp entry, const Provenance &provenance,
                const llvm::DenseSet<mlir::Operation *> &known);

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_UNKNOWNUSES_H
