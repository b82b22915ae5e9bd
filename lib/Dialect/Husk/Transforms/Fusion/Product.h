// A matrix product, seen as `linear(input, weight) * scale + bias`.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_PRODUCT_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_PRODUCT_H

#include "Recipe.h"

namespace husk {

struct Product {
  /// The product in `op`, if one of its operands is a quantized weight.
  static std::optional<Product> match(TorchOp op, const Provenance &provenance);

  /// The same for an operator that hides a product, and whose meaning is known.
  static std::optional<Product> matchOpaque(TorchOp op,
                                            const Provenance &provenance);

  /// Takes in the ops after the product that scale each output or add to it. In
  /// the adjoint of such a product, the scale comes before.
  void absorbScaleAndBias(const Provenance &provenance, bool absorbScale);

  /// Computes the product from `packed`, and moves the uses of the old result
  /// over. The old ops stay, for a later pass to erase.
  void replace(mlir::Value packed) const;
  /// The same for any other way to multiply, which adds no bias.
  void replace(UseBuilder multiply) const;

  /// `beta * addend + alpha * result`. `addend` may be null.
  mlir::Value finish(TorchBuilder &builder, mlir::Value result,
                     TensorValue addend) const;

  /// Without the transposes and broadcasts in front of the product.
  Weight weight;
  /// Whether the product is `weight @ input`.
  bool isOnLeft = false;

  TensorValue input;
  /// Null, or one number for each row of the weight.
  TensorValue bias;
  /// Null, or what the product adds that is no bias.
  TensorValue addend;
  double alpha = 1, beta = 1;
  /// The ops after the product that the fused op also stands for.
  llvm::SmallVector<TorchOp> epilogue;
  /// The views that lead from `input` to the product, if a scale before them
  /// has been taken in.
  llvm::SmallVector<TorchOp> prologue;

private:
  void replaceLast(UseBuilder multiply) const;
  void absorbPrologue(const Provenance &provenance);
  void absorbEpilogue(const Provenance &provenance, bool absorbScale);
};

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_PRODUCT_H
