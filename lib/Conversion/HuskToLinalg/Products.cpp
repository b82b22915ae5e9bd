// Converts matrix products and attention.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Call.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace husk;

static Value multiplyAndAdd(LinalgBuilder &b, ValueRange x) {
  if (x[0].getType().isFloat())
    return arith::AddFOp::create(b, x[2], arith::MulFOp::create(b, x[0], x[1]));
  return arith::AddIOp::create(b, x[2], arith::MulIOp::create(b, x[0], x[1]));
}

static ArrayRef<int64_t> getBuiltinShape(Value tensor) {
  return cast<ShapedType>(tensor.getType()).getShape();
}

Value husk::buildMatmul(LinalgBuilder &b, Value lhs, Value rhs) {
  bool hasRows = getRank(lhs) > 1, hasColumns = getRank(rhs) > 1;
  Sizes left = b.getSizes(lhs), right = b.getSizes(rhs);
  Sizes sizes = b.broadcast({Sizes(ArrayRef(left).drop_back(1 + hasRows)),
                             Sizes(ArrayRef(right).drop_back(1 + hasColumns))});
  int64_t batch = std::ssize(sizes);
  SmallVector<AffineExpr>
      first = b.align(getBuiltinShape(lhs).drop_back(1 + hasRows), batch),
      second = b.align(getBuiltinShape(rhs).drop_back(1 + hasColumns), batch);
  if (hasRows) {
    first.push_back(b.getAffineDimExpr(sizes.size()));
    sizes.push_back(left.end()[-2]);
  }
  AffineExpr summed = b.getAffineDimExpr(sizes.size() + hasColumns);
  first.push_back(summed);
  second.push_back(summed);
  if (hasColumns) {
    second.push_back(b.getAffineDimExpr(sizes.size()));
    sizes.push_back(right.back());
  }
  Value zeros = b.fill(sizes, b.constant(getElementTypeOrSelf(lhs), 0));
  if (getRank(lhs) == 2 && getRank(rhs) == 2)
    return linalg::MatmulOp::create(b, ValueRange{lhs, rhs}, zeros)
        .getResult(0);
  size_t loops = sizes.size() + 1;
  return b.loop({lhs, rhs}, zeros,
                {AffineMap::get(loops, 0, first, b.getContext()),
                 AffineMap::get(loops, 0, second, b.getContext()),
                 b.getMultiDimIdentityMap(loops).dropResult(std::ssize(sizes))},
                [&](ValueRange x) { return multiplyAndAdd(b, x); });
}

Value Attention::build(LinalgBuilder &b) const {
  using enum AttentionOp::Dim;
  Type type = getElementTypeOrSelf(query);
  Sizes sizes = b.getSizes(query);
  Value factor = scale;
  if (!factor) {
    Value width =
        arith::IndexCastOp::create(b, b.getI64Type(), b.toIndex(sizes[Width]));
    factor = math::RsqrtOp::create(b, b.convert(width, b.getI64Type(), type));
  }
  AffineExpr batch, head, row, column, summed;
  bindDims(b.getContext(), batch, head, row, column, summed);
  AffineExpr shared = head.floorDiv(getBuiltinShape(query)[Heads] /
                                    getBuiltinShape(keys)[Heads]);
  auto multiply = [&](Value lhs, Value rhs, bool isTransposed) {
    sizes[Width] = b.getSizes(rhs)[isTransposed ? Rows : Width];
    return b.loop({lhs, rhs}, b.fill(sizes, b.constant(type, 0)),
                  AffineMap::inferFromExprList(
                      ArrayRef<ArrayRef<AffineExpr>>{
                          {batch, head, row, summed},
                          {batch, shared, isTransposed ? column : summed,
                           isTransposed ? summed : column},
                          {batch, head, row, column}},
                      b.getContext()),
                  [&](ValueRange x) { return multiplyAndAdd(b, x); });
  };

  SmallVector<Value> terms = {multiply(query, keys, /*isTransposed=*/true)};
  if (mask)
    terms.push_back(mask);
  Value scores = b.map(type, terms, [&](ValueRange x) {
    Value score = arith::MulFOp::create(b, x[0], factor);
    auto keepIf = [&](Value isSeen) {
      score = arith::SelectOp::create(
          b, isSeen, score,
          b.constant(type, -std::numeric_limits<double>::infinity()));
    };
    if (mask && x[1].getType().isFloat())
      score = arith::AddFOp::create(b, score,
                                    b.convert(x[1], x[1].getType(), type));
    else if (mask)
      keepIf(x[1]);
    if (isCausal) {
      SmallVector<Value> at = b.getPositions(4);
      keepIf(arith::CmpIOp::create(b, arith::CmpIPredicate::ule, at[Width],
                                   at[Rows]));
    }
    return score;
  });
  return multiply(buildSoftmax(b, scores, Width, /*isSafe=*/true), values,
                  /*isTransposed=*/false);
}

static Value convertAttention(Call &call, Type type) {
  using namespace attention;
  TorchOp op = call.op;
  Places places = getPlaces(op);
  std::optional<double> isCausal = getNumber(op, places.isCausal, 0);
  OpFoldResult factor = op.getArgument(places.factor);
  if (!isCausal || getNumber(op, places.dropout, 0) != 0 ||
      AttentionOp::findFault(op.getTensor(Query), op.getTensor(Keys),
                             op.getTensor(Values), /*mask=*/nullptr))
    return {};
  return Attention{call.getTensorAs(Query, type),
                   call.getTensorAs(Keys, type),
                   call.getTensorAs(Values, type),
                   call.getTensor(places.mask),
                   factor ? call.getScalar(factor, type) : Value(),
                   *isCausal != 0}
      .build(call.b);
}

/// `beta * addend + alpha * product`, where a beta of zero hides even a NaN.
static Value addTo(Call &call, Value product, Type type) {
  enum Argument : uint8_t { Beta = 3, Alpha };
  LinalgBuilder &b = call.b;
  auto times = [&](Value tensor, Argument position) {
    if (getNumber(call.op, position, 1) == 1)
      return tensor;
    return b.apply<arith::MulFOp>(
        tensor,
        b.fill({}, call.getScalar(call.op.getArgument(position), type)));
  };
  product = times(product, Alpha);
  if (getNumber(call.op, Beta, 1) == 0)
    return product;
  return b.apply<arith::AddFOp>(product,
                                times(call.getTensorAs(0, type), Beta));
}

Value husk::convertProduct(Call &call) {
  Type result = call.getType().getElementType(), type = getComputeType(result);
  auto multiply = [&](unsigned first) {
    Value lhs = call.getTensorAs(first, type);
    return buildMatmul(call.b, lhs, call.getTensorAs(first + 1, type));
  };
  Value sums;
  if (call.op.getMeaning() == Meaning::Product)
    sums = multiply(0);
  else if (call.op.getMeaning() == Meaning::AddProduct && type.isFloat())
    sums = addTo(call, multiply(1), type);
  else if (call.op.getMeaning() == Meaning::Attention)
    sums = convertAttention(call, type);
  return sums ? call.b.convertAll(sums, type, result) : Value();
}
