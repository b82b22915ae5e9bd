// Builds and inspects calls of PyTorch's operators.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "mlir/Dialect/Traits.h"

using namespace mlir;
using namespace husk;

TorchOp TorchBuilder::create(StringRef schema, ArrayRef<OpFoldResult> arguments,
                             TypeRange results) {
  SmallVector<Attribute> places;
  SmallVector<Value> operands;
  for (OpFoldResult argument : arguments) {
    if (!argument)
      argument = TypeAttr::get(getNoneType());
    auto operand = dyn_cast<Value>(argument);
    places.push_back(operand ? getAttr<OperandAttr>()
                             : cast<Attribute>(argument));
    if (operand)
      operands.push_back(operand);
  }
  return TorchOp::create(*this, results, schema, getArrayAttr(places),
                         operands);
}

void TorchBuilder::write(StringRef schema, ArrayRef<OpFoldResult> arguments) {
  create(schema, arguments, {}).setWrites({0});
}

TensorValue TorchBuilder::call(StringRef schema,
                               ArrayRef<OpFoldResult> arguments,
                               husk::TensorType type, bool isView) {
  TorchOp op = create(schema, arguments, type);
  if (isView)
    op.setAliases({0});
  return cast<TensorValue>(op.getResult(0));
}

TensorValue TorchBuilder::callWithList(StringRef schema, ValueRange tensors,
                                       Attribute dim, husk::TensorType type) {
  SmallVector<Attribute> arguments = {getArrayAttr(
      SmallVector<Attribute>(tensors.size(), getAttr<OperandAttr>()))};
  if (dim)
    arguments.push_back(dim);
  return cast<TensorValue>(
      TorchOp::create(*this, type, schema, getArrayAttr(arguments), tensors)
          .getResult(0));
}

TensorValue TorchBuilder::callWithSizes(StringRef schema, TensorValue tensor,
                                        ValueRange sizes,
                                        husk::TensorType type) {
  Attribute place = getAttr<OperandAttr>();
  SmallVector<Value> operands = {tensor};
  llvm::append_range(operands, sizes);
  ArrayAttr list = getArrayAttr(SmallVector<Attribute>(sizes.size(), place));
  auto op = TorchOp::create(*this, type, schema, getArrayAttr({place, list}),
                            operands);
  op.setAliases({0});
  return cast<TensorValue>(op.getResult(0));
}

TensorValue TorchBuilder::convert(TensorValue tensor, Type elementType) {
  husk::TensorType type = tensor.getType();
  if (type.getElementType() == elementType)
    return tensor;
  auto converted = type.getDense(type.getShape(), elementType);
  return call(aten::ToCopy, {tensor, TypeAttr::get(elementType)},
              type.isContiguous() ? converted
                                  : converted.getView(type.getShape()));
}

TensorValue TorchBuilder::expand(TensorValue tensor, ArrayRef<int64_t> shape) {
  if (tensor.getType().getShape() == shape)
    return tensor;
  return call(aten::Expand, {tensor, getI64ArrayAttr(shape)},
              tensor.getType().getView(shape), /*isView=*/true);
}

TensorValue TorchBuilder::reshape(TensorValue tensor, ArrayRef<int64_t> shape) {
  if (tensor.getType().getShape() == shape)
    return tensor;
  return call(aten::Reshape, {tensor, getI64ArrayAttr(shape)},
              tensor.getType().getView(shape), /*isView=*/true);
}

TensorValue TorchBuilder::select(TensorValue tensor, int64_t dim,
                                 int64_t index) {
  SmallVector<int64_t> shape(getShape(tensor));
  shape.erase(shape.begin() + dim);
  return call(aten::Select,
              {tensor, getI64IntegerAttr(dim), getI64IntegerAttr(index)},
              tensor.getType().getView(shape), /*isView=*/true);
}

TensorValue TorchBuilder::narrow(TensorValue tensor, int64_t dim,
                                 int64_t size) {
  SmallVector<int64_t> shape(getShape(tensor));
  if (std::exchange(shape[dim], size) == size)
    return tensor;
  return call(aten::Slice,
              {tensor, getI64IntegerAttr(dim), getI64IntegerAttr(0),
               getI64IntegerAttr(size)},
              tensor.getType().getView(shape), /*isView=*/true);
}

TensorValue TorchBuilder::transpose(TensorValue matrix) {
  SmallVector<int64_t> shape(matrix.getType().getShape());
  std::swap(shape.end()[-1], shape.end()[-2]);
  return call(aten::Transpose,
              {matrix, getI64IntegerAttr(-1), getI64IntegerAttr(-2)},
              matrix.getType().getView(shape), /*isView=*/true);
}

TensorValue TorchBuilder::scalar(double value, StringRef device) {
  SmallVector<OpFoldResult> arguments = {getF64FloatAttr(value),
                                         TypeAttr::get(getF32Type())};
  if (device != "cpu")
    arguments.append(
        {OpFoldResult(), getAttr<DeviceAttr>(getStringAttr(device))});
  return call(aten::ScalarTensor, arguments,
              husk::TensorType::get({}, getF32Type(), device));
}

static SmallVector<int64_t> broadcast(ArrayRef<int64_t> lhs,
                                      ArrayRef<int64_t> rhs) {
  SmallVector<int64_t> shape;
  OpTrait::util::getBroadcastedShape(lhs, rhs, shape);
  return shape;
}

TensorValue TorchBuilder::arithmetic(StringRef schema, TensorValue lhs,
                                     TensorValue rhs) {
  lhs = convert(lhs, getF32Type());
  rhs = convert(rhs, getF32Type());
  return call(schema, {lhs, rhs},
              lhs.getType().getView(broadcast(getShape(lhs), getShape(rhs))));
}

TensorValue TorchBuilder::where(TensorValue condition, TensorValue lhs,
                                TensorValue rhs) {
  lhs = convert(lhs, getF32Type());
  rhs = convert(rhs, getF32Type());
  return call(
      aten::Where, {condition, lhs, rhs},
      lhs.getType().getView(broadcast(
          getShape(condition), broadcast(getShape(lhs), getShape(rhs)))));
}

bool husk::keepsElementOrder(TorchOp op) {
  return op.getNumResults() == 1 && op.getTensor(0) && !op.getRaw() &&
         op.is(Operator::KeepsOrder);
}

bool husk::isTranspose(TorchOp op) {
  TensorValue source = op.getTensor(0);
  if (!source || source.getType().getRank() != 2 || op.getRaw())
    return false;
  auto isOdd = [](Attribute dim) {
    auto integer = dyn_cast<IntegerAttr>(dim);
    return integer && integer.getValue()[0];
  };
  ArrayRef<Attribute> arguments = op.getArguments().getValue();
  if (op.getSchema() == aten::Transpose && arguments.size() == 3)
    return isOdd(arguments[1]) != isOdd(arguments[2]);
  if (op.getSchema() == aten::Permute && arguments.size() == 2) {
    auto order = dyn_cast<ArrayAttr>(arguments[1]);
    return order && order.size() == 2 && isOdd(order[0]);
  }
  return op.getSchema() == aten::T;
}

bool husk::isPlainAttention(TorchOp op) {
  using namespace attention;
  return op.getSchema() == aten::CPUAttention && op.getNumResults() == 2 &&
         op.getResult(1).use_empty() && !op.getGrad() && op.getTensor(Query) &&
         op.getTensor(Keys) && op.getTensor(Values);
}

std::optional<double> husk::getNumber(TorchOp op, unsigned position,
                                      std::optional<double> absent) {
  OpFoldResult argument = op.getArgument(position);
  if (!argument)
    return absent;
  auto constant = dyn_cast<Attribute>(argument);
  if (auto flag = dyn_cast_if_present<BoolAttr>(constant))
    return flag.getValue();
  if (auto integer = dyn_cast_if_present<IntegerAttr>(constant))
    return static_cast<double>(integer.getInt());
  if (auto real = dyn_cast_if_present<FloatAttr>(constant))
    return real.getValueAsDouble();
  return std::nullopt;
}

std::optional<int64_t> husk::getDim(TorchOp op, unsigned position, int64_t rank,
                                    int64_t absent) {
  std::optional<double> given = getNumber(op, position, absent);
  auto count = static_cast<double>(rank);
  if (!given || *given < -count || *given >= count)
    return std::nullopt;
  return static_cast<int64_t>(*given < 0 ? *given + count : *given);
}
