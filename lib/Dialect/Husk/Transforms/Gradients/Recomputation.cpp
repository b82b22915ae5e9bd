// Chooses what a backward pass computes again, so that it need not be saved.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Recomputation.h"
#include "Fusion/Product.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace husk;

/// Whether `op` takes one quick pass over its operands.
static bool isCheapToRepeat(TorchOp op) {
  using enum Meaning;
  return llvm::is_contained({Add, Sub, Mul, Div, Pow, Convert, Neg, Sqrt, Rsqrt,
                             Exp, Tanh, Sigmoid, Relu, Silu, Gelu, Sum, Mean,
                             Cat},
                            op.getMeaning());
}

static bool isReturned(Value value) {
  return llvm::any_of(value.getUsers(), llvm::IsaPred<func::ReturnOp>);
}

Recomputation::Recomputation(TangentsOp tangents, const Aliasing &aliasing)
    : tangents(tangents), aliasing(aliasing) {
  Block &body = *tangents->getBlock();
  for (Operation *op = tangents->getNextNode(); op != body.getTerminator();
       op = op->getNextNode())
    for (Value operand : op->getOperands())
      read.insert(aliasing.getStorage(operand));

  addWeights();
  Operation *begin = nullptr;
  unsigned depth = 0;
  for (Operation &op :
       llvm::make_range(body.begin(), tangents->getIterator())) {
    auto mark = dyn_cast<CheckpointOp>(op);
    if (!mark) {
      addIfCheap(&op);
    } else if (!mark.getEnd()) {
      if (depth++ == 0)
        begin = mark;
    } else if (depth > 0) {
      if (--depth == 0)
        addCheckpoint(begin, mark);
    }
  }
}

bool Recomputation::isForward(Value value) const {
  Operation *source = value.getDefiningOp();
  return !source || source->isBeforeInBlock(tangents);
}

/// The backward pass decodes each quantized weight for itself, where fusion
/// then finds it.
void Recomputation::addWeights() {
  auto function = tangents->getParentOfType<func::FuncOp>();
  Provenance provenance(function, aliasing);
  for (TorchOp op : function.getOps<TorchOp>()) {
    std::optional<Product> product = op->isBeforeInBlock(tangents)
                                         ? Product::match(op, provenance)
                                         : std::nullopt;
    if (!product)
      continue;
    product->absorbScaleAndBias(provenance, /*absorbScale=*/true);
    Slice slice = Slice::of(product->weight, aliasing);
    for (Operation *part : slice.ops)
      if (cast<TorchOp>(part).getGrad())
        part->setAttr(kTrainedAttr, UnitAttr::get(part->getContext()));
    if (!slice.obstacle)
      repeated.insert_range(slice.ops);
  }
}

bool Recomputation::isRepeatable(TorchOp op) const {
  auto isSettled = [&](Value operand) {
    ArrayRef<TorchOp> writers = aliasing.getWriters(operand);
    return writers.empty() || writers.back()->isBeforeInBlock(op);
  };
  auto isPlain = [&](Value result) {
    return aliasing.getWriters(result).empty() && !isReturned(result);
  };
  return op.isKnown() && !op.getOrdered() && op.getWrites().empty() &&
         llvm::all_of(op.getOperands(), isSettled) &&
         llvm::all_of(op.getResults(), isPlain);
}

void Recomputation::addIfCheap(Operation *op) {
  auto isAtHand = [&](Value value) {
    return !isa<husk::TensorType>(value.getType()) || atHand.contains(value) ||
           read.contains(aliasing.getStorage(value));
  };
  bool hasOperands = llvm::all_of(op->getOperands(), isAtHand);
  auto call = dyn_cast<TorchOp>(op);
  // A view that is returned is saved itself, so that autograd notices a write
  // to it even if it does not know that it is a view.
  bool isView = call && !call.getAliases().empty() &&
                call.getWrites().empty() &&
                llvm::none_of(call.getResults(), isReturned);
  bool isCheap = call && hasOperands && op->getNumOperands() > 0 &&
                 isCheapToRepeat(call) && isRepeatable(call);
  if (!isView && !isCheap && !isa<arith::ArithDialect>(op->getDialect()))
    return;
  repeated.insert(op);
  if (hasOperands)
    atHand.insert_range(op->getResults());
}

void Recomputation::addCheckpoint(Operation *begin, Operation *end) {
  auto isLater = [&](Operation *user) {
    return isa<func::ReturnOp>(user) ||
           (end->isBeforeInBlock(user) && user->isBeforeInBlock(tangents));
  };
  auto escapes = [&](Value result) {
    return llvm::any_of(aliasing.getAliases(result), [&](Value alias) {
      return llvm::any_of(alias.getUsers(), isLater);
    });
  };
  for (Operation *op = begin; op != end; op = op->getNextNode()) {
    auto call = dyn_cast<TorchOp>(op);
    if (!call || !call.getAliases().empty() || !isRepeatable(call))
      continue;
    // Otherwise each checkpoint would need all those before it.
    if (llvm::none_of(call.getResults(), escapes))
      repeated.insert(op);
    else if (atHand.contains(call.getResult(0)))
      repeated.erase(op);
  }
}

void Recomputation::collect(Operation *user, SetVector<Operation *> &ops,
                            SetVector<Value> &saved) const {
  SmallVector<Value> wanted(user->getOperands());
  auto include = [&](Operation *op) {
    if (ops.insert(op))
      llvm::append_range(wanted, op->getOperands());
  };
  while (!wanted.empty()) {
    Value value = wanted.pop_back_val();
    if (!isForward(value))
      continue;
    if (!repeated.contains(value.getDefiningOp())) {
      saved.insert(value);
      continue;
    }
    include(value.getDefiningOp());
    // Only the writes that fill a weight are ever repeated.
    for (TorchOp writer : aliasing.getWriters(value))
      if (repeated.contains(writer))
        include(writer);
  }
}
