// Splits the computation of a weight into codes, scale, zero and offset.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_FORMFINDER_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_FORMFINDER_H

#include "FormAlgebra.h"
#include "husk/Dialect/Husk/Analysis/Provenance.h"

namespace husk {

/// An op of the user's, by name and place.
struct Culprit {
  static Culprit of(TorchOp op) { return {op.getSchemaAttr(), op.getLoc()}; }

  mlir::StringAttr schema;
  mlir::LocationAttr location;
};

/// Finds forms for the values of one function, and appends the ops that compute
/// their terms to it.
///
/// This cannot fail: at worst the value itself is `codes`. So unpacking and
/// lookups need no rules, however they are spelled, and integer arithmetic
/// keeps its wrap-around. What the codes are, and over which groups the planes
/// are constant, is decided by their values when the weight is packed.
class FormFinder {
public:
  FormFinder(TorchBuilder &builder, const Provenance &provenance)
      : builder(builder), provenance(provenance),
        aliasing(provenance.getAliasing()) {}

  /// The form of `value` after the last write to it.
  WeightForm find(TensorValue value);

  /// For each term, the op to look at if its values turn out not to fit.
  std::array<Culprit, WeightForm::kCodes + 1> culprits;

private:
  using MaybeForm = std::optional<WeightForm>;
  MaybeForm lookThrough(TorchOp op, TensorValue result);
  MaybeForm throughArithmetic(TorchOp op, TensorValue result);
  MaybeForm throughTwoCarriers(TorchOp op, TensorValue result,
                               std::array<double, 2> weights);
  MaybeForm throughChoice(TorchOp op, TensorValue result);
  WeightForm throughMovement(TorchOp op, TensorValue result,
                             llvm::ArrayRef<unsigned> sources);
  MaybeForm throughWrites(TensorValue value);
  class Replay;

  /// The form of the argument at `position` of `op`, broadcast to `shape`.
  WeightForm findArgument(TorchOp op, unsigned position,
                          llvm::ArrayRef<int64_t> shape);
  /// That argument, a tensor or a number, times `factor`.
  TensorValue getCoefficient(TorchOp op, unsigned position, double factor = 1);
  std::optional<unsigned> findCarrier(TorchOp op, unsigned numArguments,
                                      int64_t size);
  bool hasOwnCodes(TensorValue tensor, int64_t size);
  bool isRepeated(TensorValue tensor);
  bool isLookup(TorchOp op);
  bool isWrittenFrom(mlir::Value tensor, mlir::Operation *op) const;
  void blame(size_t term, TorchOp op, TensorValue contribution);

  TorchBuilder &builder;
  const Provenance &provenance;
  const Aliasing &aliasing;
  /// The elements that each culprit contributes.
  std::array<int64_t, WeightForm::kCodes + 1> blamedSizes = {};
  llvm::DenseMap<mlir::Value, WeightForm> forms;
  llvm::DenseMap<mlir::Value, bool> repeated;
};

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_FORMFINDER_H
