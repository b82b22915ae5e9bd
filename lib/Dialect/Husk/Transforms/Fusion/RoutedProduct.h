// A product in which each group of rows has a quantized matrix of its own.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ROUTEDPRODUCT_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ROUTEDPRODUCT_H

#include "Recipe.h"

namespace husk {

struct RoutedProduct {
  static std::optional<RoutedProduct> match(TorchOp op,
                                            const Provenance &provenance);

  /// These move the uses of the old result over. The old op stays, for a later
  /// pass to erase.
  void replace(mlir::Value packed) const;
  void replace(UseBuilder multiply) const;

  Weight weight;
  TensorValue input;
};

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ROUTEDPRODUCT_H
