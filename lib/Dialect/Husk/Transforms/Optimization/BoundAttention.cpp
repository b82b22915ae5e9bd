// Lets attention read only the part of a cache that it needs, and only once.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "AttentionSources.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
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

/// A GPU's own operators want their mask expanded.
static TensorValue dropExpansion(TensorValue mask) {
  auto expand = mask ? mask.getDefiningOp<TorchOp>() : TorchOp();
  if (!expand || !isOneOf(expand, {aten::Expand}) ||
      getWidth(expand.getTensor(0)) != getWidth(mask))
    return mask;
  return dropExpansion(expand.getTensor(0));
}

/// Whether `op` would get the kernel for decoding, if its result is dense.
static bool isDecoding(TorchOp op, TensorValue mask) {
  using namespace attention;
  auto getUnrepeated = [&](unsigned position) {
    TensorValue heads = op.getTensor(position),
                source = findRepeated(heads, op);
    auto unsqueeze = source ? source.getDefiningOp<TorchOp>() : TorchOp();
    return unsqueeze && isOneOf(unsqueeze, {aten::Unsqueeze}) &&
                   getNumber(unsqueeze, 1) == 2
               ? unsqueeze.getTensor(0)
               : heads;
  };
  auto type = cast<husk::TensorType>(op.getResult(0).getType());
  if (op.getSchema() == aten::Attention)
    type = type.getDense(type.getShape(), type.getElementType());
  return !isa_and_present<Value>(op.getArgument(getPlaces(op).factor)) &&
         isDecodingAttention(op.getTensor(Query), getUnrepeated(Keys),
                             getUnrepeated(Values), mask, type);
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
    bool isGPUs = llvm::is_contained<StringRef>(
        {aten::FlashAttention, aten::EfficientAttention, aten::CuDNNAttention},
        op.getSchema());
    if ((op.getMeaning() != Meaning::Attention && !isGPUs) ||
        !givesOneResult(op))
      return rewriter.notifyMatchFailure(op, "it is no plain attention");
    Places places = getPlaces(op);
    TensorValue query = op.getTensor(Query), mask = op.getTensor(places.mask);
    auto scale = dyn_cast_if_present<Value>(op.getArgument(places.factor));
    auto type = cast<husk::TensorType>(op.getResult(0).getType());
    // With 16-bit floats, PyTorch may have a faster instruction for its
    // products.
    bool isCausal = getNumber(op, places.isCausal, 0) == 1 && !scale && !mask &&
                    type.getElementType().isF32() &&
                    AttentionOp::suitsCPUKernels(query.getType(), type, mask);
    if (getNumber(op, places.dropout, 0) != 0 ||
        getNumber(op, places.isCausal, 0) != isCausal ||
        (mask && !mask.getType().getElementType().isFloat() &&
         !isGPU(type.getDevice())) ||
        (scale && !scale.getType().isF64()) ||
        AttentionOp::findFault(query, op.getTensor(Keys), op.getTensor(Values),
                               mask))
      return rewriter.notifyMatchFailure(op, "husk.attention can't say it");
    // For many queries PyTorch's GPU kernels serve best. But the portable
    // operator would repeat the heads of a group again, and then use its
    // slowest kernel.
    bool hasGroups = getShape(query)[AttentionOp::Heads] !=
                         getShape(op.getTensor(Keys))[AttentionOp::Heads] ||
                     findRepeated(op.getTensor(Keys), op);
    if (isDecoding(op, dropExpansion(mask)))
      mask = dropExpansion(mask);
    else if (isGPUs || (op.getSchema() == aten::Attention && !hasGroups))
      return rewriter.notifyMatchFailure(op, "PyTorch does as well");

    auto [keys, values] = findSharedHeads(op, rewriter);
    if (std::optional<double> factor = getNumber(op, places.factor))
      scale = arith::ConstantOp::create(rewriter, op.getLoc(),
                                        rewriter.getF64FloatAttr(*factor));
    rewriter.replaceAllUsesWith(
        op.getResult(0),
        AttentionOp::create(rewriter, op.getLoc(), type, query, keys, values,
                            mask, scale, /*slots=*/Value(),
                            /*scales=*/ValueRange(), isCausal));
    rewriter.eraseOp(op);
    return success();
  }
};

/// copy_(empty_like(%q), husk.attention)  ->  husk.attention, with those
/// strides
struct AttendInPlace final : OpRewritePattern<TorchOp> {
  using Base::Base;
  LogicalResult matchAndRewrite(TorchOp op,
                                PatternRewriter &rewriter) const override {
    if (op.getSchema() != aten::CopyTo || op.getGrad() || !op.getTensor(1))
      return rewriter.notifyMatchFailure(op, "it is no plain copy");
    TensorValue target = op.getTensor(0);
    auto empty = target.getDefiningOp<TorchOp>();
    auto source = op.getTensor(1).getDefiningOp<AttentionOp>();
    auto isLater = [&](Operation *user) {
      return user == op || comesBefore(op, user);
    };
    if (!empty || !source || empty.getSchema() != aten::EmptyLike ||
        !source->hasOneUse() || !llvm::all_of(target.getUsers(), isLater) ||
        target.getType().getView(getShape(target)) != source.getType() ||
        !isDecodingAttention(source.getQuery(), source.getKeys(),
                             source.getValues(), source.getMask(),
                             target.getType()))
      return rewriter.notifyMatchFailure(op, "it does not lay out attention");
    rewriter.modifyOpInPlace(
        source, [&] { source.getResult().setType(target.getType()); });
    rewriter.eraseOp(op);
    rewriter.replaceAllUsesWith(target, source);
    return success();
  }
};

struct BoundAttentionPass final
    : husk::impl::BoundAttentionPassBase<BoundAttentionPass> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    patterns.add<RaiseAttention>(&getContext(), /*benefit=*/2);
    patterns.add<ShareHeads, AttendInPlace>(&getContext());
    walkAndApplyPatterns(getOperation(), std::move(patterns));
    for (func::FuncOp function : getOperation().getOps<func::FuncOp>()) {
      if (function.isExternal() || function.getOps<AttentionOp>().empty())
        continue;
      Aliasing aliasing(function.front());
      for (AttentionOp op : function.getOps<AttentionOp>())
        readInPlace(op, aliasing);
    }
  }
};

} // namespace
