// The passes that stay within the husk dialect.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_TRANSFORMS_PASSES_H
#define HUSK_DIALECT_HUSK_TRANSFORMS_PASSES_H

#include "husk/PassStatistic.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace husk {

/// From the highest.
enum class Level : uint8_t { Objects, Tensors, Fused, Executable };

inline llvm::cl::ValuesClass getLevelValues() {
  return llvm::cl::values(
      clEnumValN(Level::Objects, "objects", "As it is traced"),
      clEnumValN(Level::Tensors, "tensors", "Desugared"),
      clEnumValN(Level::Fused, "fused", "With packed weights"),
      clEnumValN(Level::Executable, "executable", "With kernels"));
}

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"

} // namespace husk

#endif // HUSK_DIALECT_HUSK_TRANSFORMS_PASSES_H
