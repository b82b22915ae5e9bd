// Outlines the computation of a weight's codes and planes.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_RECIPE_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_RECIPE_H

#include "FormFinder.h"
#include "llvm/ADT/SetVector.h"

namespace husk {

/// A quantized matrix, and the op that uses it.
struct Weight {
  /// Sets `obstacle` if no kernel suits `user`, whose activations, or results,
  /// are of `type`.
  void findObstacle(TensorType type);

  int64_t getNumMatrices() const { return ends ? getShape(value)[0] : 1; }
  /// What each matrix takes in the packed copy.
  int64_t getPaddedRows() const {
    return ends ? static_cast<int64_t>(
                      llvm::alignTo(rows, RoutedMatmulOp::kRowMultiple))
                : rows;
  }

  TorchOp user;
  /// If there is one, why no fused op can stand for `user`.
  Obstacle obstacle;

  /// The matrix, perhaps with leading sizes of one.
  TensorValue value;
  /// Whether `value` is `columns` by `rows`.
  bool isTransposed = false;
  int64_t rows = 0, columns = 0;
  /// Null, or what each of the `rows`, or all of them, is multiplied by.
  TensorValue scale;
  /// If not null, `value` is a stack of matrices, and these are the ends of the
  /// rows that each of them multiplies.
  TensorValue ends;
  /// Where the activations are.
  llvm::StringRef device;
  /// Whether `user` sums over the rows, as the gradient of an input does.
  bool isAdjoint = false;
  /// Whether `user` picks rows, and multiplies nothing.
  bool isLookup = false;
  /// Whether `value` is mostly zeros, and is packed as it is.
  bool isSparse = false;
  /// Whether `user` takes the input and then the parts of the weight.
  bool isOpaque = false;
  /// If not null, `value` is packed in a way that only `user` knows. This gives
  /// the form from a copy of `user`, which it does not run.
  WeightForm (*unpack)(TorchBuilder &builder, TorchOp user,
                       const Weight &weight) = nullptr;
};

/// Gives what stands for a use of a weight: for an input or indices, and with
/// this type.
using UseBuilder = llvm::function_ref<TensorValue(
    TorchBuilder &builder, TensorValue input, TensorType result)>;

/// All that a weight depends on, through operands and through memory.
struct Slice {
  static Slice of(const Weight &weight, const Aliasing &aliasing);

  llvm::SetVector<mlir::Value> arguments;
  /// In their order in the block.
  llvm::SmallVector<mlir::Operation *> ops;
  /// If there is one, why those cannot run at another time.
  Obstacle obstacle;
};

/// The parts of a `husk.pack`.
struct Recipe {
  static Recipe outline(const Weight &weight, const Aliasing &aliasing);

  /// The function that `husk.pack` calls `unfused`, for an input or indices of
  /// `element`.
  mlir::OwningOpRef<mlir::func::FuncOp>
  outlineUnfused(const Weight &weight, mlir::Type element) const;

  /// A function of the sources that returns the weight.
  mlir::OwningOpRef<mlir::func::FuncOp>
  outlinePlain(const Weight &weight, mlir::IRMapping &copies) const;

  /// The op that has most to do with the values of `term`.
  Culprit blame(Term term) const;

  /// If there is one, why the weight cannot be computed ahead. Then the other
  /// fields are empty.
  Obstacle obstacle;
  /// In no module yet, and without a name of its own.
  mlir::OwningOpRef<mlir::func::FuncOp> function;
  llvm::SmallVector<mlir::Value> sources;
  llvm::SmallVector<std::string> planes;
  /// The ops that `function` has copies of.
  llvm::SmallVector<mlir::Operation *> ops;
  decltype(FormFinder::culprits) culprits;
};

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_RECIPE_H
