// Spells out the operators that decode a quantized weight out of sight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_LIBRARYOPERATORS_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_LIBRARYOPERATORS_H

#include "Product.h"

namespace husk {

/// What `op` gives, from plain operators that are put before it. Null for an
/// operator that it does not know, and for one that takes no quantized weight.
TensorValue spellOut(TorchOp op, const Provenance &provenance);

/// The low nibbles of each row of `bytes` and then its high ones, or the other
/// way round, in rows of twice the length.
TensorValue splitRows(TorchBuilder &builder, TensorValue bytes,
                      bool isHighFirst);

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_LIBRARYOPERATORS_H
