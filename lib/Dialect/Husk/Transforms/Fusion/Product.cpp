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
        !(keepsElementOrder(op) || op.getSchema() == aten::Expand) ||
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
  if (!op.is(Operator::Primitive))
    return matchOpaque(op, provenance);
  unsigned first = op.getMeaning() == Meaning::AddProduct ? 1 : 0;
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
    // A sparse weight is so small that each pass may have its own copy.
    weight.isSparse = op->hasAttr(kSparseAttr);
    weight.isAdjoint = provenance.get(product.input).usesTangent &&
                       !weight.isSparse && op.getSchema() != aten::IntMm;
    if (weight.isAdjoint) {
      std::swap(weight.rows, weight.columns);
      weight.isTransposed = !weight.isTransposed;
    }
    std::optional<double> beta = getNumber(op, 3, 1),
                          alpha = getNumber(op, 4, 1);
    product.alpha = alpha.value_or(1);
    product.beta = beta.value_or(1);
    if (first)
      product.addend = op.getTensor(0);
    if (first && !isOnLeft && !weight.isAdjoint && alpha == 1 && beta == 1 &&
        isPerRow(product.addend, weight.rows))
      std::swap(product.addend, product.bias);

    if (!isMatrix(weight.value))
      weight.obstacle = Cause::LargeBatch;
    if (!alpha || !beta)
      weight.obstacle = Cause::SymbolicFactor;
    weight.findObstacle(product.input.getType());
    return product;
  }
  return std::nullopt;
}

/// Whether `tensor` is the same in every call, and can scale the rows of
/// `weight`.
static bool isRowScale(TensorValue tensor, const Weight &weight,
                       const Provenance &provenance) {
  Origin origin = provenance.get(tensor);
  return isPerRow(tensor, weight.rows) && !origin.varies &&
         !origin.usesCallArgument &&
         tensor.getType().getDevice() == weight.device;
}

void Product::absorbScaleAndBias(const Provenance &provenance,
                                 bool absorbScale) {
  if (isOnLeft || addend || weight.isSparse ||
      !isActivationType(input.getType().getElementType()))
    return;
  if (!weight.isAdjoint)
    absorbEpilogue(provenance, absorbScale);
  else if (absorbScale)
    absorbPrologue(provenance);
}

void Product::absorbPrologue(const Provenance &provenance) {
  SmallVector<TorchOp> views;
  auto op = input.getDefiningOp<TorchOp>();
  for (; op && keepsElementOrder(op);
       op = op.getTensor(0).getDefiningOp<TorchOp>())
    views.insert(views.begin(), op);
  if (!op || op.getSchema() != aten::Mul || op.getRaw() || !op.getTensor(0) ||
      !op.getTensor(1) || !isRowScale(op.getTensor(1), weight, provenance) ||
      op.getTensor(0).getType() != op.getResult(0).getType() ||
      getShape(op.getResult(0)).back() != weight.rows ||
      isWrittenBetween(op, weight.user))
    return;
  input = op.getTensor(0);
  weight.scale = op.getTensor(1);
  prologue = views;
}

void Product::absorbEpilogue(const Provenance &provenance, bool absorbScale) {
  Type element = input.getType().getElementType();
  TorchOp op = weight.user;
  TensorValue &scale = weight.scale;
  int64_t rows = weight.rows;
  for (Value current = op.getResult(0); current.hasOneUse();
       current = epilogue.back().getResult(0)) {
    auto next = dyn_cast<TorchOp>(*current.user_begin());
    if (!next || next.getGrad() != op.getGrad() || next.getRaw() ||
        next.getNumResults() != 1 || isWrittenBetween(op, next))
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
      if (next.getSchema() == aten::Mul && absorbScale && !scale &&
          isRowScale(other, weight, provenance))
        scale = other;
      else if (next.getSchema() == aten::Add && getNumber(next, 2, 1) == 1 &&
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

Value Product::finish(TorchBuilder &builder, Value result,
                      TensorValue addend) const {
  auto type = cast<husk::TensorType>(result.getType());
  if (alpha != 1)
    result =
        builder.call(aten::Mul, {result, builder.getF64FloatAttr(alpha)}, type);
  // With a beta of zero, not even a NaN in the addend counts.
  if (!addend || beta == 0)
    return result;
  return builder.call(aten::Add,
                      {result, addend, builder.getF64FloatAttr(beta)}, type);
}

void Product::replace(Value packed) const {
  replaceLast([&](TorchBuilder &builder, TensorValue operand,
                  husk::TensorType type) -> TensorValue {
    return DequantMatmulOp::create(builder, type, operand, packed,
                                   bias ? builder.reshape(bias, {weight.rows})
                                        : Value(),
                                   /*activation=*/nullptr, weight.isAdjoint);
  });
}

void Product::replace(UseBuilder multiply) const {
  Product plain = *this;
  plain.addend = bias ? bias : addend;
  plain.replaceLast(multiply);
}

void Product::replaceLast(UseBuilder multiply) const {
  TorchOp op = weight.user;
  TorchOp last = epilogue.empty() ? op : epilogue.back();
  auto type = cast<husk::TensorType>(last.getResult(0).getType());
  TorchBuilder builder(op.getLoc(), last);

  auto view = [&](TensorValue source, ArrayRef<TorchOp> ops) {
    for (TorchOp step : llvm::make_filter_range(ops, keepsElementOrder)) {
      Operation *copy = builder.clone(*step);
      copy->setOperand(0, source);
      source = cast<TensorValue>(copy->getResult(0));
    }
    return source;
  };
  auto createLinear = [&](TensorValue operand) {
    SmallVector<int64_t> shape(getShape(operand));
    shape.back() = weight.isAdjoint ? weight.columns : weight.rows;
    Type element = operand.getType().getElementType();
    return multiply(builder, operand,
                    operand.getType().getDense(shape, element.isInteger()
                                                          ? builder.getI32Type()
                                                          : element));
  };
  TensorValue operand = view(input, prologue);
  Value result;
  if (isOnLeft && operand.getType().getRank() > 1) {
    // weight @ input is the transpose of linear(input.mT, weight).
    TensorValue transposed =
        builder.transpose(createLinear(builder.transpose(operand)));
    result = builder.call(aten::Contiguous, {transposed}, type);
  } else if (TensorValue unflattened = findUnflattened(operand, type)) {
    result = createLinear(unflattened);
  } else {
    result = view(createLinear(operand), epilogue);
  }
  // The trace may have learnt of a symbolic size that it is fixed.
  result.setType(type);
  last.getResult(0).replaceAllUsesWith(finish(builder, result, addend));
}
