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

/// What a user calls `argument` of the desugared `entry`: the name of its
/// guard, or that in its location, or else its place.
std::string getArgumentName(mlir::func::FuncOp entry,
                            mlir::BlockArgument argument);

/// Whether some `husk.pack` has neither a layout nor an obstacle. Such a
/// program only measures its weights, and stops before it computes anything.
bool hasUnmeasuredWeight(mlir::ModuleOp module);

} // namespace husk

#endif // HUSK_DIALECT_HUSK_ANALYSIS_ENTRY_H
