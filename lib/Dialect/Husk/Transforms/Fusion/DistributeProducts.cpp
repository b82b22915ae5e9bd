// Gives each term and each factor of a quantized weight its own product.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "LibraryOperators.h"
#include "Patches.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

namespace husk {
#define GEN_PASS_DEF_DISTRIBUTEPRODUCTSPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

namespace {

/// The elements of `value` in row-major order, as a matrix.
struct Matrix {
  /// Whether `value` has just that shape, after any sizes of one.
  bool isAsItIs() const {
    return getShape(value).take_back(2) == ArrayRef({rows, columns});
  }
  Matrix with(TensorValue other) const {
    return {other, rows, columns, transposes};
  }
  static Matrix of(TensorValue value, bool transposes) {
    return {value, getShape(value).end()[-2], getShape(value).back(),
            transposes};
  }

  TensorValue value;
  int64_t rows, columns;
  /// Whether it is its transpose that activations are multiplied by.
  bool transposes;
};

/// How a matrix is made from others.
struct Step {
  enum Kind : uint8_t { Whole, Same, Scaled, Sum, Product, Blocks };
  Kind kind = Whole;
  SmallVector<Matrix, 2> parts = {};
};

/// What lies between a product and a part of its weight.
struct Way {
  bool isCorrected = false, isRotated = false, isScaled = false;
};

/// Applies a weight to activations step by step.
class Distributor {
public:
  explicit Distributor(const Aliasing &aliasing) : aliasing(aliasing) {}

  /// Whether a matrix product is among the steps that make `matrix`.
  bool hasProduct(const Matrix &matrix);
  /// In f32.
  TensorValue apply(TorchBuilder &builder, TensorValue input,
                    const Matrix &matrix, Way way);

private:
  Step findStep(const Matrix &matrix) const;
  TensorValue applyScaled(TorchBuilder &builder, TensorValue input,
                          const Matrix &matrix, const Matrix &part, Way way);

  const Aliasing &aliasing;
  DenseMap<std::pair<Value, int64_t>, bool> known;
};

} // namespace

/// The one matrix that `batch` repeats, or null.
static TensorValue findRepeated(TensorValue batch) {
  using enum Meaning;
  ArrayRef<int64_t> shape = getShape(batch).take_back(2);
  while (getNumElements(batch) != shape[0] * shape[1]) {
    auto op = batch.getDefiningOp<TorchOp>();
    if (!op ||
        !llvm::is_contained({Expand, Reshape, Squeeze}, op.getMeaning()) ||
        getShape(op.getTensor(0)).take_back(2) != shape)
      return {};
    batch = op.getTensor(0);
  }
  return batch;
}

static Step findProductStep(TorchOp op, const Matrix &matrix) {
  unsigned first = op.getSchema() == aten::Addmm;
  TensorValue second = findRepeated(op.getTensor(first + 1));
  if (!second)
    return {};
  Matrix left = Matrix::of(op.getTensor(first), matrix.transposes),
         right = Matrix::of(second, matrix.transposes);
  if (first &&
      (!matrix.isAsItIs() || !matrix.with(op.getTensor(0)).isAsItIs() ||
       getNumber(op, 3, 1).value_or(0) == 0))
    return {};
  if (matrix.isAsItIs())
    return {left.columns ? Step::Product : Step::Whole, {left, right}};
  if (right.rows != right.columns || matrix.columns % right.columns)
    return {};
  return {Step::Blocks, {matrix.with(left.value), right}};
}

static Step findPermutationStep(TorchOp op, const Matrix &matrix) {
  TensorValue source = op.getTensor(0);
  ArrayRef<int64_t> shape = getShape(source);
  int64_t rank = std::ssize(shape);
  SmallVector<int64_t> order = llvm::to_vector(llvm::seq(rank));
  if (op.getMeaning() == Meaning::Permute)
    order = getConstantIntValues(op.getList(1)).value_or(order);
  else if (rank > 1)
    std::swap(order[getDim(op, 1, rank).value_or(0)],
              order[getDim(op, 2, rank, rank - 1).value_or(0)]);
  for (int64_t &dim : order)
    dim = (dim + rank) % rank;
  llvm::erase_if(order, [&](int64_t dim) { return shape[dim] == 1; });
  if (llvm::is_sorted(order))
    return {Step::Same, {matrix.with(source)}};
  if (order.size() != 2 || shape[order[0]] != matrix.rows)
    return {};
  return {Step::Same,
          {{source, matrix.columns, matrix.rows, !matrix.transposes}}};
}

Step Distributor::findStep(const Matrix &matrix) const {
  auto op = matrix.value.getDefiningOp<TorchOp>();
  // The operands are read at the product, and must not have changed by then.
  auto isStill = [&](Value operand) {
    ArrayRef<TorchOp> writers = aliasing.getWriters(operand);
    auto type = dyn_cast<husk::TensorType>(operand.getType());
    return type && isActivationType(type.getElementType()) &&
           type.getDevice() == matrix.value.getType().getDevice() &&
           (writers.empty() || comesBefore(writers.back(), op));
  };
  if (!op || op.getGrad() || op.getRaw() || !op.getTensor(0) ||
      !isStill(matrix.value) || !llvm::all_of(op.getOperands(), isStill))
    return {};

  TensorValue first = op.getTensor(0);
  if (keepsElementOrder(op) || isOneOf(op, {aten::ToCopy}))
    return {Step::Same, {matrix.with(first)}};
  if (op.getMeaning() == Meaning::Transpose ||
      op.getMeaning() == Meaning::Permute)
    return findPermutationStep(op, matrix);
  if (op.getSchema() == aten::Mm || op.getSchema() == aten::Addmm ||
      op.getSchema() == aten::Bmm)
    return findProductStep(op, matrix);

  auto isFull = [&](TensorValue own) {
    return own && getShape(own) == getShape(matrix.value);
  };
  TensorValue second = op.getTensor(1);
  if (isOneOf(op, {aten::Add, aten::Sub}) && isFull(first) && isFull(second))
    return {Step::Sum, {matrix.with(first), matrix.with(second)}};
  if (isOneOf(op, {aten::Mul}) && !isFull(first))
    std::swap(first, second);
  if (!isOneOf(op, {aten::Mul, aten::Div}) || op.getArgument(2) ||
      !isFull(first))
    return {};
  bool isFactor = !second ? getNumber(op, 1).has_value()
                          : getNumElements(second) == 1 ||
                                (matrix.isAsItIs() && !isFull(second));
  return {isFactor ? Step::Scaled : Step::Whole, {matrix.with(first)}};
}

bool Distributor::hasProduct(const Matrix &matrix) {
  std::pair<Value, int64_t> key = {matrix.value, matrix.rows};
  if (auto found = known.find(key); found != known.end())
    return found->second;
  Step step = findStep(matrix);
  bool result = step.kind >= Step::Product ||
                (step.kind != Step::Whole &&
                 llvm::any_of(step.parts, [&](const Matrix &part) {
                   return hasProduct(part);
                 }));
  return known[key] = result;
}

/// `schema` in f32, where the tensors among `others` broadcast to `rows`.
static TensorValue combine(TorchBuilder &builder, StringRef schema,
                           TensorValue rows, ArrayRef<OpFoldResult> others) {
  SmallVector<OpFoldResult> arguments = {
      builder.convert(rows, builder.getF32Type())};
  llvm::append_range(arguments, others);
  husk::TensorType type =
      cast<TensorValue>(cast<Value>(arguments[0])).getType();
  return builder.call(schema, arguments,
                      type.isContiguous() ? type
                                          : type.getView(type.getShape()));
}

TensorValue Distributor::applyScaled(TorchBuilder &builder, TensorValue input,
                                     const Matrix &matrix, const Matrix &part,
                                     Way way) {
  auto op = matrix.value.getDefiningOp<TorchOp>();
  unsigned position = op.getTensor(0) == part.value ? 1 : 0;
  OpFoldResult factor = op.getArgument(position);
  bool isForInputs = false;
  if (TensorValue own = op.getTensor(position)) {
    isForInputs = getNumElements(own) > 1 &&
                  (getWidth(own.getType()) > 1) == matrix.transposes;
    factor = builder.convert(builder.reshape(own, getNumElements(own)),
                             builder.getF32Type());
  }
  StringRef schema = isOneOf(op, {aten::Mul}) ? aten::Mul : aten::Div;
  way.isScaled = true;
  return isForInputs ? apply(builder, combine(builder, schema, input, factor),
                             part, way)
                     : combine(builder, schema,
                               apply(builder, input, part, way), factor);
}

TensorValue Distributor::apply(TorchBuilder &builder, TensorValue input,
                               const Matrix &matrix, Way way) {
  auto op = matrix.value.getDefiningOp<TorchOp>();
  Step step = hasProduct(matrix) ? findStep(matrix) : Step();
  auto add = [&](TensorValue lhs, TensorValue rhs, double factor) {
    return combine(builder, aten::Add, lhs,
                   {rhs, builder.getF64FloatAttr(factor)});
  };
  switch (step.kind) {
  case Step::Same:
    return apply(builder, input, step.parts[0], way);
  case Step::Scaled:
    return applyScaled(builder, input, matrix, step.parts[0], way);
  case Step::Sum: {
    double factor =
        getNumber(op, 2).value_or(1) * (isOneOf(op, {aten::Sub}) ? -1 : 1);
    way.isCorrected = true;
    TensorValue first = apply(builder, input, step.parts[0], way);
    return add(first, apply(builder, input, step.parts[1], way), factor);
  }
  case Step::Product:
  case Step::Blocks: {
    if (matrix.transposes)
      std::swap(step.parts[0], step.parts[1]);
    Way inner{.isRotated = true, .isScaled = true};
    TensorValue result =
        apply(builder, apply(builder, input, step.parts[0], inner),
              step.parts[1], inner);
    if (op.getSchema() != aten::Addmm)
      return result;
    if (double alpha = getNumber(op, 4).value_or(1); alpha != 1)
      result =
          combine(builder, aten::Mul, result, {builder.getF64FloatAttr(alpha)});
    way.isCorrected = true;
    return add(result, apply(builder, input, matrix.with(op.getTensor(0)), way),
               getNumber(op, 3).value_or(1));
  }
  case Step::Whole:
    break;
  }

  // What lies between two steps need not be in the range of a float16.
  Type element = matrix.value.getType().getElementType();
  Type given = input.getType().getElementType();
  if (!isActivationType(element) ||
      (element.isF16() && (way.isScaled || given != element)))
    element = builder.getF32Type();
  NamedAttrList marks;
  if (way.isCorrected)
    marks.set(kCorrectedAttr, builder.getUnitAttr());
  if (way.isRotated)
    marks.set(kRotatedAttr, builder.getUnitAttr());
  TensorValue own = builder.convert(
      builder.reshape(matrix.value, {matrix.rows, matrix.columns}), element);
  return builder.convert(multiplyRows(builder, builder.convert(input, element),
                                      own, matrix.transposes, marks),
                         builder.getF32Type());
}

static bool separateProducts(const Product &product,
                             const Provenance &provenance) {
  const Weight &weight = product.weight;
  Matrix matrix =
      Matrix::of(weight.value, weight.isTransposed == weight.isAdjoint);
  Distributor distributor(provenance.getAliasing());
  if (!distributor.hasProduct(matrix))
    return false;
  Way way{weight.user->hasAttr(kCorrectedAttr),
          weight.user->hasAttr(kRotatedAttr)};
  product.replace(
      [&](TorchBuilder &builder, TensorValue input, husk::TensorType type) {
        return builder.convert(distributor.apply(builder, input, matrix, way),
                               type.getElementType());
      });
  return true;
}

namespace {

struct DistributeProductsPass final
    : husk::impl::DistributeProductsPassBase<DistributeProductsPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.getBody().hasOneBlock())
      return;
    spellOutOperators(function);
    // Each rewrite may show another to the next round.
    constexpr int kMaxRounds = 4;
    for (int round = 0; round < kMaxRounds; ++round)
      if (!rewriteProducts(function))
        break;
  }

  static void spellOutOperators(func::FuncOp function) {
    Aliasing aliasing(function.front());
    Provenance provenance(function, aliasing);
    SmallVector<TorchOp> ops = listCalls(function.front());
    for (TorchOp op : llvm::reverse(ops)) {
      if (TensorValue spelled = spellOut(op, provenance)) {
        op.getResult(0).replaceAllUsesWith(spelled);
        op.erase();
      }
    }
  }

  static bool rewriteProducts(func::FuncOp function) {
    Aliasing aliasing(function.front());
    Provenance provenance(function, aliasing);
    SmallVector<TorchOp> ops = listCalls(function.front()), replaced;
    bool hasPatches =
        llvm::any_of(ops, [](TorchOp op) { return op.is(Operator::Patches); });
    // Going backwards, no rewrite meets the ops of an earlier one.
    for (TorchOp op : llvm::reverse(ops)) {
      std::optional<Product> product = Product::match(op, provenance);
      if (!product || product->weight.obstacle || product->weight.isOpaque ||
          product->weight.isSparse || op.getSchema() == aten::IntMm)
        continue;
      // A product of two parts of a weight is a step of a later product's.
      Origin input = provenance.get(product->input);
      if (!input.varies && !input.usesCallArgument)
        continue;
      if (separateProducts(*product, provenance) ||
          (hasPatches && separatePatches(*product, provenance)))
        replaced.push_back(op);
    }
    for (TorchOp op : replaced)
      op.erase();
    return !replaced.empty();
  }
};

} // namespace
