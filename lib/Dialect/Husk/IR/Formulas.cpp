// PyTorch's float arithmetic in the arith and math dialects.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/Formulas.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/TypeUtilities.h"

#include <numbers>

using namespace mlir;
using namespace husk;
using arith::AddFOp, arith::DivFOp, arith::MulFOp, arith::NegFOp, arith::SubFOp;

Value husk::buildLike(ImplicitLocOpBuilder &b, Value like, double number) {
  TypedAttr value = b.getFloatAttr(getElementTypeOrSelf(like), number);
  if (auto vector = dyn_cast<VectorType>(like.getType()))
    value = DenseElementsAttr::get(vector, Attribute(value));
  return arith::ConstantOp::create(b, value);
}

Value husk::convertFloats(ImplicitLocOpBuilder &b, Value value, Type element) {
  Type own = getElementTypeOrSelf(value);
  if (own == element)
    return value;
  unsigned from = own.getIntOrFloatBitWidth(),
           to = element.getIntOrFloatBitWidth();
  if (from == to)
    return convertFloats(b, convertFloats(b, value, b.getF32Type()), element);
  auto vector = dyn_cast<VectorType>(value.getType());
  Type type = vector ? vector.clone(element) : element;
  if (from < to)
    return arith::ExtFOp::create(b, type, value);
  return arith::TruncFOp::create(b, type, value);
}

std::optional<Activation> husk::getActivation(TorchOp op) {
  switch (op.getMeaning()) {
  case Meaning::Relu:
    return Activation::Relu;
  case Meaning::Silu:
    return Activation::Silu;
  case Meaning::Gelu:
    return op.getArgument(1) ==
                   OpFoldResult(StringAttr::get(op.getContext(), "tanh"))
               ? Activation::GeluTanh
               : Activation::Gelu;
  default:
    return std::nullopt;
  }
}

/// `1 + exp(-x)`.
static Value buildLogisticDivisor(ImplicitLocOpBuilder &b, Value x) {
  Value power = math::ExpOp::create(b, NegFOp::create(b, x));
  return AddFOp::create(b, power, buildLike(b, x, 1));
}

Value husk::buildActivation(ImplicitLocOpBuilder &b, Activation activation,
                            Value x) {
  auto times = [&](Value value, double factor) -> Value {
    return MulFOp::create(b, value, buildLike(b, x, factor));
  };
  switch (activation) {
  case Activation::Relu: {
    Value zero = buildLike(b, x, 0);
    Value isNegative =
        arith::CmpFOp::create(b, arith::CmpFPredicate::OLT, x, zero);
    return arith::SelectOp::create(b, isNegative, zero, x);
  }
  case Activation::Silu:
    return DivFOp::create(b, x, buildLogisticDivisor(b, x));
  case Activation::Gelu:
    return MulFOp::create(
        b, x,
        times(math::ErfcOp::create(b, times(x, -1 / std::numbers::sqrt2)),
              0.5));
  case Activation::GeluTanh:
    break;
  }
  Value cube = MulFOp::create(b, MulFOp::create(b, x, x), x);
  Value curve =
      math::TanhOp::create(b, times(AddFOp::create(b, x, times(cube, 0.044715)),
                                    std::sqrt(2 / std::numbers::pi)));
  curve = AddFOp::create(b, curve, buildLike(b, x, 1));
  return MulFOp::create(b, times(x, 0.5), curve);
}

static Value buildArithmetic(ImplicitLocOpBuilder &b, TorchOp op,
                             function_ref<Value(unsigned)> getArgument) {
  using enum Meaning;
  Meaning meaning = op.getMeaning();
  // Of 16-bit floats, PyTorch keeps only the second of two factors in f32.
  Type result =
      cast<husk::TensorType>(op.getResult(0).getType()).getElementType();
  auto getOperand = [&](unsigned position) {
    Value value = getArgument(position);
    TensorValue tensor = op.getTensor(position);
    if ((tensor && tensor.getType().getElementType() == result) ||
        (position == 1 && (meaning == Mul || meaning == Div)))
      return value;
    return convertFloats(b, convertFloats(b, value, result),
                         getElementTypeOrSelf(value));
  };
  Value lhs = getOperand(0), rhs = getOperand(1);
  if (meaning == Mul)
    return MulFOp::create(b, lhs, rhs);
  if (meaning == Div)
    return op.getArgument(2) ? Value() : DivFOp::create(b, lhs, rhs);
  if (meaning == Rsub)
    std::swap(lhs, rhs);
  if (getNumber(op, 2, 1) != 1)
    rhs = MulFOp::create(b, rhs, getArgument(2));
  if (meaning == Add)
    return AddFOp::create(b, lhs, rhs);
  return SubFOp::create(b, lhs, rhs);
}

/// Those that are one op of the math dialect.
static Value buildFunction(ImplicitLocOpBuilder &b, Meaning meaning, Value x) {
  using enum Meaning;
  using namespace math;
  constexpr auto kNames = std::to_array<std::pair<Meaning, StringLiteral>>(
      {{Abs, AbsFOp::getOperationName()},
       {Sqrt, SqrtOp::getOperationName()},
       {Exp, ExpOp::getOperationName()},
       {Exp2, Exp2Op::getOperationName()},
       {Expm1, ExpM1Op::getOperationName()},
       {Log, LogOp::getOperationName()},
       {Log2, Log2Op::getOperationName()},
       {Log1p, Log1pOp::getOperationName()},
       {Sin, SinOp::getOperationName()},
       {Cos, CosOp::getOperationName()},
       {Tan, TanOp::getOperationName()},
       {Asin, AsinOp::getOperationName()},
       {Atan, AtanOp::getOperationName()},
       {Sinh, SinhOp::getOperationName()},
       {Cosh, CoshOp::getOperationName()},
       {Tanh, TanhOp::getOperationName()},
       {Asinh, AsinhOp::getOperationName()},
       {Atanh, AtanhOp::getOperationName()},
       {Erf, ErfOp::getOperationName()},
       {Ceil, CeilOp::getOperationName()},
       {Trunc, TruncOp::getOperationName()},
       {Floor, FloorOp::getOperationName()}});
  for (auto [own, name] : kNames)
    if (own == meaning)
      return b.create(b.getLoc(), b.getStringAttr(name), x, x.getType())
          ->getResult(0);
  return {};
}

Value husk::buildFormula(ImplicitLocOpBuilder &b, TorchOp op,
                         function_ref<Value(unsigned)> getArgument) {
  using enum Meaning;
  Meaning meaning = op.getMeaning();
  if (meaning < Add || meaning > Floor)
    return {};
  if (meaning <= Div)
    return buildArithmetic(b, op, getArgument);
  Value x = getArgument(0);
  auto invert = [&](Value value) -> Value {
    return DivFOp::create(b, buildLike(b, x, 1), value);
  };
  if (std::optional<Activation> activation = getActivation(op))
    return buildActivation(b, *activation, x);
  switch (meaning) {
  case Pow: {
    std::optional<double> power = getNumber(op, 1);
    if (power == 0.5)
      return math::SqrtOp::create(b, x);
    if (power != 2 && power != 3)
      return math::PowFOp::create(b, x, getArgument(1));
    Value square = MulFOp::create(b, x, x);
    return power == 2 ? square : MulFOp::create(b, square, x);
  }
  case Neg:
    return NegFOp::create(b, x);
  case Addcmul: {
    Value factor = getArgument(1);
    if (op.getArgument(3))
      factor = MulFOp::create(b, getArgument(3), factor);
    return AddFOp::create(b, x, MulFOp::create(b, factor, getArgument(2)));
  }
  case Lerp: {
    Value distance = SubFOp::create(b, getArgument(1), x);
    return AddFOp::create(b, x, MulFOp::create(b, getArgument(2), distance));
  }
  case Ldexp:
    return MulFOp::create(b, x, math::Exp2Op::create(b, getArgument(1)));
  case CopySign:
    return math::CopySignOp::create(b, x, getArgument(1));
  case Sign: {
    Value zero = buildLike(b, x, 0);
    Value hasSign =
        arith::CmpFOp::create(b, arith::CmpFPredicate::ONE, x, zero);
    return arith::SelectOp::create(
        b, hasSign, math::CopySignOp::create(b, buildLike(b, x, 1), x), zero);
  }
  case Rsqrt:
    return invert(math::SqrtOp::create(b, x));
  case Reciprocal:
    return invert(x);
  case Sigmoid:
    return invert(buildLogisticDivisor(b, x));
  case Round:
    return op.getArgument(1) ? Value() : math::RoundEvenOp::create(b, x);
  default:
    return buildFunction(b, meaning, x);
  }
}
