// Replaces chains of views by what they come to.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Views.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_COLLAPSEVIEWSPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

namespace {
struct CollapseViewsPass final
    : husk::impl::CollapseViewsPassBase<CollapseViewsPass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    Aliasing aliasing(entry.front());
    for (TorchOp op : llvm::to_vector(entry.getOps<TorchOp>())) {
      if (op.getNumResults() != 1 || !aliasing.isPrivate(op.getResult(0)))
        continue;
      auto view = cast<TensorValue>(op.getResult(0));
      auto [base, offset, depth] = resolveView(view);
      husk::TensorType type = view.getType();
      if (depth == 0 || !type.isContiguous() ||
          type.getNumElements() != getNumElements(base))
        continue;
      TorchBuilder builder(op.getLoc(), op);
      TensorValue direct = base;
      if (type != base.getType() && depth == 1)
        continue;
      if (type != base.getType()) {
        direct = builder.call("aten::view",
                              {base, builder.getI64ArrayAttr(type.getShape())},
                              type, /*isView=*/true);
        aliasing.addAlias(direct, base);
      }
      view.replaceAllUsesWith(direct);
    }
  }
};
} // namespace
