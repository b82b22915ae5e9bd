// Makes a program take its packed weights, and no longer their sources.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_FREEZEWEIGHTSPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

namespace {
struct FreezeWeightsPass final
    : husk::impl::FreezeWeightsPassBase<FreezeWeightsPass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    Builder builder(entry);
    for (PackOp pack : llvm::make_early_inc_range(entry.getOps<PackOp>())) {
      if (!pack.getLayout() && !pack.getObstacle()) {
        pack.emitOpError("can't be frozen before it has been measured");
        return signalPassFailure();
      }
      if (!pack->use_empty()) {
        unsigned position = entry.getNumArguments();
        NamedAttribute index(kPackAttr, pack.getIndexAttr());
        if (failed(entry.insertArgument(position, pack.getType(),
                                        builder.getDictionaryAttr(index),
                                        pack.getLoc())))
          return signalPassFailure();
        pack.replaceAllUsesWith(entry.getArgument(position));
      }
      pack.erase();
    }

    llvm::BitVector unused;
    for (BlockArgument argument : entry.getArguments())
      unused.push_back(argument.use_empty());
    if (failed(entry.eraseArguments(unused)))
      return signalPassFailure();
    entry->setAttr(kFrozenAttr, builder.getUnitAttr());
  }
};
} // namespace
