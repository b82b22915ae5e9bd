// Lets attention read only the part of a cache that it needs, and only once.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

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
      clone && isOneOf(clone, {"aten::clone"}))
    copy = clone;
  auto expand = copy.getTensor(0).getDefiningOp<TorchOp>();
  if (!expand || !isOneOf(expand, {"aten::expand"}) ||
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

/// For an operator that lets a group of queries share one head of keys.
static void shareHeads(TorchOp op) {
  using namespace attention;
  TensorValue keys = findRepeated(op.getTensor(Keys), op),
              values = findRepeated(op.getTensor(Values), op);
  if (!keys || !values || getShape(keys) != getShape(values))
    return;
  TorchBuilder builder(op.getLoc(), op);
  for (auto [position, source] : {std::pair(Keys, keys), {Values, values}}) {
    auto unsqueeze = source.getDefiningOp<TorchOp>();
    bool isDirect = unsqueeze && isOneOf(unsqueeze, {"aten::unsqueeze"}) &&
                    getNumber(unsqueeze, 1) == 2;
    op->setOperand(position, isDirect ? unsqueeze.getTensor(0)
                                      : builder.select(source, 2, 0));
  }
}

static void replace(TorchOp op, StringRef schema, unsigned mask,
                    unsigned factor) {
  using namespace attention;
  TorchBuilder builder(op.getLoc(), op);
  op.getResult(0).replaceAllUsesWith(builder.call(
      schema,
      {op.getArgument(Query), op.getArgument(Keys), op.getArgument(Values),
       op.getArgument(mask), op.getArgument(factor)},
      cast<husk::TensorType>(op.getResult(0).getType())));
  op.erase();
}

static void boundOnCPU(TorchOp op) {
  using namespace attention;
  if (getNumber(op, Dropout, 0) != 0)
    return;
  shareHeads(op);
  if (getNumber(op, IsCausal, 0) == 0)
    replace(op, kBoundedSchema, Mask, Factor);
}

/// On most GPUs the portable operator would repeat the heads again, and then
/// use its slowest kernel, if it were given both groups and a mask.
static void groupPortable(TorchOp op) {
  using namespace attention::portable;
  using attention::Keys, attention::Query, attention::Values;
  if (getNumber(op, Dropout, 0) != 0 || getNumber(op, IsCausal, 0) != 0)
    return;
  auto hasHeads = [&](unsigned position) {
    return getShape(op.getTensor(position)).size() == 4;
  };
  if (!hasHeads(Query) || !hasHeads(Keys) || !hasHeads(Values))
    return;
  shareHeads(op);
  auto getHeads = [&](unsigned position) {
    return getShape(op.getTensor(position))[1];
  };
  if (getHeads(Query) != getHeads(Keys) && getHeads(Keys) == getHeads(Values))
    replace(op, attention::kGroupedSchema, Mask, Factor);
}

/// Whether `op` takes a query, keys and values, and only its first result is
/// used. A backward pass uses the others, and needs the heads as they were.
static bool givesOneResult(TorchOp op) {
  using namespace attention;
  return op.getNumResults() > 0 && !op.getGrad() &&
         op.getResults().drop_front().use_empty() && op.getTensor(Query) &&
         op.getTensor(Keys) && op.getTensor(Values);
}

namespace {
struct BoundAttentionPass final
    : husk::impl::BoundAttentionPassBase<BoundAttentionPass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    for (TorchOp op : llvm::make_early_inc_range(entry.getOps<TorchOp>())) {
      if (!givesOneResult(op))
        continue;
      if (isPlainAttention(op))
        boundOnCPU(op);
      else if (op.getSchema() == attention::portable::kSchema)
        groupPortable(op);
      else if (isOneOf(op, {"aten::_scaled_dot_product_cudnn_attention",
                            "aten::_scaled_dot_product_flash_attention"}))
        shareHeads(op);
    }
  }
};
} // namespace
