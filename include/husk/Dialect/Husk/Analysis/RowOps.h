// The operators that can become a part of a `husk.map`.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_ANALYSIS_ROWOPS_H
#define HUSK_DIALECT_HUSK_ANALYSIS_ROWOPS_H

#include "husk/Dialect/Husk/IR/HuskOps.h"

namespace husk {

/// Whether `op` computes each row of its result from the same row of its
/// operands, in a way that the body of a `husk.map` can say.
bool isRowOp(TorchOp op);

/// Whether a row of its result depends on more than one element of an
/// operand's.
bool isReduction(TorchOp op);

/// Whether these are operands and the result of attention on a GPU for so few
/// queries that Husk has a kernel for it.
bool isDecodingAttention(mlir::Value query, mlir::Value keys,
                         mlir::Value values, mlir::Value mask,
                         TensorType result);

inline int64_t getWidth(mlir::Value tensor) {
  return getWidth(llvm::cast<TensorType>(tensor.getType()));
}

} // namespace husk

#endif // HUSK_DIALECT_HUSK_ANALYSIS_ROWOPS_H
