// Lets the backward op of a softmax write over the gradient that it is given.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

namespace husk {
#define GEN_PASS_DEF_OVERWRITEGRADIENTSPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

static bool canOverwrite(TorchOp op, const Aliasing &aliasing) {
  if (!op.is(Operator::MayOverwriteFirst) || op.getGrad() ||
      op.getNumOperands() != 2 || !op.getTensor(0) ||
      op.getArguments().size() != 4 || op.getNumResults() != 1)
    return false;
  TensorValue gradient = op.getTensor(0);
  husk::TensorType type = gradient.getType();
  auto source = gradient.getDefiningOp<TorchOp>();
  std::optional<double> dim = getNumber(op, 2);
  return source && !source.getConstant() && gradient.hasOneUse() &&
         source->getBlock() == op->getBlock() &&
         aliasing.getAliases(gradient).size() == 1 &&
         aliasing.isPrivate(gradient) && type == op.getResult(0).getType() &&
         type.isContiguous() && type.getDevice() == "cpu" &&
         (dim == -1 || dim == type.getRank() - 1);
}

namespace {

/// %dx = backward(%dy, %y)  ->  backward.out(%dy, %y, out = %dy)
struct OverwriteGradient final : OpRewritePattern<TorchOp> {
  OverwriteGradient(MLIRContext *context, const Aliasing &aliasing)
      : Base(context), aliasing(aliasing) {}

  LogicalResult matchAndRewrite(TorchOp op,
                                PatternRewriter &rewriter) const override {
    if (!canOverwrite(op, aliasing))
      return rewriter.notifyMatchFailure(op, "its gradient is still needed");
    Value gradient = op.getOperand(0);
    SmallVector<Attribute> arguments(op.getArguments().getValue());
    arguments.push_back(rewriter.getAttr<OperandAttr>());
    TorchOp::create(rewriter, op.getLoc(), TypeRange(),
                    (op.getSchema() + ".out").str(),
                    rewriter.getArrayAttr(arguments),
                    ValueRange{gradient, op.getOperand(1), gradient})
        .setWrites({2});
    rewriter.replaceOp(op, gradient);
    return success();
  }

  const Aliasing &aliasing;
};

struct OverwriteGradientsPass final
    : husk::impl::OverwriteGradientsPassBase<OverwriteGradientsPass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    Aliasing aliasing(entry.front());
    RewritePatternSet patterns(&getContext());
    patterns.add<OverwriteGradient>(&getContext(), aliasing);
    walkAndApplyPatterns(entry, std::move(patterns));
  }
};

} // namespace
