// One element of what an element-wise operator gives, in any element type.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_ELEMENTS_H
#define HUSK_DIALECT_HUSK_IR_ELEMENTS_H

#include "husk/Dialect/Husk/IR/HuskOps.h"

#include "mlir/IR/Builders.h"

namespace husk {

// Values are scalars whose integers are signless. The types that are given
// beside them may be unsigned.

mlir::Type makeSignless(mlir::Type type);

/// The type in which PyTorch does arithmetic on elements of `type`.
inline mlir::Type getComputeType(mlir::Type type) {
  return type.isFloat() && !type.isF64()
             ? mlir::Float32Type::get(type.getContext())
             : type;
}

mlir::Value buildConstant(mlir::ImplicitLocOpBuilder &b, mlir::Type type,
                          double number);

/// As a cast in PyTorch.
mlir::Value convertElement(mlir::ImplicitLocOpBuilder &b, mlir::Value element,
                           mlir::Type from, mlir::Type to);

/// Whether `op` gives a quotient without its fraction, or what that leaves.
bool dividesWholly(TorchOp op);
/// Whether it gives the quotient that is rounded down.
bool roundsDown(TorchOp op);
/// Whether `op`, an `embedding_bag`, sums the rows from each offset to the
/// next, without weights or a row that is left out.
bool sumsRowsPlainly(TorchOp op);

/// What `op` computes from `Meaning::Add` to `Meaning::Bitcast`, the last
/// between types of one width. Null for arguments that it does not know.
/// `getOperand` gives the element of each of its operands.
mlir::Value
buildElement(mlir::ImplicitLocOpBuilder &b, TorchOp op,
             llvm::function_ref<mlir::Value(mlir::Value)> getOperand);

} // namespace husk

#endif // HUSK_DIALECT_HUSK_IR_ELEMENTS_H
