// A husk.op on its way to linalg, and the families of operators.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOLINALG_CALL_H
#define HUSK_LIB_CONVERSION_HUSKTOLINALG_CALL_H

#include "LinalgBuilder.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace mlir {
class RewritePatternSet;
class TypeConverter;
} // namespace mlir

namespace husk {

/// `op` with the builtin values that stand for its operands.
struct Call {
  mlir::Value lookup(mlir::Value operand) const {
    return operands[llvm::find(op->getOperands(), operand).getIndex()];
  }
  /// The tensor at `position` in the schema, or null.
  mlir::Value getTensor(unsigned position) {
    return op.getTensor(position) ? lookup(op.getTensor(position)) : nullptr;
  }
  /// Its element type, with its signedness.
  mlir::Type getElement(unsigned position) {
    return op.getTensor(position).getType().getElementType();
  }
  /// The same tensor, with elements of `element`.
  mlir::Value getTensorAs(unsigned position, mlir::Type element) {
    return b.convertAll(getTensor(position), getElement(position), element);
  }
  TensorType getType() {
    return llvm::cast<TensorType>(op.getResult(0).getType());
  }
  /// An integer argument as an index.
  mlir::Value getIndex(mlir::OpFoldResult argument) {
    auto operand = llvm::dyn_cast<mlir::Value>(argument);
    return b.toIndex(operand ? lookup(operand) : argument);
  }
  /// A constant or an operand that is no tensor, as an `element`.
  mlir::Value getScalar(mlir::OpFoldResult argument, mlir::Type element);
  /// The sizes of the result. Those that its type lacks come from the list at
  /// `position`, and where that has -1 from `infer`.
  Sizes getSizes(unsigned position,
                 llvm::function_ref<mlir::OpFoldResult(const Sizes &, size_t)>
                     infer = nullptr);

  LinalgBuilder &b;
  TorchOp op;
  mlir::ValueRange operands;
};

// Each of these gives the first result of an operator of its family. It gives
// null for any other, and for arguments that it does not know.
mlir::Value convertElementwise(Call &call);
mlir::Value convertReduction(Call &call);
mlir::Value convertMovement(Call &call);
mlir::Value convertLookup(Call &call);
mlir::Value convertScatter(Call &call);
mlir::Value convertProduct(Call &call);
/// All results of a `Meaning::Split` or an `unbind`, or none.
llvm::SmallVector<mlir::Value> convertSplit(Call &call);

/// Along `dim` of floats. If it `isSafe`, a row of minus infinity gives zeros.
mlir::Value buildSoftmax(LinalgBuilder &b, mlir::Value x, int64_t dim,
                         bool isSafe);
/// `table[:, ..., indices...]`, where `first` dimensions come before the
/// indices.
mlir::Value buildLookup(LinalgBuilder &b, mlir::Value table, int64_t first,
                        mlir::ValueRange indices, bool wraps);
/// `lhs @ rhs`, of one element type, with their leading sizes broadcast.
mlir::Value buildMatmul(LinalgBuilder &b, mlir::Value lhs, mlir::Value rhs);

/// The operands of `husk.attention`, in the type that it computes in.
struct Attention {
  mlir::Value build(LinalgBuilder &b) const;

  mlir::Value query, keys, values, mask, scale;
  bool isCausal = false;
};

void populateFusedOpPatterns(const mlir::TypeConverter &converter,
                             mlir::ModuleOp module,
                             mlir::RewritePatternSet &patterns);

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOLINALG_CALL_H
