// Writes the scalar ops that compute one element of a tensor.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ELEMENTFINDER_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ELEMENTFINDER_H

#include "FormFinder.h"
#include "Indices.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "llvm/ADT/SetVector.h"

namespace husk {

/// Follows subscripts back through a function that has no writes, and appends
/// what it finds to the body of a `husk.decode`.
class ElementFinder {
public:
  /// `originals` has the values of the function that a kernel could be given,
  /// each with the value that it is a copy of.
  ElementFinder(mlir::Block &body,
                const llvm::DenseMap<mlir::Value, mlir::Value> &originals,
                TensorType weight)
      : b(mlir::UnknownLoc::get(weight.getContext()), weight.getContext()),
        originals(originals), weight(weight) {
    b.setInsertionPointToEnd(&body);
  }

  /// Null if there is no formula for it.
  mlir::Value find(mlir::Value tensor, const Indices &at);

  /// What the arguments that have been added to the body stand for.
  llvm::SetVector<mlir::Value> tensors;
  /// The op that has stood in the way.
  Culprit culprit;

  mlir::ImplicitLocOpBuilder b;
  IndexBuilder indices{b};

private:
  mlir::Value load(mlir::Value tensor, const Indices &at);
  mlir::Value compute(TorchOp op, mlir::Value result, const Indices &at);
  mlir::Value findAs(mlir::Value tensor, const Indices &at, mlir::Type element);
  /// In a tensor that is broadcast to the shape of `at`.
  mlir::Value findBroadcast(mlir::Value tensor, llvm::ArrayRef<Index> at);
  /// An `i64` that is `index`.
  mlir::Value toInteger(const Index &index);
  bool isSmall(mlir::Value tensor, int64_t share) const;

  mlir::Value throughArithmetic(TorchOp op, const Indices &at);
  std::optional<Index>
  foldIndex(TorchOp op, llvm::function_ref<mlir::Value(mlir::Value)> get);
  mlir::Value throughBitcast(TorchOp op, Indices at);
  mlir::Value throughCreation(TorchOp op, const Indices &at);
  mlir::Value throughSum(TorchOp op, const Indices &at);

  mlir::Value throughView(TorchOp op, mlir::Value result, Indices at);
  mlir::Value throughJoin(TorchOp op, const Indices &at);
  mlir::Value throughScatter(TorchOp op, const Indices &at);
  mlir::Value throughPadding(TorchOp op, Indices at);
  mlir::Value isWithin(const Index &index, int64_t first, int64_t end);
  mlir::Value choose(mlir::Value condition,
                     llvm::function_ref<mlir::Value()> ifTrue,
                     llvm::function_ref<mlir::Value()> ifFalse);

  mlir::Value throughLookup(TorchOp op, Indices at);
  mlir::Value throughIndex(TorchOp op, const Indices &at);
  mlir::Value throughBag(TorchOp op, const Indices &at);
  /// The index that `tensor` has at `at`, for a dimension of `size`.
  std::optional<Index> findPosition(mlir::Value tensor,
                                    llvm::ArrayRef<Index> at, int64_t size,
                                    bool wraps);
  mlir::Value findInTable(mlir::Value table, const Indices &at);

  /// What holds for a scalar or for any that it is computed from.
  enum Flaw : uint8_t { Inexact = 1, Refused = 2 };
  unsigned getFlaws(mlir::Value scalar);

  /// The most terms of a sum that are written out.
  static constexpr int64_t kMaxTerms = 16;

  const llvm::DenseMap<mlir::Value, mlir::Value> &originals;
  TensorType weight;
  /// By a tensor and its subscripts.
  std::map<llvm::SmallVector<void *>, mlir::Value> elements;
  llvm::DenseMap<mlir::Value, unsigned> flaws;
  /// The integers that are computed from subscripts alone.
  llvm::DenseMap<mlir::Value, Index> counters;
  bool isInTable = false;
};

inline mlir::Type getElementType(mlir::Value tensor) {
  return llvm::cast<TensorType>(tensor.getType()).getElementType();
}

/// The constant integer at `position` of the schema, or `absent`.
inline std::optional<int64_t>
getInteger(TorchOp op, unsigned position,
           std::optional<int64_t> absent = std::nullopt) {
  mlir::OpFoldResult argument = op.getArgument(position);
  return argument ? mlir::getConstantIntValue(argument) : absent;
}

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ELEMENTFINDER_H
