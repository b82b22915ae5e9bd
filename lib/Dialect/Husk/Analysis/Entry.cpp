// The entry function of a program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Entry.h"

using namespace mlir;

func::FuncOp husk::getEntryFunction(ModuleOp module) {
  auto entries = llvm::filter_to_vector(
      module.getOps<func::FuncOp>(),
      [](func::FuncOp function) { return function.isPublic(); });
  if (entries.size() != 1) {
    emitError(module.getLoc(),
              "a program has one public function, but this has ")
        << entries.size();
    return {};
  }
  if (!entries.front().getBody().hasOneBlock()) {
    entries.front().emitOpError("must have exactly one block");
    return {};
  }
  return entries.front();
}
