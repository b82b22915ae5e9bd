// An embedding, or some other choice of a quantized weight's rows.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ROWLOOKUP_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ROWLOOKUP_H

#include "Recipe.h"

namespace husk {

struct RowLookup {
  /// The lookup in `op`, if it takes rows of a quantized weight.
  static std::optional<RowLookup> match(TorchOp op,
                                        const Provenance &provenance);

  /// Takes the rows from `packed`, and moves the uses of the old result over.
  void replace(mlir::Value packed) const;
  /// The same for any other way to take them.
  void replace(UseBuilder lookUp) const;

  Weight weight;
  TensorValue indices;
};

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ROWLOOKUP_H
