// The operators that the body of a `husk.map` may have.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_ANALYSIS_ROWOPS_H
#define HUSK_DIALECT_HUSK_ANALYSIS_ROWOPS_H

#include "husk/Dialect/Husk/IR/HuskOps.h"

namespace husk {

/// Each computes a row of its result from the same row of its operands.
enum class RowOp : uint8_t {
  // clang-format off
  Add, Sub, Mul, Div, Pow,
  Copy, Neg, Sqrt, Rsqrt, Exp, Tanh, Sigmoid, Activate,
  Sum, Mean, Cat
  // clang-format on
};

/// What the operator of `op` is, whatever its arguments and its device.
std::optional<RowOp> findRowOpKind(TorchOp op);

/// What `op` is, if a kernel can compute it with the arguments that it has.
std::optional<RowOp> classifyRowOp(TorchOp op);

/// For `RowOp::Activate`, which one.
std::optional<Activation> getActivation(TorchOp op);

/// The dimensions of a dense tensor, outermost first. Nothing if its type does
/// not tell, or if its rows are not contiguous.
std::optional<llvm::SmallVector<int64_t>> findDimOrder(TensorType type);

/// The size of the last dimension, and 1 if there is none.
inline int64_t getWidth(mlir::Value tensor) {
  auto type = llvm::cast<TensorType>(tensor.getType());
  return type.getRank() ? type.getShape().back() : 1;
}

} // namespace husk

#endif // HUSK_DIALECT_HUSK_ANALYSIS_ROWOPS_H
