// Replaces chains of views by what they come to.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Views.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

namespace husk {
#define GEN_PASS_DEF_COLLAPSEVIEWSPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

namespace {

/// view(t(t(view(%x))))  ->  view(%x), or %x
struct CollapseView final : OpRewritePattern<TorchOp> {
  CollapseView(MLIRContext *context, Aliasing &aliasing)
      : Base(context), aliasing(aliasing) {}

  LogicalResult matchAndRewrite(TorchOp op,
                                PatternRewriter &rewriter) const override {
    if (op.getNumResults() != 1 || !aliasing.isPrivate(op.getResult(0)))
      return rewriter.notifyMatchFailure(op, "its result may be kept");
    auto view = cast<TensorValue>(op.getResult(0));
    auto [base, offset, depth] = resolveView(view);
    husk::TensorType type = view.getType();
    if (depth == 0 || !type.isContiguous() ||
        type.getNumElements() != getNumElements(base) ||
        (type != base.getType() && depth == 1))
      return rewriter.notifyMatchFailure(op, "no shorter chain gives it");
    TensorValue direct = base;
    if (type != base.getType()) {
      TorchBuilder builder(op.getLoc(), rewriter);
      direct = builder.call(aten::View,
                            {base, builder.getI64ArrayAttr(type.getShape())},
                            type, /*isView=*/true);
      aliasing.addAlias(direct, base);
    }
    // The analysis still knows `op`, so it is left for --husk-drop-dead-ops.
    rewriter.replaceAllUsesWith(view, direct);
    return success();
  }

  Aliasing &aliasing;
};

struct CollapseViewsPass final
    : husk::impl::CollapseViewsPassBase<CollapseViewsPass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    Aliasing aliasing(entry.front());
    RewritePatternSet patterns(&getContext());
    patterns.add<CollapseView>(&getContext(), aliasing);
    walkAndApplyPatterns(entry, std::move(patterns));
  }
};

} // namespace
