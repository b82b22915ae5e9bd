// A matrix product, seen as `linear(input, weight) * scale + bias`.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Product.h"

using namespace mlir;
using namespace husk;

static bool isMatrix(TensorValue tensor) {
  return tensor.getType().getRank() <= 2 ||
         llvm::all_of(getShape(tensor).drop_back(2),
                      [](int64_t size) { return size == 1; });
}

/// The matrix of which `operand` is a batch of copies, or else `operand`. The
/// matrix may have leading sizes of one.
static TensorValue stripBatch(TensorValue operand, const Aliasing &aliasing) {
  auto isWritten = [&](Value value) {
    return !aliasing.getWriters(value).empty();
  };
  TensorValue current = operand;
  while (!isMatrix(current)) {
    auto op = current.getDefiningOp<TorchOp>();
    if (!op || !op.getTensor(0) || op.getRaw() ||
        !(keepsElementOrder(op) || op.getSchema() == "aten::expand") ||
        (op.getAliases().empty() &&
         (isWritten(current) || isWritten(op.getTensor(0)))) ||
        getShape(op.getTensor(0)).take_back(2) !=
            getShape(current).take_back(2))
      return operand;
    current = op.getTensor(0);
  }
  return current;
}

/// Whether `tensor` has one element for each of `rows` outputs, and broadcasts
/// over the other dimensions of a result.
static bool isPerRow(TensorValue tensor, int64_t rows) {
  husk::TensorType type = tensor.getType();
  return type.hasStaticShape() && type.getRank() > 0 &&
         type.getShape().back() == rows && type.getNumElements() == rows;
}

std::optional<Product> Product::match(TorchOp op,
                                      const Provenance &provenance) {
  if (!isMatrixProduct(op))
    return matchOpaque(op, provenance);
  // addmm, baddbmm and addmv take what they add first.
  unsigned first = op.getSchema().contains("add") ? 1 : 0;
  if (op.getNumResults() != 1 || !op.getTensor(0) || !op.getTensor(first) ||
      !op.getTensor(first + 1))
    return std::nullopt;

  // An argument of the call is a weight only on the right, where weights
  // usually are.
  for (bool isOnLeft : {false, true}) {
    Product product;
    Weight &weight = product.weight;
    weight.user = op;
    weight.value =
        stripBatch(op.getTensor(first + !isOnLeft), provenance.getAliasing());
    if (weight.value.getType().getRank() < 2 ||
        !provenance.get(weight.value).isQuantizedWeight(!isOnLeft))
      continue;

    ArrayRef<int64_t> matrix = getShape(weight.value).take_back(2);
    weight.rows = matrix[!isOnLeft];
    weight.columns = matrix[isOnLeft];
    weight.isTransposed = !isOnLeft;
    for (auto view = weight.value.getDefiningOp<TorchOp>();
         view && isTranspose(view);
         view = weight.value.getDefiningOp<TorchOp>()) {
      weight.value = view.getTensor(0);
      weight.isTransposed = !weight.isTransposed;
    }

    product.isOnLeft = isOnLeft;
    product.input = op.getTensor(first + isOnLeft);
    std::optional<double> beta = getNumber(op, 3, 1),
                          alpha = getNumber(op, 4, 1);
    product.alpha = alpha.value_or(1);
    product.beta = beta.value_or(1);
    if (first)
      product.addend = op.getTensor(0);
    if (first && !isOnLeft && alpha == 1 && beta == 1 &&
        isPerRow(product.addend, weight.rows))
      std::swap(product.addend, product.bias);

    if (!isMatrix(weight.value))
      weight.obstacle = kBatchObstacle;
    if (!alpha || !beta)
      weight.obstacle = "alpha or beta is symbolic; multiply by it afterwards";
    weight.findObstacle(product.input.getType());
    return product;
  }
  return std::nullopt;
}

void Product::absorbEpilogue(const Provenance &provenance, bool absorbScale) {
  Type element = input.getType().getElementType();
  if (isOnLeft || addend || !isActivationType(element))
    return;
  TorchOp op = weight.user;
  TensorValue &scale = weight.scale;
  int64_t rows = weight.rows;
  for (Value current = op.getResult(0); current.hasOneUse();
       current = epilogue.back().getResult(0)) {
    auto next = dyn_cast<TorchOp>(*current.user_begin());
    if (!next || next.getGrad() || next.getRaw() || next.getNumResults() != 1 ||
        isWrittenBetween(op, next))
      return;
    auto type = cast<husk::TensorType>(next.getResult(0).getType());
    if (!type.isContiguous() || type.getElementType() != element ||
        type.getRank() == 0 || type.getShape().back() != rows)
      return;

    if (!keepsElementOrder(next)) {
      TensorValue other = next.getTensor(next.getTensor(0) == current ? 1 : 0);
      if (bias || !other || !isPerRow(other, rows) ||
          other.getType().getDevice() != weight.device ||
          type.getShape() != getShape(current))
        return;
      Origin origin = provenance.get(other);
      if (next.getSchema() == "aten::mul.Tensor" && absorbScale && !scale &&
          !origin.varies && !origin.usesCallArgument)
        scale = other;
      else if (next.getSchema() == "aten::add.Tensor" &&
               getNumber(next, 2, 1) == 1 &&
               other.getType().getElementType() == element)
        bias = other;
      else
        return;
    }
    epilogue.push_back(next);
  }
}

/// `input`, or a tensor of which it is a view, with the leading sizes of
/// `result`. Null if the types do not prove that there is one.
static TensorValue findUnflattened(TensorValue input, husk::TensorType result) {
  ArrayRef<int64_t> leading = result.getShape().drop_back();
  int64_t columns = getShape(input).back();
  // With equally many elements, one unknown size must be the same in both.
  if (llvm::count_if(leading, ShapedType::isDynamic) > 1 ||
      ShapedType::isDynamic(columns))
    return {};
  while (getShape(input).empty() || getShape(input).drop_back() != leading ||
         getShape(input).back() != columns) {
    auto view = input.getDefiningOp<TorchOp>();
    if (!view || !keepsElementOrder(view) || view.getAliases().empty())
      return {};
    input = view.getTensor(0);
  }
  return input;
}

static TensorValue createLinear(TorchBuilder &builder, TensorValue input,
                                Value packed, TensorValue bias) {
  int64_t rows = cast<PackedType>(packed.getType()).getRows();
  SmallVector<int64_t> shape(getShape(input));
  shape.back() = rows;
  Type element = input.getType().getElementType();
  return DequantMatmulOp::create(
      builder,
      input.getType().getDense(shape, element.isInteger() ? builder.getI32Type()
                                                          : element),
      input, packed, bias ? builder.reshape(bias, {rows}) : Value(),
      /*activation=*/nullptr);
}

Value Product::finish(TorchBuilder &builder, Value result,
                      TensorValue addend) const {
  auto type = cast<husk::TensorType>(result.getType());
  if (alpha != 1)
    result = builder.call(kMul, {result, builder.getF64FloatAttr(alpha)}, type);
  // With a beta of zero, not even a NaN in the addend counts.
  if (!addend || beta == 0)
    return result;
  return builder.call(kAdd, {result, addend, builder.getF64FloatAttr(beta)},
                      type);
}

void Product::replace(Value packed) const {
  TorchOp op = weight.user;
  TorchOp last = epilogue.empty() ? op : epilogue.back();
  auto type = cast<husk::TensorType>(last.getResult(0).getType());
  TorchBuilder builder(op.getLoc(), last);

  Value result;
  if (isOnLeft && input.getType().getRank() > 1) {
    // weight @ input is the transpose of linear(input.mT, weight).
    TensorValue transposed = builder.transpose(
        createLinear(builder, builder.transpose(input), packed, {}));
    result = builder.call("aten::contiguous", {transposed}, type);
  } else if (TensorValue unflattened = findUnflattened(input, type)) {
    result = createLinear(builder, unflattened, packed, bias);
  } else {
    result = createLinear(builder, input, packed, bias);
    for (TorchOp view : llvm::make_filter_range(epilogue, keepsElementOrder)) {
      Operation *copy = builder.clone(*view);
      copy->setOperand(0, result);
      result = copy->getResult(0);
    }
  }
  // The trace may have learnt of a symbolic size that it is fixed.
  result.setType(type);
  last.getResult(0).replaceAllUsesWith(finish(builder, result, addend));
}
