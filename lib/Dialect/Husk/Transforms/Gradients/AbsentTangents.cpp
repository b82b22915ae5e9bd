// Leaves out of a backward pass the outputs that have got no gradient.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "AbsentTangents.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"

using namespace mlir;
using namespace husk;

namespace {

/// What a storage has been computed from. The greater one wins.
enum class Flow : uint8_t { NoTangent, Absent, Present };

class Flows {
public:
  explicit Flows(Block &block) : aliasing(block) {}

  Flow get(Value value) const {
    return flows.lookup(aliasing.getStorage(value));
  }
  void set(ValueRange values, Flow flow) {
    for (Value value : values)
      flows[aliasing.getStorage(value)] = flow;
  }
  void visit(TorchOp op);

private:
  bool skipSum(TorchOp op);

  Aliasing aliasing;
  DenseMap<Value, Flow> flows;
};

} // namespace

/// add(present, absent)  ->  present
bool Flows::skipSum(TorchOp op) {
  if (op.getSchema() != aten::Add || op.getNumOperands() != 2 ||
      getNumber(op, 2, 1) != 1)
    return false;
  bool isSecond = get(op.getOperand(0)) == Flow::Absent;
  Value kept = op.getOperand(isSecond), sum = op.getResult(0);
  if (get(op.getOperand(!isSecond)) != Flow::Absent ||
      kept.getType() != sum.getType() || !aliasing.getWriters(kept).empty() ||
      !aliasing.getWriters(sum).empty())
    return false;
  sum.replaceAllUsesWith(kept);
  aliasing.addAlias(sum, kept);
  return true;
}

void Flows::visit(TorchOp op) {
  Flow flow = Flow::NoTangent;
  for (Value operand : op.getOperands())
    flow = std::max(flow, get(operand));
  if (flow == Flow::Present && skipSum(op))
    return;

  // Where a node has got only some of its gradients, the others are zeros.
  TorchBuilder builder(op.getLoc(), op);
  for (OpOperand &operand : op->getOpOperands()) {
    int64_t number = operand.getOperandNumber();
    if (flow != Flow::Present || get(operand.get()) != Flow::Absent ||
        llvm::is_contained(op.getWrites(), number) ||
        llvm::is_contained(op.getAliases(), number))
      continue;
    auto type = cast<husk::TensorType>(operand.get().getType());
    operand.set(builder.call(
        aten::ZerosLike, {operand.get()},
        type.isContiguous() ? type : type.getView(type.getShape())));
  }
  set(op.getResults(), flow);
  for (int64_t number : op.getWrites())
    set(op.getOperand(number), flow);
}

BitVector husk::dropAbsentTangents(GradientsOp gradients, ValueRange present,
                                   ValueRange absent) {
  Block &block = *gradients->getBlock();
  Flows flows(block);
  flows.set(present, Flow::Present);
  flows.set(absent, Flow::Absent);
  for (TorchOp op : block.getOps<TorchOp>())
    flows.visit(op);
  BitVector isAbsent;
  for (Value gradient : gradients.getGradients())
    isAbsent.push_back(flows.get(gradient) == Flow::Absent);
  return isAbsent;
}
