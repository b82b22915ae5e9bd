// Which tensors of a function share storage, and which ops write to it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"

using namespace mlir;
using namespace husk;

Aliasing::Aliasing(Block &block) {
  for (TorchOp op : block.getOps<TorchOp>())
    for (int64_t number : op.getAliases())
      for (Value result : op.getResults())
        addAlias(result, op.getOperand(number));
  for (TorchOp op : block.getOps<TorchOp>())
    for (int64_t number : op.getWrites())
      writers[getStorage(op.getOperand(number))].push_back(op);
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
    return !isa_and_present<TorchOp, DequantMatmulOp, DequantRowsOp, AllocOp,
                            CheckedCallOp, MapOp>(alias.getDefiningOp());
  });
}

bool Aliasing::isPrivate(Value value) const {
  auto mayKeep = [](Operation *user) {
    auto call = dyn_cast<TorchOp>(user);
    if (!call)
      return user->hasTrait<OpTrait::IsTerminator>();
    return call.getGrad() || !call.isKnown() ||
           llvm::is_contained<StringRef>({"aten::set_data", "aten::set_"},
                                         call.getOperatorName());
  };
  return !isExternal(value) && getWriters(value).empty() &&
         llvm::none_of(getAliases(value), [&](Value alias) {
           return llvm::any_of(alias.getUsers(), mayKeep);
         });
}

ArrayRef<TorchOp> Aliasing::getWriters(Value value) const {
  auto found = writers.find(getStorage(value));
  return found == writers.end() ? ArrayRef<TorchOp>() : found->second;
}

bool husk::isWrittenBetween(Operation *from, Operation *to) {
  for (Operation *op = from; op != to; op = op->getNextNode())
    if (auto call = dyn_cast<TorchOp>(op); call && !call.getWrites().empty())
      return true;
  return false;
}
