// Groups maps, and the writes of rows that follow them.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Groups.h"
#include "Views.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Support/Launches.h"

using namespace mlir;
using namespace husk;

namespace {

/// How an op sees a tensor, in the terms of `husk.map`.
struct Read {
  Value input;
  int64_t offset;
  husk::TensorType view;
};

/// Collects ops for as long as they could run at the place of the last.
class Collector {
public:
  explicit Collector(Block &block) : aliasing(block) {}
  void visit(Operation *op);
  void close();

  SmallVector<SmallVector<Operation *>> groups;

private:
  bool isOwn(Value value) const {
    return llvm::is_contained(members, value.getDefiningOp());
  }
  bool isDeferred(Value value) const {
    return llvm::is_contained(deferred, value.getDefiningOp());
  }
  bool mayJoin(Operation *op, ArrayRef<Read> reads,
               ArrayRef<int64_t> rows) const;

  Aliasing aliasing;
  /// The latter are views of the members' results, and go after the group.
  SmallVector<Operation *> members, deferred;
  /// The storages that the members use, and those that they write to.
  DenseSet<Value> used, written;
};

} // namespace

/// Replaces `op` if it is an `index_copy_` that a kernel can do.
static void raisePut(Operation *op) {
  enum Argument : uint8_t { Target, Dim, Indices, Source };
  auto call = dyn_cast<TorchOp>(op);
  if (!call || call.getSchema() != aten::IndexCopyTo || call.getGrad() ||
      call.getRaw())
    return;
  TensorValue target = call.getTensor(Target),
              indices = call.getTensor(Indices),
              source = call.getTensor(Source);
  std::optional<int64_t> dim = getDim(call, Dim, target.getType().getRank());
  if (!dim || !isGPU(target.getType().getDevice()) ||
      PutRowsOp::findFault(source.getType(), target.getType(),
                           indices.getType(), *dim))
    return;
  ResolvedView resolved = resolveView(source);
  ImplicitLocOpBuilder b(op->getLoc(), op);
  PutRowsOp::create(b, resolved.base, target, indices,
                    resolved.depth ? resolved.offset : -1, source.getType(),
                    *dim);
  op->erase();
  while (source != resolved.base && source.use_empty()) {
    auto view = source.getDefiningOp<TorchOp>();
    source = view.getTensor(0);
    view.erase();
  }
}

/// The sizes and the strides that lead from row to row.
static SmallVector<std::pair<int64_t, int64_t>>
listSteps(husk::TensorType type) {
  SmallVector<std::pair<int64_t, int64_t>> steps;
  for (auto [dim, stride] : llvm::enumerate(type.computeStrides()))
    if (dim + 1 < type.getShape().size() && type.getShape()[dim] != 1)
      steps.emplace_back(type.getShape()[dim], stride);
  return steps;
}

/// Whether each of `rows` reads only the same row of the input, which one block
/// has computed.
static bool readsOwnRow(const Read &read, ArrayRef<int64_t> rows) {
  auto type = cast<husk::TensorType>(read.input.getType());
  if (read.view.getRank() == 0 || read.view.getShape().drop_back() != rows ||
      getWidth(type) > launches::kMaxChainedWidth)
    return false;
  return read.offset < 0 ||
         (read.offset + getWidth(read.view) <= getWidth(type) &&
          listSteps(read.view) == listSteps(type));
}

bool Collector::mayJoin(Operation *op, ArrayRef<Read> reads,
                        ArrayRef<int64_t> rows) const {
  constexpr size_t kMaxMembers = 8;
  if (members.size() == kMaxMembers)
    return false;
  if (auto put = dyn_cast<PutRowsOp>(op);
      put && used.contains(aliasing.getStorage(put.getTarget())))
    return false;
  for (Value operand : op->getOperands())
    if (isDeferred(operand) || written.contains(aliasing.getStorage(operand)))
      return false;
  return llvm::all_of(reads, [&](const Read &read) {
    return !isOwn(read.input) || readsOwnRow(read, rows);
  });
}

void Collector::close() {
  if (members.empty())
    return;
  for (Operation *view : llvm::reverse(deferred))
    if (view->isBeforeInBlock(members.back()))
      view->moveAfter(members.back());
  groups.push_back(std::exchange(members, {}));
  deferred.clear();
  used.clear();
  written.clear();
}

void Collector::visit(Operation *op) {
  auto map = dyn_cast<MapOp>(op);
  auto put = dyn_cast<PutRowsOp>(op);
  if (put || (map && isGPU(map.getType().getDevice()))) {
    SmallVector<Read> reads;
    if (put)
      reads.push_back({put.getSource(), put.getOffset(), put.getView()});
    for (unsigned number = 0; map && number < map.getNumOperands(); ++number)
      reads.push_back({map.getOperand(number), map.getOffsets()[number],
                       map.getView(number)});
    ArrayRef<int64_t> shape = (put ? put.getView() : map.getType()).getShape();
    if (!mayJoin(op, reads, shape.drop_back(!shape.empty())))
      close();
    members.push_back(op);
    for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
      used.insert(aliasing.getStorage(value));
    if (put)
      written.insert(aliasing.getStorage(put.getTarget()));
    return;
  }

  // Any other op either stays in front of the group, or ends it.
  auto call = dyn_cast<TorchOp>(op);
  bool isView = call && call.is(Operator::KeepsStart) && !call.getGrad();
  isView |=
      call && isOneOf(call, {aten::Slice, aten::Select}) && !call.getGrad();
  bool depends = llvm::any_of(op->getOperands(), [&](Value own) {
    return isOwn(own) || isDeferred(own);
  });
  if (isView && depends)
    deferred.push_back(op);
  else if (depends || op->getNumRegions() || mayChangeTensors(op) ||
           (!isView && !written.empty()))
    close();
}

size_t husk::groupRows(Block &block) {
  for (Operation &op : llvm::make_early_inc_range(block))
    raisePut(&op);
  auto ops =
      llvm::to_vector(llvm::make_pointer_range(block.without_terminator()));
  Collector collector(block);
  for (Operation *op : ops)
    collector.visit(op);
  collector.close();
  // Only now, since the analysis does not know their results.
  size_t saved = 0;
  for (ArrayRef<Operation *> members : collector.groups) {
    if (members.size() > 1 || isa<PutRowsOp>(members.front()))
      GroupOp::enclose(members);
    saved += members.size() - 1;
  }
  return saved;
}
