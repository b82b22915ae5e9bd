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
       {Acos, AcosOp::getOperationName()},
       {Erfc, ErfcOp::getOperationName()},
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

/// To about the last bit of an f32, by the two polynomials of Giles (2010).
static Value buildInverseErf(ImplicitLocOpBuilder &b, Value x) {
  auto like = [&](double number) { return buildLike(b, x, number); };
  auto evaluate = [&](Value at, double shift,
                      std::initializer_list<double> factors) {
    at = SubFOp::create(b, at, like(shift));
    Value sum;
    for (double factor : factors)
      sum = sum ? AddFOp::create(b, MulFOp::create(b, sum, at), like(factor))
                : like(factor);
    return sum;
  };
  auto choose = [&](arith::CmpFPredicate predicate, Value lhs, double rhs,
                    Value ifTrue, Value ifFalse) -> Value {
    return arith::SelectOp::create(
        b, arith::CmpFOp::create(b, predicate, lhs, like(rhs)), ifTrue,
        ifFalse);
  };
  Value below = SubFOp::create(b, like(1), x);
  Value room = MulFOp::create(b, below, AddFOp::create(b, x, like(1)));
  Value w = NegFOp::create(b, math::LogOp::create(b, room));
  Value centre = evaluate(w, 2.5,
                          {2.81022636e-08, 3.43273939e-07, -3.5233877e-06,
                           -4.39150654e-06, 0.00021858087, -0.00125372503,
                           -0.00417768164, 0.246640727, 1.50140941});
  Value tail = evaluate(math::SqrtOp::create(b, w), 3,
                        {-0.000200214257, 0.000100950558, 0.00134934322,
                         -0.00367342844, 0.00573950773, -0.0076224613,
                         0.00943887047, 1.00167406, 2.83297682});
  Value factor = choose(arith::CmpFPredicate::OLT, w, 5, centre, tail);
  return MulFOp::create(b, x,
                        choose(arith::CmpFPredicate::OEQ, room, 0, w, factor));
}

/// The functions that bend at some point, and take their settings as constants.
static Value buildBend(ImplicitLocOpBuilder &b, TorchOp op, Value x) {
  if (op.getNumOperands() != 1)
    return {};
  auto get = [&](unsigned position, double absent) {
    return buildLike(b, x, getNumber(op, position).value_or(absent));
  };
  auto times = [&](Value value, unsigned position, double absent = 1) -> Value {
    return MulFOp::create(b, value, get(position, absent));
  };
  auto choose = [&](Value value, Value limit, Value above,
                    Value below) -> Value {
    return arith::SelectOp::create(
        b, arith::CmpFOp::create(b, arith::CmpFPredicate::OGT, value, limit),
        above, below);
  };
  Value zero = buildLike(b, x, 0);
  if (op.getMeaning() == Meaning::LeakyRelu)
    return choose(x, zero, x, times(x, 1, 0.01));
  if (op.getMeaning() == Meaning::Elu)
    return times(
        choose(x, zero, x, times(math::ExpM1Op::create(b, times(x, 3)), 1)), 2);
  if (op.getMeaning() == Meaning::Hardtanh) {
    Value raised = arith::MaximumFOp::create(b, x, get(1, -1));
    return arith::MinimumFOp::create(b, raised, get(2, 1));
  }
  Value scaled = times(x, 1),
        soft = math::Log1pOp::create(b, math::ExpOp::create(b, scaled));
  soft = DivFOp::create(b, soft, get(1, 1));
  return choose(scaled, get(2, 20), x, soft);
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
  case Addcmul:
  case Addcdiv: {
    Value factor = getArgument(1);
    if (op.getArgument(3))
      factor = MulFOp::create(b, getArgument(3), factor);
    Value other = getArgument(2);
    return AddFOp::create(b, x,
                          meaning == Addcmul
                              ? Value(MulFOp::create(b, factor, other))
                              : DivFOp::create(b, factor, other));
  }
  case Log10: {
    Value natural = math::LogOp::create(b, x);
    return MulFOp::create(b, natural, buildLike(b, x, std::numbers::log10e));
  }
  case Logit:
    return op.getArgument(1)
               ? Value()
               : math::LogOp::create(
                     b, DivFOp::create(
                            b, x, SubFOp::create(b, buildLike(b, x, 1), x)));
  case Erfinv:
    return getElementTypeOrSelf(x).isF32() ? buildInverseErf(b, x) : Value();
  case Frac:
    return SubFOp::create(b, x, math::TruncOp::create(b, x));
  case Softplus:
  case Elu:
  case LeakyRelu:
  case Hardtanh:
    return buildBend(b, op, x);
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
