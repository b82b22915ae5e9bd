// Moves a residual or an activation into the product before it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/Formulas.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

namespace husk {
#define GEN_PASS_DEF_FUSEEPILOGUESPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// The product that gives `operand`, if it could do the work of `user` too.
static DequantMatmulOp findProduct(TorchOp user, Value operand) {
  auto product = operand ? operand.getDefiningOp<DequantMatmulOp>() : nullptr;
  if (!product || !product->hasOneUse() || !isRowOp(user) ||
      product.getType().getDevice() != "cpu" || product.getActivation() ||
      product.getTransposed() ||
      user.getResult(0).getType() != product.getType() ||
      isWrittenBetween(product, user))
    return {};
  if (auto pack = product.getWeight().getDefiningOp<PackOp>();
      pack && pack.getSparse())
    return {};
  // In a longer chain of element-wise ops, `user` costs no pass over memory.
  auto next =
      user->hasOneUse() ? dyn_cast<TorchOp>(*user->user_begin()) : TorchOp();
  return next && isRowOp(next) ? DequantMatmulOp() : product;
}

namespace {

/// relu(dequant_matmul %x, %w)  ->  dequant_matmul %x, %w then relu
struct AbsorbActivation final : OpRewritePattern<TorchOp> {
  using Base::Base;
  LogicalResult matchAndRewrite(TorchOp op,
                                PatternRewriter &rewriter) const override {
    std::optional<Activation> activation = getActivation(op);
    DequantMatmulOp product =
        activation ? findProduct(op, op.getTensor(0)) : DequantMatmulOp();
    if (!product)
      return rewriter.notifyMatchFailure(op, "it activates no free product");
    rewriter.modifyOpInPlace(product,
                             [&] { product.setActivation(activation); });
    rewriter.replaceOp(op, product);
    return success();
  }
};

/// add(%r, dequant_matmul %x, %w)  ->  dequant_matmul %x, %w bias %r
struct AbsorbResidual final : OpRewritePattern<TorchOp> {
  using Base::Base;
  LogicalResult matchAndRewrite(TorchOp op,
                                PatternRewriter &rewriter) const override {
    if (op.getMeaning() != Meaning::Add)
      return rewriter.notifyMatchFailure(op, "it is no sum");
    for (unsigned side : {0, 1}) {
      DequantMatmulOp product = findProduct(op, op.getTensor(side));
      TensorValue other = op.getTensor(1 - side);
      if (!product || product.getBias() || !other ||
          other.getType() != product.getType())
        continue;
      rewriter.moveOpBefore(product, op);
      rewriter.modifyOpInPlace(product,
                               [&] { product.getBiasMutable().assign(other); });
      rewriter.replaceOp(op, product);
      return success();
    }
    return rewriter.notifyMatchFailure(op, "it adds to no free product");
  }
};

struct FuseEpiloguesPass final
    : husk::impl::FuseEpiloguesPassBase<FuseEpiloguesPass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    patterns.add<AbsorbActivation, AbsorbResidual>(&getContext());
    walkAndApplyPatterns(getOperation(), std::move(patterns));
  }
};

} // namespace
