// Makes a husk.decode of the ops that compute a weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_DECODING_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_DECODING_H

#include "Recipe.h"

namespace husk {

/// The parts of a `husk.decode`.
struct Decoding {
  /// `recipe` needs only its sources and its ops.
  static Decoding find(const Weight &weight, const Recipe &recipe,
                       const Aliasing &aliasing);

  /// The op for `input`, which takes the body over.
  DecodeOp create(TorchBuilder &builder, TensorValue input, TensorType result);

  /// Null if there is no formula for the weight. Then `culprit` may say why.
  std::unique_ptr<mlir::Block> body;
  Culprit culprit;

  llvm::SmallVector<mlir::Value> tensors;
  /// As the op has them.
  mlir::Value ends;
  int64_t rows = 0, columns = 0;
};

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_DECODING_H
