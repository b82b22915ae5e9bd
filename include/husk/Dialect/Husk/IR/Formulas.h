// PyTorch's float arithmetic in the arith and math dialects.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_FORMULAS_H
#define HUSK_DIALECT_HUSK_IR_FORMULAS_H

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "mlir/IR/Builders.h"

namespace husk {

// The values here are floats, or vectors of them.

/// `number` in the type of `like`.
mlir::Value buildLike(mlir::ImplicitLocOpBuilder &b, mlir::Value like,
                      double number);

/// `value` with elements of `element`, rounded to the nearest.
mlir::Value convertFloats(mlir::ImplicitLocOpBuilder &b, mlir::Value value,
                          mlir::Type element);

/// The activation that `op` is, if it is one.
std::optional<Activation> getActivation(TorchOp op);

mlir::Value buildActivation(mlir::ImplicitLocOpBuilder &b,
                            Activation activation, mlir::Value x);

/// What `op` computes from `Meaning::Add` to `Meaning::Floor`, and else null.
/// `getArgument` gives its arguments by their places in the schema, in the type
/// that eager computes in.
mlir::Value buildFormula(mlir::ImplicitLocOpBuilder &b, TorchOp op,
                         llvm::function_ref<mlir::Value(unsigned)> getArgument);

} // namespace husk

#endif // HUSK_DIALECT_HUSK_IR_FORMULAS_H
