// Erases unused ops, and writes that nothing reads.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_DROPDEADOPSPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

namespace {
struct DropDeadOpsPass final
    : husk::impl::DropDeadOpsPassBase<DropDeadOpsPass> {
  using Base::Base;

  void runOnOperation() override {
    if (!getOperation().getBody().hasOneBlock())
      return;
    Block &body = getOperation().front();
    Aliasing aliasing(body);

    // Going backwards: the ops that are needed, and the storages they read.
    DenseSet<Operation *> needed;
    DenseSet<Value> readLater;
    auto hasVisibleEffect = [&](Operation &op) {
      auto call = dyn_cast<TorchOp>(op);
      if (!call)
        return !wouldOpBeTriviallyDead(&op);
      return call.getOrdered() ||
             llvm::any_of(call.getWrites(), [&](int64_t number) {
               Value target = call.getOperand(number);
               return readLater.contains(aliasing.getStorage(target)) ||
                      aliasing.isExternal(target);
             });
    };
    // A store lets a tensor escape, so a later write to it can still be seen.
    body.walk([&](Operation *op) {
      if (op->getBlock() != &body ||
          !isa<TorchOp, ExtentOp, DequantMatmulOp, RoutedMatmulOp,
               DequantRowsOp, DecodeOp>(op))
        for (Value operand : op->getOperands())
          readLater.insert(aliasing.getStorage(operand));
    });

    SmallVector<Operation *> dead;
    for (Operation &op : llvm::reverse(body)) {
      bool isUsed = llvm::any_of(op.getUsers(), [&](Operation *user) {
        return needed.contains(body.findAncestorOpInBlock(*user));
      });
      if (!isUsed && !hasVisibleEffect(op)) {
        auto call = dyn_cast<TorchOp>(op);
        if (!keepChecks || !call || !call.checksValues()) {
          dead.push_back(&op);
          continue;
        }
        call.setOrdered(true);
      }
      needed.insert(&op);
      for (Value operand : op.getOperands())
        readLater.insert(aliasing.getStorage(operand));
    }
    for (Operation *op : dead)
      op->erase();
  }
};
} // namespace
