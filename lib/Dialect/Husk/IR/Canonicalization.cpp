// The folders and the patterns of --canonicalize.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/PatternMatch.h"

using namespace mlir;
using namespace husk;

/// Whether no op gives `tensor` other sizes or strides than its type has, as
/// `t_` would. Such an op takes the tensor itself, by this name or another.
static bool keepsItsLayout(Value tensor) {
  Operation *source = tensor.getDefiningOp();
  bool hasOneName =
      source ? isa<TorchOp, DequantMatmulOp, RoutedMatmulOp, DequantRowsOp,
                   DecodeOp, MapOp, AttentionOp>(source)
             : isa<FunctionOpInterface>(tensor.getParentBlock()->getParentOp());
  return hasOneName && llvm::all_of(tensor.getUses(), [](OpOperand &use) {
           Operation *user = use.getOwner();
           if (auto call = dyn_cast<TorchOp>(user))
             return call.isKnown() &&
                    !llvm::is_contained(call.getWrites(),
                                        use.getOperandNumber());
           return isa<ExtentOp, ItemOp, DequantMatmulOp, RoutedMatmulOp,
                      DequantRowsOp, DecodeOp, MapOp, AttentionOp,
                      func::ReturnOp>(user);
         });
}

OpFoldResult ExtentOp::fold(FoldAdaptor) {
  husk::TensorType type = getTensor().getType();
  int64_t size = type.getShape()[getDim()];
  int64_t extent = getStride() ? type.computeStrides()[getDim()] : size;
  // Types do not record the stride of a dimension that has no second element.
  if (ShapedType::isDynamic(extent) || (getStride() && size < 2) ||
      !keepsItsLayout(getTensor()))
    return {};
  return IntegerAttr::get(getType(), extent);
}

static LogicalResult eraseIfTrue(AssumeOp op, PatternRewriter &rewriter) {
  if (!matchPattern(op.getCondition(), m_One()))
    return rewriter.notifyMatchFailure(op, "it may be false");
  rewriter.eraseOp(op);
  return success();
}

void AssumeOp::getCanonicalizationPatterns(RewritePatternSet &patterns,
                                           MLIRContext *) {
  patterns.add(eraseIfTrue);
}

/// If `value` is a plain view, its op.
static TorchOp getView(Value value) {
  auto op = value.getDefiningOp<TorchOp>();
  bool isPlain = op && op.is(Operator::KeepsStart) && op.getTensor(0) &&
                 !op.getGrad() && !op.getRaw() && keepsItsLayout(value) &&
                 keepsItsLayout(op.getTensor(0));
  return isPlain ? op : TorchOp();
}

/// A tensor that `view` shows exactly as it is, or null.
static Value findOriginal(Value view) {
  auto type = dyn_cast<husk::TensorType>(view.getType());
  if (!type || !type.hasStaticShape() ||
      ShapedType::isDynamicShape(type.getStrides()))
    return {};
  // Such views start at the same element, so equal types mean equal contents.
  for (TorchOp op = getView(view); op; op = getView(op.getTensor(0)))
    if (op.getTensor(0).getType() == type)
      return op.getTensor(0);
  return {};
}

namespace {

/// exp(t(t(%x)))  ->  exp(%x)
///
/// A view is a tensor of its own, so only an op that just reads it may change.
struct ReadThroughViews final : OpRewritePattern<TorchOp> {
  using Base::Base;
  LogicalResult matchAndRewrite(TorchOp op,
                                PatternRewriter &rewriter) const override {
    if (op.getMeaning() == Meaning::Unknown || op.getGrad() ||
        !op.getAliases().empty() || !op.getWrites().empty())
      return rewriter.notifyMatchFailure(op, "it may keep its operand");
    for (OpOperand &use : op->getOpOperands()) {
      if (Value original = findOriginal(use.get())) {
        rewriter.modifyOpInPlace(op, [&] { use.set(original); });
        return success();
      }
    }
    return rewriter.notifyMatchFailure(op, "no views cancel");
  }
};

/// view(view(%x, [2, 4]), [4, 2])  ->  view(%x, [4, 2])
struct MergeViews final : OpRewritePattern<TorchOp> {
  using Base::Base;
  LogicalResult matchAndRewrite(TorchOp op,
                                PatternRewriter &rewriter) const override {
    TorchOp inner = op.getSchema() == aten::View && op.getTensor(0)
                        ? getView(op.getTensor(0))
                        : TorchOp();
    if (!inner || op.getGrad() || !keepsElementOrder(inner) ||
        !inner.getTensor(0).getType().isContiguous())
      return rewriter.notifyMatchFailure(op, "it views no contiguous tensor");
    rewriter.modifyOpInPlace(op, [&] { op.setOperand(0, inner.getTensor(0)); });
    return success();
  }
};

} // namespace

void TorchOp::getCanonicalizationPatterns(RewritePatternSet &patterns,
                                          MLIRContext *context) {
  patterns.add<MergeViews, ReadThroughViews>(context);
}
