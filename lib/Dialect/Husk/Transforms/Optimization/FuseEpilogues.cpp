// Moves a residual or an activation into the product before it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_FUSEEPILOGUESPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

static bool isRowOp(Operation *op) {
  auto call = dyn_cast<TorchOp>(op);
  return call && classifyRowOp(call);
}

/// Whether `product` has taken over the work of its only user.
static bool absorb(DequantMatmulOp product, TorchOp user) {
  if (!classifyRowOp(user) || product.getActivation() ||
      product.getTransposed() ||
      user.getResult(0).getType() != product.getType() ||
      isWrittenBetween(product, user))
    return false;
  // In a longer chain of element-wise ops, it costs no pass over memory.
  if (user->hasOneUse() && isRowOp(*user->user_begin()))
    return false;
  if (std::optional<Activation> activation = getActivation(user)) {
    product.setActivation(activation);
  } else {
    TensorValue other =
        user.getTensor(user.getTensor(0) == product.getResult() ? 1 : 0);
    if (classifyRowOp(user) != RowOp::Add || product.getBias() || !other ||
        other.getType() != product.getType())
      return false;
    product->moveBefore(user);
    product.getBiasMutable().assign(other);
  }
  user->replaceAllUsesWith(product);
  user.erase();
  return true;
}

namespace {
struct FuseEpiloguesPass final
    : husk::impl::FuseEpiloguesPassBase<FuseEpiloguesPass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    for (DequantMatmulOp product :
         llvm::to_vector(entry.getOps<DequantMatmulOp>()))
      while (product->hasOneUse() && isa<TorchOp>(*product->user_begin()) &&
             absorb(product, cast<TorchOp>(*product->user_begin())))
        ++numFused;
  }
};
} // namespace
