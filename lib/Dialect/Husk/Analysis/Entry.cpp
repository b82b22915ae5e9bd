// The entry function of a program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"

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

std::string husk::getArgumentName(func::FuncOp entry, BlockArgument argument) {
  Attribute source = entry.getArgAttr(argument.getArgNumber(), kSourceAttr);
  if (auto guard = dyn_cast_if_present<FlatSymbolRefAttr>(source))
    return guard.getValue().str();
  if (auto name = dyn_cast<NameLoc>(argument.getLoc()))
    return name.getName().str();
  auto position = dyn_cast_if_present<IntegerAttr>(source);
  return "arg" +
         std::to_string(position ? position.getInt() : argument.getArgNumber());
}

bool husk::hasUnmeasuredWeight(ModuleOp module) {
  return llvm::any_of(module.getOps<func::FuncOp>(), [](func::FuncOp function) {
    return llvm::any_of(function.getOps<PackOp>(), [](PackOp pack) {
      return !pack.getLayout() && !pack.getObstacle();
    });
  });
}
