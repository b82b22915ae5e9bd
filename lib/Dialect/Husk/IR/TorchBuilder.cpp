// Builds and inspects calls of PyTorch's operators.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "mlir/Dialect/Traits.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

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
  SmallVector<int64_t> sizes(shape);
  llvm::replace(sizes, ShapedType::kDynamic, int64_t{-1});
  return call(aten::Reshape, {tensor, getI64ArrayAttr(sizes)},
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

bool husk::isIdleView(TorchOp op) {
  constexpr double kEnd = 0x1p62;
  if (op.getNumResults() != 1 || !op.getTensor(0) ||
      getShape(op.getTensor(0)) != getShape(op.getResult(0)))
    return false;
  return op.getSchema() == aten::Expand ||
         (op.getSchema() == aten::Slice && getNumber(op, 2, 0) == 0 &&
          getNumber(op, 3, kEnd) >= kEnd && getNumber(op, 4, 1) == 1);
}

bool husk::keepsElementOrder(TorchOp op) {
  return op.getNumResults() == 1 && op.getTensor(0) && !op.getRaw() &&
         op.is(Operator::KeepsOrder);
}

bool husk::isTranspose(TorchOp op) {
  return findPermutation(op) == SmallVector<int64_t>{1, 0};
}

std::optional<SmallVector<int64_t>> husk::findPermutation(TorchOp op) {
  if (!op.getTensor(0) || op.getRaw())
    return std::nullopt;
  int64_t rank = op.getTensor(0).getType().getRank();
  auto order = llvm::to_vector_of<int64_t>(llvm::seq(rank));
  if (op.getSchema() == aten::T || op.getSchema() == aten::Transpose) {
    std::optional<int64_t> first = getDim(op, 1, rank),
                           second = getDim(op, 2, rank, -1);
    if (!first || !second)
      return std::nullopt;
    std::swap(order[*first], order[*second]);
    return order;
  }
  if (op.getSchema() != aten::Permute)
    return std::nullopt;
  auto given = getConstantIntValues(op.getList(1));
  for (int64_t &dim :
       given ? MutableArrayRef(*given) : MutableArrayRef<int64_t>())
    dim += dim < 0 ? rank : 0;
  return given && std::ranges::is_permutation(*given, order) ? given
                                                             : std::nullopt;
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

std::optional<SmallVector<int64_t>> husk::findDimOrder(husk::TensorType type) {
  auto order = llvm::to_vector(llvm::seq(type.getRank()));
  if (type.isContiguous())
    return order;
  ArrayRef<int64_t> shape = type.getShape(), strides = type.getStrides();
  // Where a dimension of size 1 goes does not matter, and an unknown stride
  // steps over an unknown size.
  auto getKey = [&](int64_t dim) {
    return shape[dim] == 1                       ? INT64_MAX
           : ShapedType::isDynamic(strides[dim]) ? INT64_MAX - 1
                                                 : strides[dim];
  };
  llvm::sort(order, [&](int64_t a, int64_t b) {
    return std::pair(getKey(b), a) < std::pair(getKey(a), b);
  });
  int64_t expected = 1, unknown = 0;
  for (int64_t dim : llvm::reverse(order)) {
    if (shape[dim] == 1)
      continue;
    unknown += ShapedType::isDynamic(expected);
    if (strides[dim] != expected || unknown > 1)
      return std::nullopt;
    expected = ShapedType::isStaticShape({expected, shape[dim]})
                   ? expected * shape[dim]
                   : ShapedType::kDynamic;
  }
  if (order.back() != type.getRank() - 1)
    return std::nullopt;
  return order;
}

TensorValue husk::findRowIndices(TorchOp op) {
  if (op.getSchema() == aten::Embedding)
    return op.getTensor(1);
  if (op.getSchema() == aten::IndexSelect && getNumber(op, 1) == 0 &&
      op.getTensor(2) && op.getTensor(2).getType().getRank() == 1)
    return op.getTensor(2);
  if (op.getSchema() != aten::Index || op.getNumOperands() != 2)
    return {};
  auto list = cast<ArrayAttr>(op.getArguments()[1]);
  return isa<OperandAttr>(list[0]) ? dyn_cast<TensorValue>(op.getOperand(1))
                                   : TensorValue();
}

void husk::keepOnlyCheck(TorchOp op) {
  // It gets a weight of one column that takes no memory.
  TorchBuilder builder(op.getLoc(), op);
  husk::TensorType type = findRowIndices(op).getType();
  TensorValue weight = op.getTensor(0);
  op.setOperand(0,
                builder.expand(builder.scalar(0, weight.getType().getDevice()),
                               {getShape(weight)[0], 1}));
  SmallVector<int64_t> shape(type.getShape());
  shape.push_back(1);
  op.getResult(0).setType(op.getTensor(0).getType().getView(shape));
  op.setOrdered(true);
}
