// The attributes that every tensor has from PyTorch's C++ base class.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_TENSORATTRIBUTES_H
#define HUSK_DIALECT_HUSK_IR_TENSORATTRIBUTES_H

#include "husk/Dialect/Husk/IR/HuskOps.h"

namespace husk {

/// Each is a data descriptor, so no entry of a tensor's dictionary hides it.
struct TensorAttribute {
  llvm::StringRef name;
  bool isWritable = false;
  /// If not empty, the operator whose view of the tensor it gives.
  llvm::StringRef view = "";
  /// If not null, gives the text of its literal where the type decides that.
  std::optional<std::string> (*spell)(TensorType) = nullptr;
};

/// Null if there is none called `name`.
const TensorAttribute *findTensorAttribute(llvm::StringRef name);

} // namespace husk

#endif // HUSK_DIALECT_HUSK_IR_TENSORATTRIBUTES_H
