// Follows subscripts through views, and through the ops that join tensors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "ElementFinder.h"
#include "husk/Dialect/Husk/IR/Elements.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace husk;

static SmallVector<int64_t> getIntegers(TorchOp op, unsigned position) {
  return op.getArgument(position) ? getConstantIntValues(op.getList(position))
                                        .value_or(SmallVector<int64_t>())
                                  : SmallVector<int64_t>();
}

/// Where a slice along a dimension of `size` starts, as in Python.
static int64_t getStart(TorchOp op, unsigned position, int64_t size) {
  int64_t start = getInteger(op, position).value_or(0);
  return std::clamp<int64_t>(start < 0 ? start + size : start, 0, size);
}

static bool isReshape(TorchOp op) {
  return op && !op.getRaw() &&
         llvm::is_contained(
             {Meaning::Reshape, Meaning::ReshapeAs, Meaning::Squeeze},
             op.getMeaning());
}

Value ElementFinder::throughView(TorchOp op, Value result, Indices at) {
  Value source = op.getTensor(0);
  if (isReshape(op)) {
    while (isReshape(source.getDefiningOp<TorchOp>()))
      source = source.getDefiningOp()->getOperand(0);
    return find(source,
                indices.unflatten(IndexBuilder::flatten(at, getShape(result)),
                                  getShape(source)));
  }
  if (op.getMeaning() == Meaning::Expand)
    return findBroadcast(source, at);
  ArrayRef<int64_t> shape = getShape(source);
  int64_t rank = std::ssize(shape),
          number = cast<OpResult>(result).getResultNumber();
  if (!op.is(Operator::Picks) || rank == 0)
    return {};
  auto toDim = [&](int64_t dim) { return (dim + rank) % rank; };
  int64_t dim =
      getDim(op, op.getMeaning() == Meaning::Split ? 2 : 1, rank).value_or(0);

  if (op.getMeaning() == Meaning::Transpose) {
    std::swap(at[dim], at[getDim(op, 2, rank, rank - 1).value_or(0)]);
  } else if (op.getMeaning() == Meaning::Permute) {
    Indices own = at;
    for (auto [index, place] : llvm::zip(own, getIntegers(op, 1)))
      at[toDim(place)] = index;
  } else if (op.getMeaning() == Meaning::Slice) {
    at[dim] =
        at[dim] * getInteger(op, 4).value_or(1) + getStart(op, 2, shape[dim]);
  } else if (op.getMeaning() == Meaning::Select) {
    at.insert(at.begin() + dim, getStart(op, 2, shape[dim]));
  } else if (op.getMeaning() == Meaning::Split) {
    for (Value earlier : op.getResults().take_front(number))
      at[dim] = at[dim] + getShape(earlier)[dim];
  } else if (op.getMeaning() == Meaning::Repeat) {
    at.erase(at.begin(), at.end() - rank);
    for (auto [index, size] : llvm::zip(at, shape))
      index = indices.wrap(index, size);
  } else if (isOneOf(op, {aten::Unbind})) {
    at.insert(at.begin() + dim, number);
  } else if (isOneOf(op, {aten::Unfold})) {
    Index within = at.pop_back_val();
    at[dim] = at[dim] * getInteger(op, 3).value_or(1) + within;
  } else if (isOneOf(op, {aten::Flip})) {
    for (int64_t own : llvm::map_to_vector(getIntegers(op, 1), toDim))
      at[own] = at[own] * -1 + (shape[own] - 1);
  } else if (isOneOf(op, {aten::Roll}) && !getIntegers(op, 2).empty()) {
    for (auto [shift, own] : llvm::zip(getIntegers(op, 1), getIntegers(op, 2)))
      at[toDim(own)] = indices.wrap(at[toDim(own)] + -shift, shape[toDim(own)]);
  } else {
    return {};
  }
  return find(source, at);
}

Value ElementFinder::isWithin(const Index &index, int64_t first, int64_t end) {
  Value isPast = b.createOrFold<arith::XOrIOp>(
      indices.isBelow(index, first), buildConstant(b, b.getI1Type(), -1));
  return b.createOrFold<arith::AndIOp>(isPast, indices.isBelow(index, end));
}

/// Both sides may be computed, so each must stay within its tensors.
Value ElementFinder::choose(Value condition, function_ref<Value()> ifTrue,
                            function_ref<Value()> ifFalse) {
  if (matchPattern(condition, m_Constant()))
    return matchPattern(condition, m_Zero()) ? ifFalse() : ifTrue();
  Value first = ifTrue(), second = first ? ifFalse() : Value();
  return second ? b.createOrFold<arith::SelectOp>(condition, first, second)
                : second;
}

Value ElementFinder::throughJoin(TorchOp op, const Indices &at) {
  Type type = getElementType(op.getResult(0));
  int64_t dim = getDim(op, 1, std::ssize(at)).value_or(0);
  bool isStack = op.getMeaning() == Meaning::Stack;
  auto getSize = [&](Value part) { return isStack ? 1 : getShape(part)[dim]; };
  // It halves the parts, so that a kernel makes few choices.
  auto pick = [&](auto &self, ArrayRef<Value> parts, int64_t start) -> Value {
    if (parts.size() == 1) {
      Indices own = at;
      own[dim] = indices.wrap(at[dim] + -start, getSize(parts[0]));
      if (isStack)
        own.erase(own.begin() + dim);
      return findAs(parts[0], own, type);
    }
    ArrayRef<Value> first = parts.take_front(parts.size() / 2);
    int64_t middle = start + llvm::sum_of(llvm::map_range(first, getSize));
    return choose(
        indices.isBelow(at[dim], middle),
        [&] { return self(self, first, start); },
        [&] { return self(self, parts.drop_front(first.size()), middle); });
  };
  SmallVector<Value> parts(op.getOperands());
  llvm::erase_if(parts, [](Value part) { return getNumElements(part) == 0; });
  return pick(pick, parts, 0);
}

Value ElementFinder::throughScatter(TorchOp op, const Indices &at) {
  Value whole = op.getTensor(0), part = op.getTensor(1);
  if (getNumElements(part) == 0)
    return find(whole, at);
  bool selects = op.getMeaning() == Meaning::SelectScatter;
  int64_t dim = getDim(op, 2, std::ssize(at)).value_or(0);
  int64_t start = getStart(op, 3, getShape(whole)[dim]),
          step = getInteger(op, 5).value_or(1),
          count = selects ? 1 : getShape(part)[dim];
  Index past = at[dim] + -start;
  // A step on either side is left to the remainder, which is often a constant.
  Value isHit = b.createOrFold<arith::AndIOp>(
      isWithin(at[dim], start - (step - 1), start + count * step),
      indices.isBelow(indices.wrap(past, step), 1));
  return choose(
      isHit,
      [&] {
        Indices own = at;
        own[dim] = indices.wrap(indices.divide(at[dim], step) + -(start / step),
                                count);
        if (selects)
          own.erase(own.begin() + dim);
        return findAs(part, own, getElementType(whole));
      },
      [&] { return find(whole, at); });
}

Value ElementFinder::throughPadding(TorchOp op, Indices at) {
  Value source = op.getTensor(0),
        isInside = buildConstant(b, b.getI1Type(), -1);
  SmallVector<int64_t> widths = getIntegers(op, 1);
  std::optional<double> filler = getNumber(op, 2, 0);
  if (!filler || getNumElements(source) == 0)
    return {};
  for (size_t pair = 0; 2 * pair < widths.size(); ++pair) {
    Index &index = at[at.size() - 1 - pair];
    int64_t before = widths[2 * pair],
            size = getShape(source)[at.size() - 1 - pair];
    isInside = b.createOrFold<arith::AndIOp>(
        isInside, isWithin(index, before, before + size));
    index = indices.wrap(index + -before, size);
  }
  return choose(
      isInside, [&] { return find(source, at); },
      [&] { return buildConstant(b, getElementType(source), *filler); });
}
