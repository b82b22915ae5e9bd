// Runs the products that share an input in one launch.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

namespace husk {
#define GEN_PASS_DEF_MERGELAUNCHESPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// Adds the ops after `first` that `op` needs, in order. False if one of them
/// does more than give a number, a weight or new memory.
static bool findHoistable(Operation *op, Operation *first,
                          SetVector<Operation *> &found) {
  for (Value operand : op->getOperands()) {
    Operation *source = operand.getDefiningOp();
    if (!source || source->isBeforeInBlock(first) || found.contains(source))
      continue;
    if (!isa<AllocOp, PackOp, ExtentOp>(source) &&
        !isa<arith::ArithDialect>(source->getDialect()))
      return false;
    if (!findHoistable(source, first, found))
      return false;
    found.insert(source);
  }
  return true;
}

/// Whether no kernel from `first` on fills an input of `launch`.
static bool hasItsInputs(LaunchOp launch, LaunchOp first,
                         const Aliasing &aliasing) {
  for (Operation *op = first; op != launch; op = op->getNextNode()) {
    SmallVector<Value> outputs;
    if (auto other = dyn_cast<LaunchOp>(op))
      outputs = other.getOutputs();
    else if (auto map = dyn_cast<MapLaunchOp>(op))
      outputs = {map.getOutput()};
    for (Value output : outputs)
      for (Value input : launch.getInputs())
        if (aliasing.getStorage(output) == aliasing.getStorage(input))
          return false;
  }
  return !isWrittenBetween(first, launch);
}

namespace {
struct MergeLaunchesPass final
    : husk::impl::MergeLaunchesPassBase<MergeLaunchesPass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    Aliasing aliasing(entry.front());
    // The first and the last launch so far on each input.
    DenseMap<Value, std::pair<LaunchOp, LaunchOp>> groups;
    for (LaunchOp launch : llvm::to_vector(entry.getOps<LaunchOp>())) {
      if (launch.getInputs().empty())
        continue;
      auto &[first, last] = groups[launch.getInputs().front()];
      auto isNew = [&](Value output) {
        return output.getDefiningOp<AllocOp>() &&
               first->isBeforeInBlock(output.getDefiningOp());
      };
      SetVector<Operation *> needed;
      if (!first || !llvm::all_of(launch.getOutputs(), isNew) ||
          !findHoistable(launch, first, needed) ||
          !hasItsInputs(launch, first, aliasing)) {
        first = last = launch;
        continue;
      }
      for (Operation *op : needed)
        op->moveBefore(first);
      launch->moveAfter(last);
      std::exchange(last, launch).setWithNext(true);
      ++numMerged;
    }
  }
};
} // namespace
