// Turns tensors that are written to into a series of values.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_TRANSFORMS_REMOVEWRITES_H
#define HUSK_DIALECT_HUSK_TRANSFORMS_REMOVEWRITES_H

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace husk {

/// Makes each write to a tensor an op that gives its next value. Gives the
/// arguments that were written to, whose last values `function` then returns
/// after its own results.
mlir::FailureOr<llvm::SmallVector<unsigned>>
removeWrites(mlir::func::FuncOp function);

} // namespace husk

#endif // HUSK_DIALECT_HUSK_TRANSFORMS_REMOVEWRITES_H
