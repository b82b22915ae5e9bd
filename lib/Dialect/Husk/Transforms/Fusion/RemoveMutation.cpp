// Rewrites in-place arithmetic on temporaries as plain arithmetic.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_REMOVEMUTATIONPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// The element type in which PyTorch computes `op`, an in-place op on floats.
/// Only tensors that have dimensions take part in its promotion.
static Type getComputeType(TorchOp op) {
  Type type = op.getTensor(0).getType().getElementType();
  Builder builder(op);
  for (Type operand : op.getOperandTypes()) {
    auto tensor = dyn_cast<husk::TensorType>(operand);
    Type other = tensor && tensor.getRank() ? tensor.getElementType() : type;
    if (other.isFloat() && other != type)
      type = type.isF64() || other.isF64() ? builder.getF64Type()
                                           : builder.getF32Type();
  }
  return type;
}

static bool isRewritable(TorchOp op, const Aliasing &aliasing) {
  if (!op.is(Operator::HasPlainTwin))
    return false;
  TensorValue target = op.getTensor(0);
  if (!target || op.getNumResults() != 0 || op.getRaw() ||
      !target.getType().getElementType().isFloat() ||
      target.getType().getRank() == 0 || aliasing.isExternal(target))
    return false;
  // The new tensor gets the strides of the target only if that has no gaps.
  if (!target.getType().isContiguous() && aliasing.getStorage(target) != target)
    return false;

  // Views made later are made from the target, and will follow it.
  return llvm::all_of(aliasing.getAliases(target), [&](Value alias) {
    return alias == target || op->isBeforeInBlock(alias.getDefiningOp()) ||
           llvm::none_of(alias.getUsers(), [&](Operation *user) {
             return op->isBeforeInBlock(user);
           });
  });
}

/// add_(%a, %b); use(%a)  ->  %c = add(%a, %b); use(%c)
static void rewrite(TorchOp op, Aliasing &aliasing) {
  TensorValue target = op.getTensor(0);
  husk::TensorType type = target.getType();
  StringRef name = op.getOperatorName();
  std::string schema =
      (name.drop_back() + op.getSchema().drop_front(name.size())).str();
  auto computed = husk::TensorType::get(
      op.getContext(), type.getShape(), getComputeType(op), type.getStrides(),
      type.getDevice(), /*conj=*/false, /*neg=*/false);

  TorchBuilder builder(op.getLoc(), op);
  auto result =
      cast<TensorValue>(TorchOp::create(builder, computed, schema,
                                        op.getArguments(), op.getInputs())
                            .getResult(0));
  result = builder.convert(result, type.getElementType());
  result.setType(type);
  target.replaceUsesWithIf(result, [&](OpOperand &use) {
    return op->isBeforeInBlock(use.getOwner());
  });
  aliasing.addAlias(result, target);
  op.erase();
}

namespace {
struct RemoveMutationPass final
    : husk::impl::RemoveMutationPassBase<RemoveMutationPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    // A tensor's place in the autograd graph would not pass to its successor.
    auto isObstacle = [](Operation &op) {
      auto call = dyn_cast<TorchOp>(op);
      return op.getNumRegions() != 0 || (call && call.getGrad());
    };
    if (!function.getBody().hasOneBlock() ||
        llvm::any_of(function.front(), isObstacle))
      return;
    Aliasing aliasing(function.front());
    for (TorchOp op : llvm::make_early_inc_range(function.getOps<TorchOp>())) {
      if (isRewritable(op, aliasing)) {
        rewrite(op, aliasing);
        ++numRewritten;
      }
    }
  }
};
} // namespace
