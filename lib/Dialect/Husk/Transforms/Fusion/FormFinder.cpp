// Splits the computation of a weight into codes, scale, zero and offset.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "FormFinder.h"

using namespace mlir;
using namespace husk;

static constexpr size_t kCodes = WeightForm::kCodes;

/// Whether `op` picks elements of its first argument, by rule or by index.
static bool picksElements(TorchOp op) {
  return op.getTensor(0) && op.is(Operator::Picks);
}

/// Whether `op`, which picks elements, has codes in its index. An index for
/// each row or each column is an order, however wide its integers are.
bool FormFinder::isLookup(TorchOp op) {
  // A table may give the values of all the codes in a byte at once.
  constexpr int64_t kMaxCodesPerIndex = 8;
  int64_t size = getNumElements(op.getResult(0));
  return llvm::any_of(op.getOperands().drop_front(), [&](Value index) {
    return size <= kMaxCodesPerIndex * getNumElements(index) &&
           !hasOwnCodes(op.getTensor(0), size) &&
           2 * provenance.get(index).information >= size &&
           !isRepeated(cast<TensorValue>(index));
  });
}

/// Whether `tensor` is a smaller one with its elements repeated, as a scale for
/// each group often is.
bool FormFinder::isRepeated(TensorValue tensor) {
  if (auto known = repeated.find(tensor); known != repeated.end())
    return known->second;
  auto op = tensor.getDefiningOp<TorchOp>();
  if (!op || !aliasing.getWriters(tensor).empty())
    return false;
  int64_t size = getNumElements(tensor);
  bool result = false;
  if (picksElements(op)) {
    result = !isLookup(op) && (getNumElements(op.getTensor(0)) < size ||
                               isRepeated(op.getTensor(0)));
  } else {
    auto sources = llvm::filter_to_vector(op.getOperands(), [](Value operand) {
      return getNumElements(operand) > 1;
    });
    result = !sources.empty() && llvm::all_of(sources, [&](Value source) {
      return isRepeated(cast<TensorValue>(source));
    });
  }
  return repeated[tensor] = result;
}

/// Whether `tensor` has a code of its own for each of `size` elements.
bool FormFinder::hasOwnCodes(TensorValue tensor, int64_t size) {
  return tensor && getNumElements(tensor) == size &&
         2 * provenance.get(tensor).information >= size && !isRepeated(tensor);
}

/// Which of the first arguments of `op` holds the codes. Nothing if that is a
/// tie, or if an argument is neither a tensor nor a real constant.
std::optional<unsigned>
FormFinder::findCarrier(TorchOp op, unsigned numArguments, int64_t size) {
  using Rank = std::tuple<bool, int64_t, int64_t>;
  SmallVector<Rank> ranks(numArguments);
  for (auto [position, rank] : llvm::enumerate(ranks)) {
    if (TensorValue tensor = op.getTensor(position))
      rank = {hasOwnCodes(tensor, size), provenance.get(tensor).information,
              getNumElements(tensor)};
    else if (!getNumber(op, position))
      return std::nullopt;
  }
  const Rank *best = llvm::max_element(ranks);
  if (std::get<1>(*best) == 0 || llvm::count(ranks, *best) > 1)
    return std::nullopt;
  return best - ranks.begin();
}

void FormFinder::blame(size_t term, TorchOp op, TensorValue contribution) {
  if (int64_t size = getNumElements(contribution); size >= blamedSizes[term]) {
    blamedSizes[term] = size;
    culprits[term] = Culprit::of(op);
  }
}

TensorValue FormFinder::getCoefficient(TorchOp op, unsigned position,
                                       double factor) {
  TensorValue tensor = op.getTensor(position);
  if (!tensor)
    return builder.scalar(getNumber(op, position).value_or(0) * factor);
  return factor == 1
             ? tensor
             : builder.arithmetic(aten::Mul, tensor, builder.scalar(factor));
}

WeightForm FormFinder::findArgument(TorchOp op, unsigned position,
                                    ArrayRef<int64_t> shape) {
  TensorValue tensor = getCoefficient(op, position);
  WeightForm form = find(tensor);
  FormAlgebra(builder, getShape(tensor)).broadcast(form, shape);
  return form;
}

/// `op` multiplies two tensors that both have codes, such as a sign and a
/// magnitude, or adds them with `weights`.
FormFinder::MaybeForm
FormFinder::throughTwoCarriers(TorchOp op, TensorValue result,
                               std::array<double, 2> weights) {
  FormAlgebra algebra(builder, getShape(result));
  std::array<WeightForm, 2> parts;
  for (auto [position, part] : llvm::enumerate(parts)) {
    part = findArgument(op, position, getShape(result));
    if (weights[position] != 1)
      algebra.multiply(part, builder.scalar(weights[position]));
  }
  if (!parts[0].hasVaryingPlane())
    std::swap(parts[0], parts[1]);
  // With nothing to factor out, the result serves as codes as it is.
  if (!parts[0].hasVaryingPlane())
    return std::nullopt;
  if (!isOneOf(op, {aten::Mul})) {
    algebra.add(parts[0], parts[1]);
  } else if (parts[0].terms[Offset]) {
    return std::nullopt;
  } else if (parts[1].hasVaryingPlane()) {
    if (parts[1].terms[Offset])
      return std::nullopt;
    algebra.multiply(parts[0], parts[1]);
  } else {
    bool isFirst = find(op.getTensor(0)).hasVaryingPlane();
    algebra.multiply(parts[0], WeightForm::of(op.getTensor(isFirst ? 1 : 0)));
  }
  blame(kCodes, op, result);
  return parts[0];
}

FormFinder::MaybeForm FormFinder::throughArithmetic(TorchOp op,
                                                    TensorValue result) {
  auto is = [&](const Operator &row) { return isOneOf(op, {row}); };
  unsigned arity = isOneOf(op, {aten::Addcmul, aten::Lerp}) ? 3
                   : is(aten::Neg)                          ? 1
                                                            : 2;
  // What follows the operands is `alpha` or `value`, or a rounding mode.
  std::optional<double> alpha = getNumber(op, arity, 1);
  if (!alpha)
    return std::nullopt;
  // add, sub and rsub are all a weighted sum of their two operands.
  bool isSum = isOneOf(op, {aten::Add, aten::Sub, aten::Rsub});
  std::array<double, 2> weights = {1,
                                   isSum && !is(aten::Add) ? -*alpha : *alpha};
  if (is(aten::Rsub))
    std::swap(weights[0], weights[1]);

  int64_t size = getNumElements(result);
  if ((isSum || is(aten::Mul)) && hasOwnCodes(op.getTensor(0), size) &&
      hasOwnCodes(op.getTensor(1), size))
    return throughTwoCarriers(op, result, weights);
  std::optional<unsigned> carrier = findCarrier(op, arity, size);
  if (!carrier || (isOneOf(op, {aten::Div, aten::Ldexp}) && carrier != 0U) ||
      (is(aten::Lerp) && carrier != 2U))
    return std::nullopt;

  // The result is the carrier times `factor`, plus `addend`.
  TensorValue factor, addend;
  if (is(aten::Neg)) {
    factor = builder.scalar(-1);
  } else if (is(aten::Mul)) {
    factor = getCoefficient(op, 1 - *carrier);
  } else if (is(aten::Div)) {
    TensorValue one = builder.scalar(1);
    factor = builder.arithmetic(aten::Div, one, getCoefficient(op, 1));
  } else if (is(aten::Ldexp)) {
    TensorValue two = builder.scalar(2);
    factor = builder.arithmetic(aten::Pow, two, getCoefficient(op, 1));
  } else if (is(aten::Lerp)) {
    addend = getCoefficient(op, 0);
    factor = builder.arithmetic(aten::Sub, getCoefficient(op, 1), addend);
  } else if (isSum) {
    if (weights[*carrier] != 1)
      factor = builder.scalar(weights[*carrier]);
    addend = getCoefficient(op, 1 - *carrier, weights[1 - *carrier]);
  } else if (carrier == 0U) {
    addend = getCoefficient(op, 2, *alpha);
    addend = builder.arithmetic(aten::Mul, getCoefficient(op, 1), addend);
  } else {
    factor = getCoefficient(op, 3 - *carrier, *alpha);
    addend = getCoefficient(op, 0);
  }

  FormAlgebra algebra(builder, getShape(result));
  WeightForm form = findArgument(op, *carrier, getShape(result));
  if (factor) {
    algebra.multiply(form, factor);
    blame(Scale, op, factor);
  }
  if (addend) {
    algebra.add(form, addend);
    blame(form.terms[Scale] ? Offset : Zero, op, addend);
  }
  return form;
}

/// `op` is `where` or `masked_fill`.
FormFinder::MaybeForm FormFinder::throughChoice(TorchOp op,
                                                TensorValue result) {
  bool isWhere = isOneOf(op, {aten::Where});
  TensorValue condition = op.getTensor(isWhere ? 0 : 1);
  // The positions of what is chosen if the condition is false, and if true.
  std::array<unsigned, 2> positions = {isWhere ? 2U : 0U, isWhere ? 1U : 2U};
  if (!condition || !condition.getType().getElementType().isInteger(1) ||
      llvm::any_of(positions, [&](unsigned position) {
        return !op.getTensor(position) && !getNumber(op, position);
      }))
    return std::nullopt;

  ArrayRef<int64_t> shape = getShape(result);
  int64_t size = getNumElements(result);
  auto hasCodes = [&](unsigned position) {
    return hasOwnCodes(op.getTensor(position), size);
  };
  if (isWhere && llvm::all_of(positions, hasCodes) &&
      !hasOwnCodes(condition, size))
    return throughMovement(op, result, {1, 2});

  // A side without codes is a scale, whose code is one.
  FormAlgebra algebra(builder, shape);
  std::array<WeightForm, 2> sides;
  for (auto [side, position] : llvm::zip(sides, positions)) {
    if (hasCodes(position)) {
      side = findArgument(op, position, shape);
    } else {
      side.terms[kCodes] = {builder.scalar(1), shape};
      algebra.multiply(side, getCoefficient(op, position));
    }
  }
  bool keepsTrue = !sides[0].hasVaryingPlane() ||
                   (sides[1].hasVaryingPlane() && !hasCodes(positions[0]));
  if (!sides[keepsTrue].hasVaryingPlane())
    return std::nullopt;
  algebra.replace(sides[keepsTrue], sides[!keepsTrue], condition, !keepsTrue);
  blame(kCodes, op, result);
  return sides[keepsTrue];
}

/// `op` only moves the elements of the operands numbered `sources`, so the same
/// op moves each term.
WeightForm FormFinder::throughMovement(TorchOp op, TensorValue result,
                                       ArrayRef<unsigned> sources) {
  auto parts = llvm::map_to_vector<2>(sources, [&](unsigned number) {
    return find(cast<TensorValue>(op.getOperand(number)));
  });
  WeightForm form;
  for (size_t term = 0; term < form.terms.size(); ++term) {
    if (llvm::none_of(parts,
                      [&](auto &part) { return bool(part.terms[term]); }))
      continue;
    if (std::optional<int64_t> dim = getDim(op, 1, result.getType().getRank());
        dim && op.getSchema() == aten::Cat)
      form.terms[term] =
          FormAlgebra(builder, getShape(result)).join(parts, term, *dim);
    if (form.terms[term])
      continue;
    SmallVector<TensorValue> pieces;
    for (auto [number, part] : llvm::zip(sources, parts))
      pieces.push_back(FormAlgebra(builder, getShape(op.getOperand(number)))
                           .get(part, term));
    // Floats of 8 bits, and wide unsigned integers, lack most operators.
    Type element = pieces.front().getType().getElementType();
    unsigned width = element.getIntOrFloatBitWidth();
    if ((element.isFloat() ? width <= 8
                           : element.isUnsignedInteger() && width > 8) ||
        llvm::any_of(pieces, [&](TensorValue piece) {
          return piece.getType().getElementType() != element;
        }))
      element = builder.getF32Type();

    SmallVector<Value> operands(op.getOperands());
    for (auto [number, piece] : llvm::zip(sources, pieces))
      operands[number] = builder.expand(builder.convert(piece, element),
                                        getShape(operands[number]));
    Operation *copy = builder.clone(*op);
    copy->setOperands(operands);
    for (Value moved : copy->getResults())
      moved.setType(cast<husk::TensorType>(moved.getType())
                        .getDense(getShape(moved), element)
                        .getView(getShape(moved)));
    Value moved = copy->getResult(cast<OpResult>(result).getResultNumber());
    form.terms[term] = {cast<TensorValue>(moved), getShape(result)};
  }
  return form;
}

FormFinder::MaybeForm FormFinder::lookThrough(TorchOp op, TensorValue result) {
  // Terms are computed at the end of the function, so what `op` read must not
  // have been overwritten by then.
  auto isObstacle = [&](Value operand) {
    return isWrittenFrom(operand, op) ||
           !cast<husk::TensorType>(operand.getType())
                .getElementType()
                .isIntOrFloat();
  };
  if (op.getRaw() || llvm::any_of(op.getOperands(), isObstacle))
    return std::nullopt;

  if (op.is(Operator::Affine))
    return throughArithmetic(op, result);
  if (isOneOf(op, {aten::Where, aten::MaskedFill}))
    return throughChoice(op, result);
  if (op.is(Operator::Joins))
    return throughMovement(op, result,
                           llvm::to_vector(llvm::seq(op.getNumOperands())));
  // Rounding to another float type stays within the accuracy contract.
  if (keepsElementOrder(op) || isOneOf(op, {aten::ToCopy}))
    return find(op.getTensor(0));
  if (picksElements(op) && provenance.get(op.getTensor(0)).codes &&
      !isLookup(op))
    return throughMovement(op, result, {0});
  return std::nullopt;
}

bool FormFinder::isWrittenFrom(Value tensor, Operation *op) const {
  ArrayRef<TorchOp> writers = aliasing.getWriters(tensor);
  return !writers.empty() && !writers.back()->isBeforeInBlock(op);
}

WeightForm FormFinder::find(TensorValue value) {
  if (auto known = forms.find(value); known != forms.end())
    return known->second;
  auto op = value.getDefiningOp<TorchOp>();
  Type element = value.getType().getElementType();
  MaybeForm form;
  if (op && (isActivationType(element) || element.isF64())) {
    bool isWritten = !aliasing.getWriters(value).empty();
    form = isWritten ? throughWrites(value) : lookThrough(op, value);
    if (!form)
      blame(kCodes, isWritten ? aliasing.getWriters(value).back() : op, value);
  } else if (op) {
    blame(kCodes, op, value);
  }
  return forms[value] = form.value_or(WeightForm::of(value));
}
