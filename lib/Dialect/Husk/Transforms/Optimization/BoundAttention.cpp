// Lets attention read only the part of a cache that it needs, and only once.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

namespace husk {
#define GEN_PASS_DEF_BOUNDATTENTIONPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// If `heads` is a copy in which each head is repeated, what it copies: a
/// tensor with sizes `[batch, heads, 1, keys, width]`.
static TensorValue findRepeated(TensorValue heads, TorchOp user) {
  auto merge = heads.getDefiningOp<TorchOp>();
  if (!merge || !keepsElementOrder(merge))
    return {};
  TorchOp copy = merge;
  if (auto clone = merge.getTensor(0).getDefiningOp<TorchOp>();
      clone && isOneOf(clone, {aten::Clone}))
    copy = clone;
  auto expand = copy.getTensor(0).getDefiningOp<TorchOp>();
  if (!expand || !isOneOf(expand, {aten::Expand}) ||
      isWrittenBetween(copy, user))
    return {};
  TensorValue source = expand.getTensor(0);
  ArrayRef<int64_t> own = getShape(source),
                    wide = getShape(expand.getResult(0));
  if (own.size() != 5 || wide.size() != 5 ||
      !ShapedType::isStaticShape(wide.slice(1, 2)) ||
      llvm::count_if(wide, ShapedType::isDynamic) > 1)
    return {};
  bool fits = own == ArrayRef<int64_t>{wide[0], wide[1], 1, wide[3], wide[4]} &&
              getShape(heads) == ArrayRef<int64_t>{wide[0], wide[1] * wide[2],
                                                   wide[3], wide[4]};
  return fits ? source : TensorValue();
}

/// Whether `op` takes a query, keys and values, and only its first result is
/// used. A backward pass uses the others, and needs the heads as they were.
static bool givesOneResult(TorchOp op) {
  using namespace attention;
  return op.getNumResults() > 0 && !op.getGrad() &&
         op.getResults().drop_front().use_empty() && op.getTensor(Query) &&
         op.getTensor(Keys) && op.getTensor(Values);
}

/// The keys and the values of `op` from before their heads were repeated, or
/// else as they are.
static std::pair<Value, Value> findSharedHeads(TorchOp op,
                                               PatternRewriter &rewriter) {
  using namespace attention;
  TensorValue keys = findRepeated(op.getTensor(Keys), op),
              values = findRepeated(op.getTensor(Values), op);
  if (!keys || !values || getShape(keys) != getShape(values))
    return {op.getTensor(Keys), op.getTensor(Values)};
  TorchBuilder builder(op.getLoc(), rewriter);
  auto dropCopies = [&](TensorValue source) {
    auto unsqueeze = source.getDefiningOp<TorchOp>();
    bool isDirect = unsqueeze && isOneOf(unsqueeze, {aten::Unsqueeze}) &&
                    getNumber(unsqueeze, 1) == 2;
    return isDirect ? unsqueeze.getTensor(0) : builder.select(source, 2, 0);
  };
  return {dropCopies(keys), dropCopies(values)};
}

namespace {

/// attention(%q, repeat(%k), repeat(%v))  ->  attention(%q, %k, %v)
struct ShareHeads final : OpRewritePattern<TorchOp> {
  using Base::Base;
  LogicalResult matchAndRewrite(TorchOp op,
                                PatternRewriter &rewriter) const override {
    using namespace attention;
    if (!givesOneResult(op) ||
        !(op.is(Operator::TakesGroups) ||
          (isPlainAttention(op) &&
           getNumber(op, getPlaces(op).dropout, 0) == 0)))
      return rewriter.notifyMatchFailure(op, "it takes no groups of heads");
    auto [keys, values] = findSharedHeads(op, rewriter);
    if (keys == op.getTensor(Keys))
      return rewriter.notifyMatchFailure(op, "no heads are repeated");
    rewriter.modifyOpInPlace(op, [&] {
      op->setOperand(Keys, keys);
      op->setOperand(Values, values);
    });
    return success();
  }
};

/// attention(%q, repeat(%k), repeat(%v), %mask)
///   ->  husk.attention %q, %k, %v mask %mask
struct RaiseAttention final : OpRewritePattern<TorchOp> {
  using Base::Base;
  LogicalResult matchAndRewrite(TorchOp op,
                                PatternRewriter &rewriter) const override {
    using namespace attention;
    if (op.getMeaning() != Meaning::Attention || !givesOneResult(op))
      return rewriter.notifyMatchFailure(op, "it is no plain attention");
    Places places = getPlaces(op);
    TensorValue query = op.getTensor(Query), mask = op.getTensor(places.mask);
    auto scale = dyn_cast_if_present<Value>(op.getArgument(places.factor));
    if (getNumber(op, places.dropout, 0) != 0 ||
        getNumber(op, places.isCausal, 0) != 0 ||
        (scale && !scale.getType().isF64()) ||
        AttentionOp::findFault(query, op.getTensor(Keys), op.getTensor(Values),
                               mask))
      return rewriter.notifyMatchFailure(op, "husk.attention can't say it");
    // On a GPU, only groups gain. The portable operator would repeat their
    // heads again, and then use its slowest kernel.
    if (op.getSchema() == aten::Attention &&
        getShape(query)[AttentionOp::Heads] ==
            getShape(op.getTensor(Keys))[AttentionOp::Heads] &&
        !findRepeated(op.getTensor(Keys), op))
      return rewriter.notifyMatchFailure(op, "it has no groups of heads");

    auto [keys, values] = findSharedHeads(op, rewriter);
    if (std::optional<double> factor = getNumber(op, places.factor))
      scale = arith::ConstantOp::create(rewriter, op.getLoc(),
                                        rewriter.getF64FloatAttr(*factor));
    rewriter.replaceAllUsesWith(
        op.getResult(0),
        AttentionOp::create(rewriter, op.getLoc(), op.getResult(0).getType(),
                            query, keys, values, mask, scale));
    rewriter.eraseOp(op);
    return success();
  }
};

struct BoundAttentionPass final
    : husk::impl::BoundAttentionPassBase<BoundAttentionPass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    patterns.add<RaiseAttention>(&getContext(), /*benefit=*/2);
    patterns.add<ShareHeads>(&getContext());
    walkAndApplyPatterns(getOperation(), std::move(patterns));
  }
};

} // namespace
