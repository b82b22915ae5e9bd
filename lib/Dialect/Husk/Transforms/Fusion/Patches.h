// Separates a weight from the few elements that have been written into it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_PATCHES_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_PATCHES_H

#include "Product.h"

namespace husk {

/// Rewrites `product` as two, if ops that `Operator::Patches` have changed a
/// small part of its weight. Says whether it has.
bool separatePatches(const Product &product, const Provenance &provenance);

/// `input @ matrix`, or with `transposes` by its transpose, for an input of any
/// rank. The `mm` gets the attributes `marks`.
TensorValue multiplyRows(TorchBuilder &builder, TensorValue input,
                         TensorValue matrix, bool transposes,
                         llvm::ArrayRef<mlir::NamedAttribute> marks = {});

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_PATCHES_H
