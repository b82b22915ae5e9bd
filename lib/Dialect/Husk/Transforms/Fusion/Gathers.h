// Finds the tensors that are a choice among the matrices of a weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_GATHERS_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_GATHERS_H

#include "husk/Dialect/Husk/Analysis/Provenance.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"

namespace husk {

/// A tensor that has the elements of `whole[indices]`, where `whole` is the
/// same in every call. The ops after the indexing may stand between the two, if
/// they treat each index by itself.
struct Gather {
  explicit operator bool() const { return bool(indices); }

  /// One of the ops that have taken `indices`, each to a tensor of `choices`.
  TorchOp op;
  TensorValue indices;
  int64_t choices = 0;
  /// The first dimensions, which together have `share` places for each index.
  int64_t leading = 0, share = 1;
  /// Of `whole`.
  Origin origin;
};

class Gathers {
public:
  explicit Gathers(const Provenance &provenance) : provenance(provenance) {}

  Gather find(mlir::Value tensor);
  /// Emits what `tensor` would be if the indices were each choice in turn. It
  /// has the same rank, and all of its leading dimensions but the first are 1.
  TensorValue buildWhole(TorchBuilder &builder, TensorValue tensor);

private:
  Gather start(TorchOp op) const;
  Gather follow(TorchOp op, TensorValue result);
  bool isFixed(mlir::Value value) const;

  const Provenance &provenance;
  llvm::DenseMap<mlir::Value, Gather> found;
  llvm::DenseMap<mlir::Value, TensorValue> wholes;
};

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_GATHERS_H
