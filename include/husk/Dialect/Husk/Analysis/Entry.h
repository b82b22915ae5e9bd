// The entry function of a program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_ANALYSIS_ENTRY_H
#define HUSK_DIALECT_HUSK_ANALYSIS_ENTRY_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"

namespace husk {

/// The one public function of `module`, which must be a single block. Otherwise
/// emits an error and returns null.
mlir::func::FuncOp getEntryFunction(mlir::ModuleOp module);

} // namespace husk

#endif // HUSK_DIALECT_HUSK_ANALYSIS_ENTRY_H
