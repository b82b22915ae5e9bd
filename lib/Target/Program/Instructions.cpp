// Serializes a function as instructions over numbered registers.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Serialize.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace husk;
using schema::append, schema::choose, schema::emplace;

namespace {

class FunctionWriter {
public:
  explicit FunctionWriter(func::FuncOp function);
  LogicalResult write(schema::FunctionT &out);

private:
  LogicalResult writeInstruction(Operation *op, schema::InstructionT &out);
  LogicalResult writeBlock(Region &region, schema::BlockT &out);
  void writeEffects(TorchOp op, schema::CallT &out);
  LogicalResult writePack(PackOp op, schema::PackSiteT &out);
  std::vector<uint32_t> getRegisters(ValueRange values);

  Block &body;
  Aliasing aliasing;
  DenseMap<Value, uint32_t> registers;
  /// The tensors that nothing reads after each op of their own block.
  DenseMap<Operation *, SmallVector<Value>> dying;
  /// The storages that the caller can see afterwards.
  DenseSet<Value> visible;
  /// The op of `body` that is, or holds, the last that can stop the program.
  Operation *lastCheck = nullptr;
};

} // namespace

FunctionWriter::FunctionWriter(func::FuncOp function)
    : body(function.front()), aliasing(body) {
  getRegisters(body.getArguments());
  llvm::MapVector<Value, Operation *> lastUsers;
  body.walk<WalkOrder::PreOrder>([&](Operation *op) {
    for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
      if (isa<husk::TensorType>(value.getType()))
        lastUsers[value] = value.getParentBlock()->findAncestorOpInBlock(*op);
    auto call = dyn_cast<TorchOp>(op);
    // A frozen program has no eager run to fall back on. It fails as eager
    // does.
    bool mayFail = call ? call.checksValues()
                        : isa<arith::ArithDialect>(op->getDialect()) &&
                              !isa<arith::ConstantOp>(op);
    if (isa<AssumeOp, AssumeValueOp>(op) ||
        (mayFail && !function->hasAttr(kFrozenAttr)))
      lastCheck = body.findAncestorOpInBlock(*op);
    return isa<MapOp>(op) ? WalkResult::skip() : WalkResult::advance();
  });
  for (auto [value, op] : lastUsers)
    dying[op].push_back(value);
  for (Value result : body.getTerminator()->getOperands())
    visible.insert(aliasing.getStorage(result));
}

std::vector<uint32_t> FunctionWriter::getRegisters(ValueRange values) {
  std::vector<uint32_t> numbers;
  for (Value value : values)
    numbers.push_back(
        registers.try_emplace(value, registers.size()).first->second);
  return numbers;
}

void FunctionWriter::writeEffects(TorchOp op, schema::CallT &out) {
  // Autograd has to know of writes, and of views that someone else may write
  // through. Every other op skips its layers of the dispatcher.
  bool isTracked = !op.getWrites().empty() ||
                   (!op.getAliases().empty() &&
                    llvm::any_of(op.getResults(), [&](Value view) {
                      return visible.contains(aliasing.getStorage(view)) ||
                             !aliasing.getAllWriters(view).empty();
                    }));
  using enum schema::Autograd;
  out.autograd = op.getGrad() ? Record : isTracked ? Track : Skip;

  // The rest says how to undo `op`, if the program can still fail by then.
  std::vector<uint32_t> external;
  for (int64_t number : op.getWrites())
    if (aliasing.isExternal(op.getOperand(number)))
      external.push_back(number);
  if (external.empty() && !op.getOrdered())
    return;
  bool isUnknown = op.getOrdered() && !op.isKnown();
  out.commits = isUnknown || !lastCheck || comesBefore(lastCheck, op);
  if (out.commits)
    return;
  out.saves = std::move(external);
  // Random numbers come from the device that they are for.
  ValueRange drawn = op.getNumResults() ? ValueRange(op.getResults())
                                        : ValueRange(op.getOperands());
  if (op.getOrdered() && !drawn.empty())
    if (auto type = dyn_cast<husk::TensorType>(drawn.front().getType()))
      out.saves_generator = type.getDevice();
}

LogicalResult FunctionWriter::writePack(PackOp op, schema::PackSiteT &out) {
  if (!llvm::all_of(op.getOperands(), llvm::IsaPred<BlockArgument>))
    return op.emitOpError("must take arguments of the function");
  out.index = op.getIndex();
  out.recipe = op.getRecipe();
  out.rows = op.getType().getRows();
  out.columns = op.getType().getColumns();
  out.device = op.getType().getDevice();
  for (StringRef name : op.getPlanes().getAsValueRange<StringAttr>()) {
    if (auto terms = PackOp::parsePlane(name)) {
      out.owners.push_back(terms->first);
      out.planes.push_back(terms->second);
    }
  }
  out.is_sparse = op.getSparse();
  if (LayoutAttr layout = op.getLayoutAttr())
    layout.getValue().write(emplace(out.layout));
  if (ObstacleAttr obstacle = op.getObstacleAttr())
    obstacle.getValue().write(emplace(out.obstacle));
  out.sources = getRegisters(op.getSources());
  out.result = getRegisters(op.getResult()).front();
  return success();
}

LogicalResult FunctionWriter::writeBlock(Region &region, schema::BlockT &out) {
  if (region.empty())
    return success();
  out.arguments = getRegisters(region.getArguments());
  for (Operation &op : region.front().without_terminator())
    if (failed(writeInstruction(&op, append(out.instructions))))
      return failure();
  out.results = getRegisters(region.front().getTerminator()->getOperands());
  return success();
}

LogicalResult FunctionWriter::writeInstruction(Operation *op,
                                               schema::InstructionT &out) {
  out.operands = getRegisters(op->getOperands());
  out.results = getRegisters(op->getResults());
  out.dying = getRegisters(dying.lookup(op));
  if (auto branch = dyn_cast<scf::IfOp>(op)) {
    auto &own = choose<schema::BranchT>(out.action);
    return success(
        succeeded(writeBlock(branch.getThenRegion(), emplace(own.if_true))) &&
        succeeded(writeBlock(branch.getElseRegion(), emplace(own.if_false))));
  }
  if (auto loop = dyn_cast<scf::ForOp>(op); loop && !loop.getUnsignedCmp())
    return writeBlock(loop.getRegion(),
                      emplace(choose<schema::LoopT>(out.action).body));
  if (failed(serializeAction(op, out.action)))
    return failure();
  if (auto call = dyn_cast<TorchOp>(op))
    writeEffects(call, *out.action.AsCall());
  if (schema::CheckedCallT *call = out.action.AsCheckedCall())
    call->saves = lastCheck && !comesBefore(lastCheck, op);
  return success();
}

LogicalResult FunctionWriter::write(schema::FunctionT &out) {
  // Guards on sizes come first, and then the packing, so that a program that
  // must be replaced stops before it has done anything.
  for (Operation &op : body.without_terminator()) {
    bool isEarly =
        out.body.empty() && (isa<ExtentOp, AssumeOp>(op) ||
                             isa<arith::ArithDialect>(op.getDialect()));
    if (isEarly)
      dying.erase(&op);
    auto pack = dyn_cast<PackOp>(op);
    if (failed(pack ? writePack(pack, append(out.packs))
                    : writeInstruction(
                          &op, append(isEarly ? out.prologue : out.body))))
      return failure();
  }
  for (BlockArgument argument : body.getArguments())
    if (!aliasing.getAllWriters(argument).empty())
      out.written.push_back(argument.getArgNumber());
  out.arguments = body.getNumArguments();
  out.results = getRegisters(body.getTerminator()->getOperands());
  out.registers = registers.size();
  return success();
}

LogicalResult husk::serializeFunction(func::FuncOp function,
                                      schema::FunctionT &out) {
  if (!function.getBody().hasOneBlock())
    return function.emitOpError("must have exactly one block");
  out.name = function.getSymName();
  return FunctionWriter(function).write(out);
}
