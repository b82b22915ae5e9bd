// Converts the operators that work along dimensions.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Call.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace husk;
using arith::AtomicRMWKind;

static Value buildMean(LinalgBuilder &b, Value x, ArrayRef<int64_t> dims) {
  Type type = getElementTypeOrSelf(x);
  Sizes sizes = b.getSizes(x);
  Value count = b.index(1);
  for (int64_t dim : dims)
    count = b.createOrFold<arith::MulIOp>(count, b.toIndex(sizes[dim]));
  count = b.convert(arith::IndexCastOp::create(b, b.getI64Type(), count),
                    b.getI64Type(), type);
  return b.map(type, b.reduce(AtomicRMWKind::addf, x, dims),
               [&](ValueRange sum) -> Value {
                 return arith::DivFOp::create(b, sum[0], count);
               });
}

Value husk::buildSoftmax(LinalgBuilder &b, Value x, int64_t dim, bool isSafe) {
  Type type = getElementTypeOrSelf(x);
  Value greatest = b.reduce(AtomicRMWKind::maximumf, x, dim);
  Value powers = b.map(type, {x, greatest}, [&](ValueRange own) -> Value {
    return math::ExpOp::create(b, arith::SubFOp::create(b, own[0], own[1]));
  });
  Value sum = b.reduce(AtomicRMWKind::addf, powers, dim);
  if (!isSafe)
    return b.apply<arith::DivFOp>(powers, sum);
  return b.map(type, {powers, sum, greatest}, [&](ValueRange own) -> Value {
    Value share = arith::DivFOp::create(b, own[0], own[1]);
    Value isEmpty = arith::CmpFOp::create(
        b, arith::CmpFPredicate::OEQ, own[2],
        b.constant(type, -std::numeric_limits<double>::infinity()));
    return arith::SelectOp::create(b, isEmpty, b.constant(type, 0), share);
  });
}

static Value buildLayerNorm(Call &call, Value x) {
  enum Argument : uint8_t { Shape = 1, Weight, Bias, Epsilon };
  LinalgBuilder &b = call.b;
  Type type = getElementTypeOrSelf(x);
  auto dims = llvm::to_vector(
      llvm::seq(getRank(x) - std::ssize(call.op.getList(Shape)), getRank(x)));
  x = b.apply<arith::SubFOp>(x, buildMean(b, x, dims));
  Value variance = buildMean(b, b.apply<arith::MulFOp>(x, x), dims);
  Value epsilon = call.getScalar(call.op.getArgument(Epsilon), type);
  x = b.map(type, {x, variance}, [&](ValueRange own) -> Value {
    return arith::DivFOp::create(
        b, own[0],
        math::SqrtOp::create(b, arith::AddFOp::create(b, own[1], epsilon)));
  });
  if (call.getTensor(Weight))
    x = b.apply<arith::MulFOp>(x, call.getTensorAs(Weight, type));
  if (call.getTensor(Bias))
    x = b.apply<arith::AddFOp>(x, call.getTensorAs(Bias, type));
  return x;
}

/// Each element sums its own part of the row, which takes quadratic time.
static Value buildRunningSum(LinalgBuilder &b, Value x, int64_t dim) {
  Type type = getElementTypeOrSelf(x);
  int64_t rank = getRank(x);
  AffineMap all = b.getMultiDimIdentityMap(rank + 1);
  AffineMap output = all.getMajorSubMap(rank);
  AffineMap input =
      output.dropResult(dim).insertResult(all.getResult(rank), dim);
  return b.loop(
      x, b.fill(b.getSizes(x), b.constant(type, 0)), {input, output},
      [&](ValueRange own) -> Value {
        SmallVector<Value> at = b.getPositions(rank + 1);
        Value sum = arith::getReductionOp(type.isFloat() ? AtomicRMWKind::addf
                                                         : AtomicRMWKind::addi,
                                          b, b.getLoc(), own[0], own[1]);
        Value counts = arith::CmpIOp::create(b, arith::CmpIPredicate::ule,
                                             at[rank], at[dim]);
        return arith::SelectOp::create(b, counts, sum, own[1]);
      });
}

/// Those that the second argument lists, in order, or else all.
static std::optional<SmallVector<int64_t>> findDims(TorchOp op, int64_t rank) {
  SmallVector<int64_t> dims;
  for (OpFoldResult element : op.getList(1)) {
    if (isa<Value>(element))
      return std::nullopt;
    if (std::optional<int64_t> dim = getConstantIntValue(element);
        dim && rank > 0)
      dims.push_back((*dim + rank) % rank);
  }
  llvm::sort(dims);
  return dims.empty() ? llvm::to_vector(llvm::seq(rank)) : dims;
}

static Value buildReduction(Call &call, Value x, ArrayRef<int64_t> dims) {
  LinalgBuilder &b = call.b;
  Type result = call.getType().getElementType();
  bool isUnsigned = result.isUnsignedInteger() || result.isInteger(1);
  switch (call.op.getMeaning()) {
  case Meaning::Sum:
    return b.reduce(
        result.isFloat() ? AtomicRMWKind::addf : AtomicRMWKind::addi, x, dims);
  case Meaning::Mean:
    return buildMean(b, x, dims);
  case Meaning::All:
    return b.reduce(AtomicRMWKind::andi, x, dims);
  case Meaning::Min:
    return b.reduce(result.isFloat() ? AtomicRMWKind::minimumf
                    : isUnsigned     ? AtomicRMWKind::minu
                                     : AtomicRMWKind::mins,
                    x, dims);
  default:
    return b.reduce(result.isFloat() ? AtomicRMWKind::maximumf
                    : isUnsigned     ? AtomicRMWKind::maxu
                                     : AtomicRMWKind::maxs,
                    x, dims);
  }
}

Value husk::convertReduction(Call &call) {
  using enum Meaning;
  Meaning meaning = call.op.getMeaning();
  if (meaning < Sum || meaning > LayerNorm)
    return {};
  LinalgBuilder &b = call.b;
  Type result = call.getType().getElementType();
  Type type =
      meaning == All || meaning == Any ? b.getI1Type() : getComputeType(result);
  Value x = call.getTensorAs(0, type);
  std::optional<SmallVector<int64_t>> dims = findDims(call.op, getRank(x));
  if (meaning == LayerNorm) {
    x = buildLayerNorm(call, x);
  } else if (!dims || (meaning >= RunningSum && dims->empty())) {
    return {};
  } else if (meaning == RunningSum) {
    x = buildRunningSum(b, x, dims->front());
  } else if (meaning > RunningSum) {
    x = buildSoftmax(b, x, dims->front(), meaning == SafeSoftmax);
  } else {
    x = buildReduction(call, x, *dims);
    Sizes sizes = b.getSizes(x);
    if (getRank(x) != call.getType().getRank())
      for (int64_t dim : llvm::reverse(*dims))
        sizes.erase(sizes.begin() + dim);
    x = getRank(x) == std::ssize(sizes) ? x : b.reshape(x, sizes);
  }
  return b.convertAll(x, type, result);
}
