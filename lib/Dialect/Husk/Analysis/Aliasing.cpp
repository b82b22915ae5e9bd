// Which tensors of a function share storage, and which ops write to it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "mlir/Interfaces/ControlFlowInterfaces.h"

using namespace mlir;
using namespace husk;

SmallVector<TorchOp> husk::listCalls(Block &block) {
  SmallVector<TorchOp> calls;
  block.walk([&](TorchOp op) { calls.push_back(op); });
  return calls;
}

/// What `op` writes to, if it is a kernel's form of `index_copy_`.
static SmallVector<Value> getTargets(Operation *op) {
  if (auto put = dyn_cast<PutRowsOp>(op))
    return {put.getTarget()};
  auto call = dyn_cast<CheckedCallOp>(op);
  return call ? llvm::to_vector_of<Value>(call.getTargets())
              : SmallVector<Value>();
}

Aliasing::Aliasing(Block &block) {
  SmallVector<TorchOp> calls = listCalls(block);
  for (TorchOp op : calls)
    for (int64_t number : op.getAliases())
      for (Value result : op.getResults())
        addAlias(result, op.getOperand(number));
  block.walk([&](RegionBranchOpInterface op) {
    RegionBranchSuccessorMapping flow;
    op.getSuccessorOperandInputMapping(flow);
    for (auto &[operand, receivers] : flow)
      for (Value receiver : receivers)
        addAlias(receiver, operand->get());
  });
  for (TorchOp op : calls)
    for (int64_t number : op.getWrites())
      writers[getStorage(op.getOperand(number))].push_back(op);
  block.walk([&](Operation *op) {
    for (Value target : getTargets(op))
      kernelWriters[getStorage(target)].push_back(op);
  });
}

void Aliasing::addAlias(Value value, Value other) {
  classes.unionSets(other.getAsOpaquePointer(), value.getAsOpaquePointer());
}

Value Aliasing::getStorage(Value value) const {
  auto leader = classes.findLeader(value.getAsOpaquePointer());
  return leader == classes.member_end() ? value
                                        : Value::getFromOpaquePointer(*leader);
}

SmallVector<Value> Aliasing::getAliases(Value value) const {
  auto leader = classes.findLeader(value.getAsOpaquePointer());
  if (leader == classes.member_end())
    return {value};
  return llvm::to_vector(
      llvm::map_range(llvm::make_range(leader, classes.member_end()),
                      Value::getFromOpaquePointer));
}

bool Aliasing::isExternal(Value value) const {
  return llvm::any_of(getAliases(value), [](Value alias) {
    return !isa_and_present<TorchOp, DequantMatmulOp, RoutedMatmulOp,
                            DequantRowsOp, DecodeOp, AllocOp, CheckedCallOp,
                            MapOp, AttentionOp, GroupOp>(alias.getDefiningOp());
  });
}

bool Aliasing::isPrivate(Value value) const {
  auto mayKeep = [](Operation *user) {
    auto call = dyn_cast<TorchOp>(user);
    if (!call)
      return user->hasTrait<OpTrait::IsTerminator>();
    return call.getGrad() || !call.isKnown() || call.is(Operator::Rebinds);
  };
  return !isExternal(value) && getAllWriters(value).empty() &&
         llvm::none_of(getAliases(value), [&](Value alias) {
           return llvm::any_of(alias.getUsers(), mayKeep);
         });
}

ArrayRef<TorchOp> Aliasing::getWriters(Value value) const {
  auto found = writers.find(getStorage(value));
  return found == writers.end() ? ArrayRef<TorchOp>() : found->second;
}

SmallVector<Operation *> Aliasing::getAllWriters(Value value) const {
  SmallVector<Operation *> all(getWriters(value));
  llvm::append_range(all, kernelWriters.lookup(getStorage(value)));
  return all;
}

/// Whether `op` holds a call that `matches`, or a kernel's write.
static bool hasCall(Operation *op, function_ref<bool(TorchOp)> matches) {
  auto visit = [&](Operation *inner) {
    auto call = dyn_cast<TorchOp>(inner);
    return (call ? matches(call) : !getTargets(inner).empty())
               ? WalkResult::interrupt()
               : WalkResult::advance();
  };
  return !isa<MapOp, DecodeOp>(op) && op->walk(visit).wasInterrupted();
}

static bool writes(TorchOp call) { return !call.getWrites().empty(); }

bool husk::mayChangeTensors(Operation *op) {
  return hasCall(op,
                 [](TorchOp call) { return writes(call) || !call.isKnown(); });
}

bool husk::isWrittenBetween(Operation *from, Operation *to) {
  if (from->getBlock() != to->getBlock())
    return true;
  for (Operation *op = from; op != to; op = op->getNextNode())
    if (hasCall(op, writes))
      return true;
  return false;
}

bool husk::comesBefore(Operation *a, Operation *b) {
  Operation *around = a->getBlock()->findAncestorOpInBlock(*b);
  return around && a->isBeforeInBlock(around);
}
