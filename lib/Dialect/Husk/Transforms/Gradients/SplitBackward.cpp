// Makes a program of the forward or of the backward pass of a function.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "AbsentTangents.h"
#include "Recomputation.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/IR/IRMapping.h"

namespace husk {
#define GEN_PASS_DEF_SPLITBACKWARDPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

namespace {

class Splitter {
public:
  Splitter(func::FuncOp entry, TangentsOp tangents);

  /// Call one of these, once.
  void keepForward();
  void keepBackward(ArrayRef<unsigned> present);

  SetVector<Value> saved;

private:
  void copyBackward(TorchBuilder &builder, IRMapping &mapping) const;

  func::FuncOp entry;
  TangentsOp tangents;
  Aliasing aliasing;
  Recomputation recomputation;
  /// The ops after `tangents`, without the terminator.
  SmallVector<Operation *> backward;
};

} // namespace

Splitter::Splitter(func::FuncOp entry, TangentsOp tangents)
    : entry(entry), tangents(tangents), aliasing(entry.front()),
      recomputation(tangents, aliasing) {
  SetVector<Operation *> repeated;
  for (Operation *op = tangents->getNextNode(); !isa<func::ReturnOp>(op);
       op = op->getNextNode()) {
    backward.push_back(op);
    recomputation.collect(op, repeated, saved);
  }
}

void Splitter::keepForward() {
  Operation *terminator = entry.front().getTerminator();
  DenseMap<Value, int64_t> positions;
  for (OpOperand &operand : terminator->getOpOperands())
    positions.try_emplace(operand.get(), operand.getOperandNumber());
  auto give = [&](Value value) {
    auto [found, isNew] =
        positions.try_emplace(value, terminator->getNumOperands());
    if (isNew)
      terminator->insertOperands(found->second, value);
    return found->second;
  };
  Builder builder(entry);
  entry->setAttr(kOutputsAttr, builder.getDenseI64ArrayAttr(llvm::map_to_vector(
                                   tangents.getOutputs(), give)));
  entry->setAttr(kSavedAttr, builder.getDenseI64ArrayAttr(
                                 llvm::map_to_vector(saved, give)));
  entry.setType(builder.getFunctionType(entry.getArgumentTypes(),
                                        terminator->getOperandTypes()));
  for (Operation *op : llvm::reverse(backward))
    op->erase();
  tangents.erase();
}

/// A forward op is repeated just before the first that needs it.
void Splitter::copyBackward(TorchBuilder &builder, IRMapping &mapping) const {
  SetVector<Operation *> repeated;
  SetVector<Value> used;
  for (Operation *op : backward) {
    size_t done = repeated.size();
    recomputation.collect(op, repeated, used);
    SmallVector<Operation *> missing(repeated.getArrayRef().drop_front(done));
    llvm::sort(missing, std::mem_fn(&Operation::isBeforeInBlock));
    for (Operation *earlier : missing)
      builder.clone(*earlier, mapping);
    builder.clone(*op, mapping);
  }
}

void Splitter::keepBackward(ArrayRef<unsigned> present) {
  TorchBuilder builder(entry.getLoc(), entry);
  auto function = func::FuncOp::create(builder, entry.getName(),
                                       builder.getFunctionType({}, {}));
  Block *body = function.addEntryBlock();
  builder.setInsertionPointToEnd(body);

  IRMapping mapping;
  SmallVector<DictionaryAttr> attributes;
  auto addArgument = [&](Type type, StringRef role) {
    attributes.push_back(builder.getDictionaryAttr(
        builder.getNamedAttr(role, builder.getUnitAttr())));
    return body->addArgument(type, builder.getLoc());
  };
  for (Value value : saved) {
    mapping.map(value, addArgument(value.getType(), kActivationAttr));
    if (auto argument = dyn_cast<BlockArgument>(value))
      attributes.back() = entry.getArgAttrDict(argument.getArgNumber());
  }
  std::array<SmallVector<Value>, 2> byPresence;
  for (OpResult tangent : tangents.getResults()) {
    // Autograd may pass any strides.
    auto type = cast<husk::TensorType>(tangent.getType());
    Value given = addArgument(type.getView(type.getShape()), kTangentAttr);
    mapping.map(tangent, builder.call(aten::Contiguous, {given}, type,
                                      /*isView=*/true));
    byPresence[llvm::is_contained(present, tangent.getResultNumber())]
        .push_back(given);
  }
  copyBackward(builder, mapping);

  GradientsOp gradients = *function.getOps<GradientsOp>().begin();
  BitVector isAbsent =
      dropAbsentTangents(gradients, byPresence[true], byPresence[false]);
  SmallVector<Value> results;
  SmallVector<Attribute> returns;
  for (auto [number, gradient] : llvm::enumerate(gradients.getGradients())) {
    if (isAbsent[number]) {
      returns.push_back(
          builder.getAttr<LiteralAttr>(builder.getStringAttr("None")));
      continue;
    }
    returns.push_back(builder.getAttr<ResultAttr>(results.size()));
    results.push_back(gradient);
  }
  gradients.erase();
  func::ReturnOp::create(builder, results);
  function.setType(builder.getFunctionType(body->getArgumentTypes(),
                                           ValueRange(results).getTypes()));
  function.setAllArgAttrs(attributes);
  function->setAttr(kReturnsAttr, builder.getArrayAttr(returns));

  // The guards and the write-backs are the forward pass's.
  for (Operation &op : llvm::make_early_inc_range(*entry->getBlock()))
    if (isa<GuardOp, RebuildOp, WriteBackOp>(op) || &op == entry)
      op.erase();
}

/// The caller gives autograd one node for the whole function.
static void leaveAutograd(func::FuncOp function) {
  function.walk([](Operation *op) {
    auto call = dyn_cast<TorchOp>(op);
    if (isa<CheckpointOp>(op) ||
        (call && call.getSchema() == aten::RequiresGrad))
      op->erase();
    else if (call)
      call.setGrad(false);
  });
}

static LogicalResult checkMarks(func::FuncOp entry, TangentsOp tangents) {
  auto ends = entry.getOps<GradientsOp>();
  if (!llvm::hasSingleElement(entry.getOps<TangentsOp>()) ||
      !llvm::hasSingleElement(ends) ||
      (*ends.begin())->isBeforeInBlock(tangents))
    return tangents.emitOpError(
        "must be the only one, and be followed by one husk.gradients");
  for (Value result : entry.front().getTerminator()->getOperands())
    if (Operation *source = result.getDefiningOp();
        source && !source->isBeforeInBlock(tangents))
      return source->emitOpError("is in the backward pass, and yet returned");
  for (Operation &op : entry.front())
    if (op.getNumRegions() != 0)
      return op.emitOpError("can't be in a function with a backward pass");
  if (!entry->hasAttr(kReturnsAttr))
    return entry.emitOpError("has not been desugared");
  return success();
}

namespace {
struct SplitBackwardPass final
    : husk::impl::SplitBackwardPassBase<SplitBackwardPass> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    auto marks = entry.getOps<TangentsOp>();
    size_t numOutputs = marks.empty() ? 0 : (*marks.begin()).getNumResults();
    for (unsigned number : tangents) {
      if (number >= numOutputs) {
        entry.emitOpError("has ")
            << numOutputs << " tangents, and so no number " << number;
        return signalPassFailure();
      }
    }
    if (marks.empty())
      return entry.walk([](CheckpointOp op) { op.erase(); });
    if (failed(checkMarks(entry, *marks.begin())))
      return signalPassFailure();

    Splitter splitter(entry, *marks.begin());
    numSaved += splitter.saved.size();
    tangents.empty() ? splitter.keepForward() : splitter.keepBackward(tangents);
    leaveAutograd(getEntryFunction(getOperation()));
  }
};
} // namespace
