// Spells maps, writes of rows and attention with PyTorch's operators.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Lowering.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace husk::cuda {

static TensorValue getView(TorchBuilder &b, Value input, int64_t offset,
                           husk::TensorType view) {
  auto tensor = cast<TensorValue>(input);
  if (offset < 0)
    return tensor;
  int64_t count = getNumElements(tensor);
  tensor = b.call(aten::Slice,
                  {b.reshape(tensor, count), b.getI64IntegerAttr(0),
                   b.getI64IntegerAttr(offset)},
                  view.getView(count - offset), /*isView=*/true);
  return b.call(aten::AsStrided,
                {tensor, b.getI64ArrayAttr(view.getShape()),
                 b.getI64ArrayAttr(view.computeStrides())},
                view, /*isView=*/true);
}

namespace {

/// Each row of a map's body becomes a tensor with all the result's rows.
struct MapExpander {
  husk::TensorType getType(Value row) const {
    auto vector = dyn_cast<VectorType>(row.getType());
    SmallVector<int64_t> shape(leading);
    shape.push_back(vector ? vector.getNumElements() : 1);
    return result.getType()
        .getDense(shape, getElementTypeOrSelf(row))
        .getView(shape);
  }
  TensorValue widen(TensorValue tensor, Value row) {
    SmallVector<Value> all = sizes;
    all.push_back(arith::ConstantIntOp::create(b, getWidth(getType(row)), 64));
    return b.callWithSizes(aten::Expand, tensor, all, getType(row));
  }
  TensorValue call(StringRef schema, Operation *op,
                   ArrayRef<OpFoldResult> rest = {}) {
    auto arguments = llvm::map_to_vector(op->getOperands(), [&](Value row) {
      return OpFoldResult(rows.lookup(row));
    });
    llvm::append_range(arguments, rest);
    return b.call(schema, arguments, getType(op->getResult(0)));
  }
  TensorValue makeConstant(arith::ConstantOp op);
  TensorValue compare(arith::CmpFOp op);
  TensorValue compute(Operation *op);

  TorchBuilder &b;
  TensorValue result;
  ArrayRef<int64_t> leading =
      getShape(result).drop_back(result.getType().getRank() > 0);
  SmallVector<Value> sizes = {};
  IRMapping rows = {};
};

} // namespace

TensorValue MapExpander::makeConstant(arith::ConstantOp op) {
  Attribute value = op.getValue();
  if (auto splat = dyn_cast<SplatElementsAttr>(value))
    value = splat.getSplatValue<Attribute>();
  if (auto real = dyn_cast<FloatAttr>(value))
    value = b.getF64FloatAttr(real.getValueAsDouble());
  Type element = getElementTypeOrSelf(op.getType());
  return widen(
      b.call(aten::NewFull,
             {result, b.getArrayAttr({}), value, TypeAttr::get(element)},
             result.getType().getDense({}, element)),
      op);
}

TensorValue MapExpander::compare(arith::CmpFOp op) {
  using enum arith::CmpFPredicate;
  switch (op.getPredicate()) {
  case OLT:
    return call(aten::Lt, op);
  case OLE:
    return call(aten::Le, op);
  case OGT:
    return call(aten::Gt, op);
  case OGE:
    return call(aten::Ge, op);
  case OEQ:
    return call(aten::Eq, op);
  default:
    return call(aten::Ne, op);
  }
}

TensorValue MapExpander::compute(Operation *op) {
  auto as = [&](StringRef schema) {
    return [=, this](Operation *) { return call(schema, op); };
  };
  auto integer = [&](int64_t value) { return b.getI64IntegerAttr(value); };
  return llvm::TypeSwitch<Operation *, TensorValue>(op)
      .Case([&](arith::ConstantOp own) { return makeConstant(own); })
      .Case([&](arith::CmpFOp own) { return compare(own); })
      .Case<arith::AddFOp>(as(aten::Add))
      .Case<arith::SubFOp>(as(aten::Sub))
      .Case<arith::MulFOp>(as(aten::Mul))
      .Case<arith::DivFOp>(as(aten::Div))
      .Case<arith::NegFOp>(as(aten::Neg))
      .Case<arith::SelectOp>(as(aten::Where))
      .Case<arith::MinimumFOp>(as(aten::Minimum))
      .Case<arith::MaximumFOp>(as(aten::Maximum))
      .Case<math::RoundEvenOp>(as(aten::Round))
      .Case<math::FloorOp>(as(aten::Floor))
      .Case<math::AbsFOp>(as(aten::Abs))
      .Case<math::SqrtOp>(as(aten::Sqrt))
      .Case<math::ExpOp>(as(aten::Exp))
      .Case<math::TanhOp>(as(aten::Tanh))
      .Case<math::ErfcOp>(as(aten::Erfc))
      .Case([&](vector::BroadcastOp own) {
        return widen(cast<TensorValue>(rows.lookup(own.getSource())), own);
      })
      .Case([&](vector::ReductionOp own) {
        return call(own.getKind() == vector::CombiningKind::ADD ? aten::Sum
                                                                : aten::Amax,
                    op, {b.getI64ArrayAttr(-1), b.getBoolAttr(true)});
      })
      .Case([&](vector::InsertStridedSliceOp own) {
        int64_t start = cast<IntegerAttr>(own.getOffsets()[0]).getInt();
        Value part = own.getValueToStore();
        // It would keep the overlap of a tensor that is expanded.
        TensorValue whole = b.call(
            aten::Clone, {rows.lookup(Value(own.getDest()))}, getType(own));
        return b.call(aten::SliceScatter,
                      {whole, rows.lookup(part), integer(-1), integer(start),
                       integer(start + getWidth(getType(part)))},
                      getType(own));
      })
      .Default([&](Operation *) { // The conversions are left.
        return call(aten::ToCopy, op,
                    {TypeAttr::get(getElementTypeOrSelf(op->getResult(0)))});
      });
}

void expand(MapOp op) {
  TorchBuilder b(op.getLoc(), op);
  MapExpander expander{b, allocateResult(b, op, op.getInputs()).view};
  for (auto [dim, size] : llvm::enumerate(expander.leading))
    expander.sizes.push_back(
        materializeSize(b, size, expander.result, static_cast<int64_t>(dim)));
  for (BlockArgument row : op.getBody().getArguments()) {
    unsigned number = row.getArgNumber();
    expander.rows.map(row, expander.widen(getView(b, op.getOperand(number),
                                                  op.getOffsets()[number],
                                                  op.getView(number)),
                                          row));
  }
  for (Operation &inner : op.getBody().front().without_terminator())
    expander.rows.map(inner.getResult(0), expander.compute(&inner));
  b.write(aten::CopyTo,
          {expander.result, expander.rows.lookup(op.getYielded())});
  op.replaceAllUsesWith(Value(expander.result));
  op.erase();
}

void expand(PutRowsOp op) {
  TorchBuilder b(op.getLoc(), op);
  b.write(aten::IndexCopyTo,
          {op.getTarget(), op.getDimAttr(), op.getIndices(),
           getView(b, op.getSource(), op.getOffset(), op.getView())});
  op.erase();
}

void expand(AttentionOp op) {
  husk::TensorType type = op.getType();
  if (findDimOrder(type)) { // The operator promises no strides.
    TorchBuilder b(op.getLoc(), op->getNextNode());
    TensorValue result =
        allocate(b, type, [&](int64_t dim) {
          return materializeSize(
              b, ShapedType::kDynamic,
              dim == AttentionOp::Width ? op.getValues() : op.getQuery(), dim);
        }).view;
    op.replaceAllUsesWith(Value(result));
    op.getResult().setType(type.getView(type.getShape()));
    b.write(aten::CopyTo, {result, op.getResult()});
  }
  replaceByCall(op, own::kAttendInGroups);
}

} // namespace husk::cuda
