// Lets the backward op of a softmax write over the gradient that it is given.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_OVERWRITEGRADIENTSPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// Along the last dimension, the CPU's kernels sum a row before they write it.
static bool canOverwrite(TorchOp op, const Aliasing &aliasing) {
  if (!llvm::is_contained<StringRef>(
          {"aten::_softmax_backward_data", "aten::_log_softmax_backward_data"},
          op.getSchema()) ||
      op.getGrad() || op.getNumOperands() != 2 || !op.getTensor(0) ||
      op.getArguments().size() != 4 || op.getNumResults() != 1)
    return false;
  TensorValue gradient = op.getTensor(0);
  husk::TensorType type = gradient.getType();
  auto source = gradient.getDefiningOp<TorchOp>();
  std::optional<double> dim = getNumber(op, 2);
  return source && !source.getConstant() && gradient.hasOneUse() &&
         aliasing.getAliases(gradient).size() == 1 &&
         aliasing.isPrivate(gradient) && type == op.getResult(0).getType() &&
         type.isContiguous() && type.getDevice() == "cpu" &&
         (dim == -1 || dim == type.getRank() - 1);
}

namespace {
struct OverwriteGradientsPass final
    : husk::impl::OverwriteGradientsPassBase<OverwriteGradientsPass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    Aliasing aliasing(entry.front());
    for (TorchOp op : llvm::make_early_inc_range(entry.getOps<TorchOp>())) {
      if (!canOverwrite(op, aliasing))
        continue;
      OpBuilder builder(op);
      Value gradient = op.getOperand(0);
      SmallVector<Attribute> arguments(op.getArguments().getValue());
      arguments.push_back(builder.getAttr<OperandAttr>());
      TorchOp::create(builder, op.getLoc(), TypeRange(),
                      (op.getSchema() + ".out").str(),
                      builder.getArrayAttr(arguments),
                      ValueRange{gradient, op.getOperand(1), gradient})
          .setWrites({2});
      op.getResult(0).replaceAllUsesWith(gradient);
      op.erase();
      ++numOverwritten;
    }
  }
};
} // namespace
