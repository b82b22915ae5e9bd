// Turns tensors that are written to into a series of values.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Transforms/RemoveWrites.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using namespace husk;

/// The op of which `tensor` is a view, or null.
static TorchOp getViewOp(Value tensor) {
  auto op = tensor.getDefiningOp<TorchOp>();
  return op && !op.getAliases().empty() ? op : TorchOp();
}

/// "aten::add.Tensor" for "aten::add_.Tensor", and "aten::__rshift__.Scalar"
/// for "aten::__irshift__.Scalar". Empty for an operator that is not in place.
static std::string getPlainSchema(TorchOp op) {
  StringRef name = op.getOperatorName(),
            overload = op.getSchema().drop_front(name.size());
  if (name.consume_front("aten::__i"))
    return ("aten::__" + name + overload).str();
  return name.consume_back("_") ? (name + overload).str() : "";
}

namespace {

/// Goes through a block in order, and knows what each storage holds by then.
struct Versions {
  /// What `tensor` shows now. A view is taken again from its newer base.
  TensorValue read(Value tensor);
  LogicalResult write(Value tensor, TensorValue contents);
  LogicalResult visit(Operation *op);

  TorchBuilder builder;
  /// For the tensors that are no views.
  DenseMap<Value, TensorValue> latest;
};

} // namespace

TensorValue Versions::read(Value tensor) {
  TorchOp view = getViewOp(tensor);
  if (!view)
    return latest.lookup_or(tensor, cast<TensorValue>(tensor));
  TensorValue base = read(view.getOperand(0));
  if (base == view.getOperand(0))
    return cast<TensorValue>(tensor);
  Operation *copy = builder.clone(*view);
  copy->setOperand(0, base);
  return cast<TensorValue>(
      copy->getResult(cast<OpResult>(tensor).getResultNumber()));
}

LogicalResult Versions::write(Value tensor, TensorValue contents) {
  TorchOp view = getViewOp(tensor);
  if (!view) {
    latest[tensor] = contents;
    return success();
  }
  TensorValue base = read(view.getOperand(0));
  StringRef inverse = view.getSchema();
  SmallVector<OpFoldResult> arguments = {contents};
  for (unsigned position = 1; position < view.getArguments().size(); ++position)
    arguments.push_back(view.getArgument(position));
  switch (view.is(Operator::MayCopy) ? Meaning::Unknown : view.getMeaning()) {
  case Meaning::Reshape:
  case Meaning::Squeeze:
    inverse = aten::ViewAs;
    arguments = {contents, base};
    break;
  case Meaning::Slice:
  case Meaning::Select:
    inverse = view.getMeaning() == Meaning::Slice ? aten::SliceScatter
                                                  : aten::SelectScatter;
    arguments.insert(arguments.begin(), base);
    break;
  case Meaning::Permute: {
    SmallVector<int64_t> order =
        getConstantIntValues(view.getList(1)).value_or(SmallVector<int64_t>());
    for (int64_t &dim : order)
      dim = (dim + std::ssize(order)) % std::ssize(order);
    arguments[1] = builder.getI64ArrayAttr(invertPermutationVector(order));
    break;
  }
  case Meaning::Transpose:
    break;
  default:
    return view.emitError("a write through ")
           << view.getSchema() << " can't be converted to linalg";
  }
  return write(view.getOperand(0),
               builder.call(inverse, arguments, base.getType()));
}

LogicalResult Versions::visit(Operation *op) {
  auto call = dyn_cast<TorchOp>(op);
  builder.setInsertionPoint(op);
  builder.setLoc(op->getLoc());
  // A view keeps its first base, by which its storage is known.
  if (call && !call.getAliases().empty())
    return success();
  bool writes = call && !call.getWrites().empty();
  Value target = writes ? call.getOperand(0) : Value();
  op->walk([&](Operation *inner) {
    for (OpOperand &use : inner->getOpOperands())
      if (isa<TensorValue>(use.get()) &&
          use.get().getParentBlock() == op->getBlock())
        use.set(read(use.get()));
  });
  if (!writes)
    return success();

  std::string schema = getPlainSchema(call);
  if (call.getWrites() != ArrayRef<int64_t>{0} || call.getNumResults() != 0 ||
      (Operator::find(schema).meaning == Meaning::Unknown &&
       !call.is(Operator::Patches)) ||
      Operator::find(schema).has(Operator::KeepsStart))
    return call.emitError()
           << call.getSchema() << " can't be converted to linalg";
  auto plain = TorchOp::create(builder, target.getType(), schema,
                               call.getArguments(), call.getInputs());
  LogicalResult written = write(target, cast<TensorValue>(plain.getResult(0)));
  call.erase();
  return written;
}

FailureOr<SmallVector<unsigned>> husk::removeWrites(func::FuncOp function) {
  Block &body = function.front();
  Aliasing aliasing(body);
  for (TorchOp op : listCalls(body)) {
    auto passesRegion = [&](Value alias) {
      Operation *source = alias.getDefiningOp();
      return alias.getParentBlock() != &body
                 ? !source
                 : source && source->getNumRegions() &&
                       !isa<MapOp, DecodeOp>(source);
    };
    for (int64_t number : op.getWrites())
      if (op->getBlock() != &body ||
          llvm::any_of(aliasing.getAliases(op.getOperand(number)),
                       passesRegion))
        return op.emitError(
            "a write in a branch or a loop, or to what one gives, "
            "can't be converted to linalg");
  }

  Versions versions{TorchBuilder(function.getLoc(), function.getContext()),
                    DenseMap<Value, TensorValue>()};
  for (Operation &op : llvm::make_early_inc_range(body))
    if (failed(versions.visit(&op)))
      return failure();
  SmallVector<unsigned> written;
  for (BlockArgument argument : body.getArguments()) {
    if (Value last = versions.latest.lookup(argument)) {
      written.push_back(argument.getArgNumber());
      body.getTerminator()->insertOperands(
          body.getTerminator()->getNumOperands(), last);
    }
  }
  function.setType(versions.builder.getFunctionType(
      body.getArgumentTypes(), body.getTerminator()->getOperandTypes()));
  return written;
}
