// Arithmetic on the subscripts of a tensor, which knows their ranges.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Indices.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace husk;

Index Index::operator+(const Index &other) const {
  Index sum = *this;
  sum.constant += other.constant;
  for (Term term : other.terms) {
    Term *same = llvm::find_if(
        sum.terms, [&](Term own) { return own.value == term.value; });
    if (same == sum.terms.end())
      sum.terms.push_back(term);
    else
      same->factor += term.factor;
  }
  llvm::erase_if(sum.terms, [](Term term) { return term.factor == 0; });
  return sum;
}

Index Index::operator*(int64_t factor) const {
  Index product = factor ? *this : Index();
  product.constant *= factor;
  for (Term &term : product.terms)
    term.factor *= factor;
  return product;
}

std::pair<int64_t, int64_t> Index::getRange() const {
  int64_t least = constant, greatest = constant;
  for (Term term : terms)
    (term.factor < 0 ? least : greatest) += term.factor * (term.end - 1);
  return {least, greatest};
}

Value IndexBuilder::getConstant(int64_t number) {
  Value &known = constants[number];
  return known = known ? known : arith::ConstantIndexOp::create(b, number);
}

template <typename Op>
Value IndexBuilder::apply(Value lhs, Value rhs) {
  Value &known = results[{TypeID::get<Op>(), lhs, rhs}];
  return known = known ? known : Op::create(b, lhs, rhs).getResult();
}

Value IndexBuilder::build(const Index &index) {
  Value sum;
  auto add = [&](Value part) {
    sum = sum ? apply<arith::AddIOp>(sum, part) : part;
  };
  for (Index::Term term : index.terms)
    add(term.factor == 1
            ? term.value
            : apply<arith::MulIOp>(term.value, getConstant(term.factor)));
  if (index.constant || !sum)
    add(getConstant(index.constant));
  return sum;
}

/// `index` as `first * divisor + second`, where the least that the second can
/// be is from 0 to less than `divisor`.
static std::pair<Index, Index> separate(const Index &index, int64_t divisor) {
  Index whole, rest = index.constant;
  for (Index::Term term : index.terms) {
    if (term.factor % divisor)
      rest.terms.push_back(term);
    else
      whole.terms.push_back({term.value, term.end, term.factor / divisor});
  }
  whole.constant = llvm::divideFloorSigned(rest.getRange().first, divisor);
  return {whole, rest + -whole.constant * divisor};
}

Index IndexBuilder::divide(const Index &index, int64_t divisor) {
  auto [whole, rest] = separate(index, divisor);
  int64_t last = rest.getRange().second / divisor;
  if (last == 0)
    return whole;
  return whole + Index(apply<arith::DivUIOp>(build(rest), getConstant(divisor)),
                       last + 1);
}

Index IndexBuilder::wrap(const Index &index, int64_t divisor) {
  Index rest = separate(index, divisor).second;
  if (rest.getRange().second < divisor)
    return rest;
  return {apply<arith::RemUIOp>(build(rest), getConstant(divisor)), divisor};
}

Value IndexBuilder::isBelow(const Index &index, int64_t end) {
  auto [least, greatest] = index.getRange();
  if (greatest < end || least >= end)
    return arith::ConstantOp::create(b, b.getBoolAttr(greatest < end));
  // A kernel can often tell that a quotient is the same in all its lanes.
  return arith::CmpIOp::create(b, arith::CmpIPredicate::eq,
                               build(divide(index, end)), getConstant(0));
}

Index IndexBuilder::flatten(const Indices &indices, ArrayRef<int64_t> shape) {
  Index place;
  for (auto [index, size] : llvm::zip(indices, shape))
    place = place * size + index;
  return place;
}

Indices IndexBuilder::unflatten(const Index &place, ArrayRef<int64_t> shape) {
  Indices indices(shape.size());
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0; stride *= shape[dim])
    indices[dim] = wrap(divide(place, stride), shape[dim]);
  return indices;
}
