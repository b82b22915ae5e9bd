// Reads what husk-compile is given.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_TOOLS_HUSK_COMPILE_INPUT_H
#define HUSK_TOOLS_HUSK_COMPILE_INPUT_H

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/SourceMgr.h"

namespace husk {

/// `input` is MLIR text or bytecode, or the schema's `Measurements` with such
/// IR inside. If it `keepsNames`, each argument of a function has its name as
/// its location.
mlir::OwningOpRef<mlir::ModuleOp>
readInput(std::unique_ptr<llvm::MemoryBuffer> input, llvm::SourceMgr &sources,
          mlir::MLIRContext &context, bool keepsNames);

} // namespace husk

#endif // HUSK_TOOLS_HUSK_COMPILE_INPUT_H
