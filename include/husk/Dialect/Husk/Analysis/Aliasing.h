// Which tensors of a function share storage, and which ops write to it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_ANALYSIS_ALIASING_H
#define HUSK_DIALECT_HUSK_ANALYSIS_ALIASING_H

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "llvm/ADT/EquivalenceClasses.h"

namespace husk {

/// Groups the values within a block by the storage that they may share, from
/// the annotations of `husk.op` and the flow through branches and loops. Two
/// arguments count as different storages; it is for the caller to allow for
/// their being one.
class Aliasing {
public:
  explicit Aliasing(mlir::Block &block);

  /// One value that stands for all that may alias `value`.
  mlir::Value getStorage(mlir::Value value) const;
  /// All that may alias `value`, itself included.
  llvm::SmallVector<mlir::Value> getAliases(mlir::Value value) const;
  /// Whether the storage of `value` comes from outside the block.
  bool isExternal(mlir::Value value) const;
  /// Whether no op writes to the storage of `value`, and nothing can see it
  /// before or after the block.
  bool isPrivate(mlir::Value value) const;
  /// The `husk.op`s that write to the storage of `value`, in order.
  llvm::ArrayRef<TorchOp> getWriters(mlir::Value value) const;
  /// Those, and then the ops that some have become for a GPU's kernels.
  llvm::SmallVector<mlir::Operation *> getAllWriters(mlir::Value value) const;

  /// Records that `value`, which is new, shares the storage of `other`.
  void addAlias(mlir::Value value, mlir::Value other);

private:
  llvm::EquivalenceClasses<void *> classes;
  llvm::DenseMap<mlir::Value, llvm::SmallVector<TorchOp>> writers;
  llvm::DenseMap<mlir::Value, llvm::SmallVector<mlir::Operation *>>
      kernelWriters;
};

/// Whether `op`, or an op within it, writes to a tensor or is unknown.
bool mayChangeTensors(mlir::Operation *op);

/// Whether an op from `from` on, and before `to`, may write to any tensor. It
/// may if the two are in different blocks.
bool isWrittenBetween(mlir::Operation *from, mlir::Operation *to);

/// Whether `a` stands before `b`, or before an op that contains `b`.
bool comesBefore(mlir::Operation *a, mlir::Operation *b);

/// The `husk.op`s in `block` and in its branches and loops, in order.
llvm::SmallVector<TorchOp> listCalls(mlir::Block &block);

} // namespace husk

#endif // HUSK_DIALECT_HUSK_ANALYSIS_ALIASING_H
