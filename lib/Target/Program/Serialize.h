// The parts of a program's JSON.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_TARGET_PROGRAM_SERIALIZE_H
#define HUSK_LIB_TARGET_PROGRAM_SERIALIZE_H

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/Support/JSON.h"

namespace husk {

/// What the runtime executes for `function`.
mlir::FailureOr<llvm::json::Object>
serializeFunction(mlir::func::FuncOp function);

/// What the caller needs: how to find the arguments of `entry` and rebuild its
/// results, and what became of its quantized products.
mlir::FailureOr<llvm::json::Object> serializeBoundary(mlir::func::FuncOp entry);

llvm::json::Object serializeType(TensorType type);

/// `text` as JSON, with any bytes that are not UTF-8 replaced.
inline llvm::json::Value serializeText(llvm::StringRef text) {
  return llvm::json::isUTF8(text) ? text.str() : llvm::json::fixUTF8(text);
}

} // namespace husk

#endif // HUSK_LIB_TARGET_PROGRAM_SERIALIZE_H
