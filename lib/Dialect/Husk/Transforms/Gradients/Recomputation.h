// Chooses what a backward pass computes again, so that it need not be saved.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_RECOMPUTATION_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_RECOMPUTATION_H

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "llvm/ADT/SetVector.h"

namespace husk {

/// Outside checkpoints this never saves a tensor that eager does not, other
/// than the parts of a quantized weight. So it needs no more memory, and a
/// write after the forward pass is harmless wherever it is in eager.
class Recomputation {
public:
  /// Looks at the function that has `tangents`. Marks the ops that compute a
  /// quantized weight which is itself being trained.
  Recomputation(TangentsOp tangents, const Aliasing &aliasing);

  bool isForward(mlir::Value value) const;

  /// Adds what `user` needs of the forward pass: the ops to run again to `ops`,
  /// and the values that must be kept to `saved`. Stops at what those have.
  void collect(mlir::Operation *user, llvm::SetVector<mlir::Operation *> &ops,
               llvm::SetVector<mlir::Value> &saved) const;

private:
  void addWeights();
  void addCheckpoint(mlir::Operation *begin, mlir::Operation *end);
  void addIfCheap(mlir::Operation *op);
  /// Whether `op` would give the same after the forward pass.
  bool isRepeatable(TorchOp op) const;

  TangentsOp tangents;
  const Aliasing &aliasing;
  llvm::DenseSet<mlir::Operation *> repeated;
  /// The values that cost the backward pass no further memory and little time.
  llvm::DenseSet<mlir::Value> atHand;
  /// The storages that eager's backward pass reads.
  llvm::DenseSet<mlir::Value> read;
};

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_RECOMPUTATION_H
