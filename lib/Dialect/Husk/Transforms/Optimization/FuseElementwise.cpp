// Gathers chains of element-wise ops into husk.map ops.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Views.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/FunctionBook.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/IR/IRMapping.h"

namespace husk {
#define GEN_PASS_DEF_FUSEELEMENTWISEPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// PyTorch vectorizes across narrower rows, and a kernel does not.
static constexpr int64_t kMinWidth = 8;
/// These bound the size of a kernel, and the search for its ops.
static constexpr size_t kMaxOps = 32, kMaxDistance = 256;

using Chain = SetVector<Operation *>;

/// `root` and the ops that serve only it, last first. All have its leading
/// sizes, so that none is computed again for each of several rows.
static Chain findChain(TorchOp root) {
  ArrayRef<int64_t> leading = getShape(root.getResult(0)).drop_back();
  Chain chain;
  chain.insert(root);
  Operation *next = root->getPrevNode();
  for (size_t distance = 0;
       next && distance < kMaxDistance && chain.size() < kMaxOps;
       ++distance, next = next->getPrevNode()) {
    auto op = dyn_cast<TorchOp>(next);
    if (!op)
      continue;
    // The chain runs where its root is.
    if (!op.getWrites().empty() || !op.isKnown())
      break;
    if (!op->use_empty() &&
        llvm::all_of(op->getUsers(),
                     [&](Operation *user) { return chain.contains(user); }) &&
        classifyRowOp(op) &&
        getShape(op.getResult(0)).size() == leading.size() + 1 &&
        getShape(op.getResult(0)).drop_back() == leading)
      chain.insert(op);
  }
  return chain;
}

static void outline(const Chain &chain, FunctionBook &book) {
  SetVector<Value> views;
  for (Operation *op : llvm::reverse(chain))
    for (Value operand : op->getOperands())
      if (!chain.contains(operand.getDefiningOp()))
        views.insert(operand);

  Operation *root = chain.front();
  OpBuilder builder(root->getContext());
  Value result = root->getResult(0);
  auto body = func::FuncOp::create(
      root->getLoc(), "map",
      builder.getFunctionType(ValueRange(views.getArrayRef()).getTypes(),
                              result.getType()));
  body.setPrivate();
  builder.setInsertionPointToEnd(body.addEntryBlock());
  IRMapping mapping;
  mapping.map(views, body.getArguments());
  for (Operation *op : llvm::reverse(chain))
    builder.clone(*op, mapping);
  func::ReturnOp::create(builder, root->getLoc(), mapping.lookup(result));

  SmallVector<Value> inputs;
  SmallVector<int64_t> offsets;
  for (Value view : views) {
    ResolvedView resolved = resolveView(cast<TensorValue>(view));
    inputs.push_back(resolved.base);
    offsets.push_back(resolved.depth ? resolved.offset : -1);
  }
  builder.setInsertionPoint(root);
  result.replaceAllUsesWith(
      MapOp::create(builder, root->getLoc(), result.getType(),
                    book.add(body).getValue(), inputs, offsets));
  for (Operation *op : chain)
    op->erase();
}

namespace {
struct FuseElementwisePass final
    : husk::impl::FuseElementwisePassBase<FuseElementwisePass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    FunctionBook book(getOperation());
    for (Operation *next = &entry.front().back(); next;
         next = next->getPrevNode()) {
      auto root = dyn_cast<TorchOp>(next);
      if (!root || !classifyRowOp(root) ||
          getWidth(root.getResult(0)) < kMinWidth ||
          !findDimOrder(cast<husk::TensorType>(root.getResult(0).getType())))
        continue;
      Chain chain = findChain(root);
      if (chain.size() < 2)
        continue;
      numFused += chain.size();
      next = root->getNextNode();
      outline(chain, book);
    }
  }
};
} // namespace
