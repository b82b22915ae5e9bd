// Writes the body of a husk.map.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "MapBody.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/Formulas.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace husk;
using arith::AddFOp, arith::DivFOp, arith::MulFOp, arith::SubFOp;
using vector::CombiningKind;

static Type withElement(Value row, Type element) {
  auto vector = dyn_cast<VectorType>(row.getType());
  return vector ? vector.clone(element) : element;
}

namespace {

/// Computes in f32.
struct RowBuilder {
  Value build();

  Value getFloats(Value tensor) {
    Value row = rows.lookup(tensor);
    if (getElementTypeOrSelf(row).isInteger())
      return arith::SIToFPOp::create(b, withElement(row, b.getF32Type()), row);
    return convertFloats(b, row, b.getF32Type());
  }
  Value constant(double number) {
    return arith::ConstantOp::create(b, b.getFloatAttr(b.getF32Type(), number));
  }
  Value toVector(Value row, int64_t width) {
    if (isa<VectorType>(row.getType()))
      return row;
    return vector::BroadcastOp::create(b, VectorType::get(width, row.getType()),
                                       row);
  }
  /// A scalar becomes as wide as the result.
  Value widen(Value row) { return width == 1 ? row : toVector(row, width); }
  Value reduce(CombiningKind kind, Value row) {
    return isa<VectorType>(row.getType())
               ? vector::ReductionOp::create(b, kind, row)
               : row;
  }
  Value average(Value row) {
    Value sum = reduce(CombiningKind::ADD, row);
    return DivFOp::create(
        b, sum, constant(static_cast<double>(getWidth(op.getTensor(0)))));
  }
  Value timesInverse(Value row, Value divisor) {
    return MulFOp::create(b, row,
                          widen(DivFOp::create(b, constant(1), divisor)));
  }
  Value getArgument(unsigned position) {
    Value tensor = op.getTensor(position);
    return widen(tensor ? getFloats(tensor)
                        : constant(getNumber(op, position).value_or(0)));
  }
  Value bound(Value row, unsigned position, bool isUpper);
  Value concatenate();
  Value buildSoftmax(Value x);
  Value buildLayerNorm(Value x);

  ImplicitLocOpBuilder &b;
  TorchOp op;
  const IRMapping &rows;
  int64_t width = getWidth(op.getResult(0));
};

} // namespace

/// By the argument at `position`, if that is given.
Value RowBuilder::bound(Value row, unsigned position, bool isUpper) {
  using enum arith::CmpFPredicate;
  if (!op.getArgument(position))
    return row;
  Value limit = getArgument(position);
  // A clamp to a number keeps the sign of a zero.
  if (std::optional<double> number = getNumber(op, position);
      number && !std::isnan(*number))
    return arith::SelectOp::create(
        b, arith::CmpFOp::create(b, isUpper ? OGT : OLT, row, limit), limit,
        row);
  return isUpper ? Value(arith::MinimumFOp::create(b, row, limit))
                 : arith::MaximumFOp::create(b, row, limit);
}

Value RowBuilder::concatenate() {
  if (op.getNumOperands() == 1)
    return getFloats(op.getOperand(0));
  Value row = widen(constant(0));
  int64_t offset = 0;
  for (Value part : op.getOperands()) {
    row = vector::InsertStridedSliceOp::create(b, toVector(getFloats(part), 1),
                                               row, offset, int64_t{1});
    offset += getWidth(part);
  }
  return row;
}

Value RowBuilder::buildSoftmax(Value x) {
  Value powers = math::ExpOp::create(
      b, SubFOp::create(b, x, widen(reduce(CombiningKind::MAXIMUMF, x))));
  return timesInverse(powers, reduce(CombiningKind::ADD, powers));
}

Value RowBuilder::buildLayerNorm(Value x) {
  enum Argument : uint8_t { Weight = 2, Bias, Epsilon };
  Value centred = SubFOp::create(b, x, widen(average(x)));
  Value variance = average(MulFOp::create(b, centred, centred));
  variance =
      AddFOp::create(b, variance, constant(getNumber(op, Epsilon).value_or(0)));
  Value row = timesInverse(centred, math::SqrtOp::create(b, variance));
  if (Value weight = op.getTensor(Weight))
    row = MulFOp::create(b, row, getFloats(weight));
  if (Value bias = op.getTensor(Bias))
    row = AddFOp::create(b, row, getFloats(bias));
  return row;
}

Value RowBuilder::build() {
  switch (op.getMeaning()) {
  case Meaning::Cat:
    return concatenate();
  case Meaning::Convert:
    return getFloats(op.getTensor(0));
  case Meaning::Sum:
    return reduce(CombiningKind::ADD, getFloats(op.getTensor(0)));
  case Meaning::Max:
    return reduce(CombiningKind::MAXIMUMF, getFloats(op.getTensor(0)));
  case Meaning::Mean:
    return average(getFloats(op.getTensor(0)));
  case Meaning::Softmax:
    return buildSoftmax(getFloats(op.getTensor(0)));
  case Meaning::LayerNorm:
    return buildLayerNorm(getFloats(op.getTensor(0)));
  case Meaning::Min: {
    Value negated = arith::NegFOp::create(b, getFloats(op.getTensor(0)));
    return arith::NegFOp::create(b, reduce(CombiningKind::MAXIMUMF, negated));
  }
  case Meaning::Maximum:
  case Meaning::Minimum:
  case Meaning::ClampAbove:
    return bound(getArgument(0), 1, op.getMeaning() != Meaning::Maximum);
  case Meaning::Clamp:
    return bound(bound(getArgument(0), 1, /*isUpper=*/false), 2,
                 /*isUpper=*/true);
  case Meaning::Zeros:
    return constant(0);
  default:
    return buildFormula(
        b, op, [&](unsigned position) { return getArgument(position); });
  }
}

Value husk::buildRow(ImplicitLocOpBuilder &b, TorchOp op,
                     const IRMapping &rows) {
  Type element =
      cast<husk::TensorType>(op.getResult(0).getType()).getElementType();
  Value row = RowBuilder{b, op, rows}.build();
  if (element.isFloat())
    return convertFloats(b, row, element);
  Value isNan = arith::CmpFOp::create(b, arith::CmpFPredicate::UNE, row, row);
  row = arith::SelectOp::create(b, isNan, buildLike(b, row, 0), row);
  return arith::FPToSIOp::create(b, withElement(row, element), row);
}
