// One element of what an element-wise operator gives, in any element type.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/Elements.h"
#include "husk/Dialect/Husk/IR/Formulas.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace husk;

using arith::CmpFPredicate, arith::CmpIPredicate;
using enum Meaning;

Type husk::makeSignless(Type type) {
  return type.isInteger()
             ? IntegerType::get(type.getContext(), type.getIntOrFloatBitWidth())
             : type;
}

Value husk::buildConstant(ImplicitLocOpBuilder &b, Type type, double number) {
  return arith::ConstantOp::create(
      b, type.isFloat() ? TypedAttr(b.getFloatAttr(type, number))
                        : b.getIntegerAttr(makeSignless(type),
                                           static_cast<int64_t>(number)));
}

Value husk::convertElement(ImplicitLocOpBuilder &b, Value element, Type from,
                           Type to) {
  if (from == to)
    return element;
  if (from.isFloat() && to.isFloat())
    return convertFloats(b, element, to);
  if (to.isInteger(1)) {
    Value zero = buildConstant(b, from, 0);
    if (from.isFloat())
      return arith::CmpFOp::create(b, arith::CmpFPredicate::UNE, element, zero);
    return arith::CmpIOp::create(b, CmpIPredicate::ne, element, zero);
  }
  // A float that is out of a narrow integer's range wraps around.
  if (from.isFloat())
    return convertElement(b,
                          arith::FPToSIOp::create(b, b.getI64Type(), element),
                          b.getI64Type(), to);
  return convertScalarToDtype(b, b.getLoc(), element, makeSignless(to),
                              from.isUnsignedInteger() || from.isInteger(1));
}

static StringRef getRounding(TorchOp op) {
  auto mode = dyn_cast_if_present<StringAttr>(
      dyn_cast_if_present<Attribute>(op.getArgument(2)));
  return op.getMeaning() == Div && mode ? mode.getValue() : "";
}

bool husk::dividesWholly(TorchOp op) {
  return op.getMeaning() == FloorDivide || op.getMeaning() == Remainder ||
         !getRounding(op).empty();
}

bool husk::roundsDown(TorchOp op) {
  return op.getMeaning() == FloorDivide || getRounding(op) == "floor";
}

/// The type in which `op` compares. Tensors without dimensions count only if
/// no float has any, and integers of all kinds fit in 64 bits.
static Type getCommonType(TorchOp op) {
  Builder builder(op);
  for (bool needsDims : {true, false}) {
    Type common;
    for (Type type : op.getOperandTypes()) {
      auto tensor = dyn_cast<husk::TensorType>(type);
      if (!tensor || !tensor.getElementType().isFloat() ||
          (needsDims && tensor.getRank() == 0))
        continue;
      Type own = tensor.getElementType();
      common = !common || common == own || own.isF64() ? own
                                                       : getComputeType(common);
    }
    if (common)
      return common;
  }
  OpFoldResult other = op.getArgument(1);
  auto operand = dyn_cast<Value>(other);
  bool isFloat = operand ? operand.getType().isFloat()
                         : isa<FloatAttr>(cast<Attribute>(other));
  return isFloat ? Type(builder.getF32Type()) : builder.getI64Type();
}

namespace {

/// One element of the result of a call.
struct Element {
  Value build();

  /// The argument at `position`, as a `type`.
  Value get(unsigned position, Type type) {
    OpFoldResult argument = op.getArgument(position);
    auto operand = dyn_cast<Value>(argument);
    Value own = operand ? getOperand(operand)
                        : arith::ConstantOp::create(
                              b, cast<TypedAttr>(cast<Attribute>(argument)));
    TensorValue tensor = op.getTensor(position);
    return convertElement(
        b, own, tensor ? tensor.getType().getElementType() : own.getType(),
        type);
  }
  Value get(unsigned position) { return get(position, result); }
  template <typename Signed, typename Unsigned = Signed,
            typename Float = Signed>
  Value combine(Value lhs, Value rhs) {
    if (result.isFloat())
      return Float::create(b, lhs, rhs);
    if (result.isUnsignedInteger() || result.isInteger(1))
      return Unsigned::create(b, lhs, rhs);
    return Signed::create(b, lhs, rhs);
  }
  Value minimum(Value lhs, Value rhs) {
    return combine<arith::MinSIOp, arith::MinUIOp, arith::MinimumFOp>(lhs, rhs);
  }
  Value maximum(Value lhs, Value rhs) {
    return combine<arith::MaxSIOp, arith::MaxUIOp, arith::MaximumFOp>(lhs, rhs);
  }
  Value compare();
  Value shift();
  Value combineTruths();
  Value divideFloats();
  Value buildFloat();
  Value buildInteger();

  ImplicitLocOpBuilder &b;
  TorchOp op;
  function_ref<Value(Value)> getOperand;
  Type result =
      cast<husk::TensorType>(op.getResult(0).getType()).getElementType();
};

} // namespace

Value Element::compare() {
  constexpr std::array kFloats = {CmpFPredicate::OEQ, CmpFPredicate::UNE,
                                  CmpFPredicate::OLT, CmpFPredicate::OLE,
                                  CmpFPredicate::OGT, CmpFPredicate::OGE};
  constexpr std::array kIntegers = {CmpIPredicate::eq,  CmpIPredicate::ne,
                                    CmpIPredicate::slt, CmpIPredicate::sle,
                                    CmpIPredicate::sgt, CmpIPredicate::sge};
  size_t relation =
      static_cast<size_t>(op.getMeaning()) - static_cast<size_t>(Equal);
  Type common = getCommonType(op);
  Value lhs = get(0, common), rhs = get(1, common), holds;
  if (common.isFloat())
    holds = arith::CmpFOp::create(b, kFloats[relation], lhs, rhs);
  else
    holds = arith::CmpIOp::create(b, kIntegers[relation], lhs, rhs);
  return convertElement(b, holds, b.getI1Type(), result);
}

/// In PyTorch a shift by the width or more takes all bits out.
Value Element::shift() {
  Value x = get(0),
        last = buildConstant(b, result, result.getIntOrFloatBitWidth() - 1);
  Value asked = get(1), bits = arith::MinUIOp::create(b, asked, last);
  if (op.getMeaning() == ShiftRight && !result.isUnsignedInteger())
    return arith::ShRSIOp::create(b, x, bits);
  Value shifted = op.getMeaning() == ShiftLeft
                      ? Value(arith::ShLIOp::create(b, x, bits))
                      : arith::ShRUIOp::create(b, x, bits);
  Value fits = arith::CmpIOp::create(b, CmpIPredicate::eq, asked, bits);
  return arith::SelectOp::create(b, fits, shifted, buildConstant(b, result, 0));
}

Value Element::combineTruths() {
  Type i1 = b.getI1Type();
  Meaning meaning = op.getMeaning();
  Value x = get(0, i1),
        y = meaning == LogicalNot ? buildConstant(b, i1, -1) : get(1, i1);
  Value holds = meaning == LogicalAnd  ? arith::AndIOp::create(b, x, y)
                : meaning == LogicalOr ? Value(arith::OrIOp::create(b, x, y))
                                       : arith::XOrIOp::create(b, x, y);
  return convertElement(b, holds, i1, result);
}

/// The rounded quotient may be one too large, which the exact remainder shows.
Value Element::divideFloats() {
  Type type = getComputeType(result), f64 = b.getF64Type();
  Value x = convertFloats(b, get(0), type), y = convertFloats(b, get(1), type);
  Value quotient = arith::DivFOp::create(b, x, y);
  if (getRounding(op) == "trunc")
    return convertFloats(b, math::TruncOp::create(b, quotient), result);
  quotient = convertFloats(b, math::FloorOp::create(b, quotient), f64);
  y = convertFloats(b, y, f64);
  Value rest = arith::SubFOp::create(b, convertFloats(b, x, f64),
                                     arith::MulFOp::create(b, quotient, y));
  Value isTooLarge = arith::CmpFOp::create(b, CmpFPredicate::OLT,
                                           arith::MulFOp::create(b, rest, y),
                                           buildConstant(b, f64, 0));
  bool isRest = op.getMeaning() == Remainder;
  Value value = isRest ? rest : quotient;
  Value corrected =
      arith::AddFOp::create(b, value, isRest ? y : buildConstant(b, f64, -1));
  return convertFloats(
      b, arith::SelectOp::create(b, isTooLarge, corrected, value), result);
}

Value Element::buildFloat() {
  if (dividesWholly(op))
    return divideFloats();
  Type type = getComputeType(result);
  Value value = buildFormula(b, op, [&](unsigned position) {
    TensorValue tensor = op.getTensor(position);
    // A tensor of integers first takes the type of the result.
    return tensor && tensor.getType().getElementType().isInteger()
               ? convertFloats(b, get(position), type)
               : get(position, type);
  });
  return value ? convertFloats(b, value, result) : Value();
}

Value Element::buildInteger() {
  using arith::AddIOp, arith::MulIOp, arith::SubIOp;
  auto timesAlpha = [&](unsigned position) {
    Value value = get(position);
    return op.getArgument(2) ? MulIOp::create(b, value, get(2)) : value;
  };
  auto divide = [&] {
    Value divisor = get(1);
    return combine<arith::FloorDivSIOp, arith::DivUIOp>(get(0), divisor);
  };
  Value x = get(0);
  switch (op.getMeaning()) {
  case Add:
    return result.isInteger(1) ? maximum(x, timesAlpha(1))
                               : AddIOp::create(b, x, timesAlpha(1));
  case Sub:
    return SubIOp::create(b, x, timesAlpha(1));
  case Rsub: {
    Value subtracted = timesAlpha(0);
    return SubIOp::create(b, get(1), subtracted);
  }
  case Mul:
    return MulIOp::create(b, x, get(1));
  case Neg:
    return SubIOp::create(b, buildConstant(b, result, 0), x);
  case Abs:
    return result.isUnsignedInteger() ? x : math::AbsIOp::create(b, x);
  case Relu:
    return maximum(x, buildConstant(b, result, 0));
  case Round:
  case Ceil:
  case Trunc:
  case Floor:
    return op.getArgument(1) ? Value() : x;
  case Sign:
    x = minimum(x, buildConstant(b, result, 1));
    return result.isSignlessInteger() && !result.isInteger(1)
               ? maximum(x, buildConstant(b, result, -1))
               : x;
  case Pow:
    return getNumber(op, 1) == 2 ? MulIOp::create(b, x, x) : Value();
  case Div:
    if (getRounding(op) == "trunc")
      return combine<arith::DivSIOp, arith::DivUIOp>(x, get(1));
    return divide();
  case FloorDivide:
    return divide();
  case Remainder: {
    Value quotient = divide();
    return SubIOp::create(b, x, MulIOp::create(b, quotient, get(1)));
  }
  case And:
    return arith::AndIOp::create(b, x, get(1));
  case Or:
    return arith::OrIOp::create(b, x, get(1));
  case Xor:
    return arith::XOrIOp::create(b, x, get(1));
  case Not:
    return arith::XOrIOp::create(b, x, buildConstant(b, result, -1));
  case ShiftLeft:
  case ShiftRight:
    return shift();
  default:
    return {};
  }
}

Value Element::build() {
  Meaning meaning = op.getMeaning();
  if (meaning >= Equal && meaning <= AtLeast)
    return compare();
  if (meaning >= LogicalAnd && meaning <= LogicalNot)
    return combineTruths();
  auto choose = [&](unsigned condition, unsigned ifTrue, unsigned ifFalse) {
    std::array values = {get(condition, b.getI1Type()), get(ifTrue),
                         get(ifFalse)};
    return arith::SelectOp::create(b, values[0], values[1], values[2]);
  };
  switch (meaning) {
  case Convert:
    return get(0);
  case Assign:
    return get(1);
  case Bitcast:
    return b.createOrFold<arith::BitcastOp>(makeSignless(result),
                                            getOperand(op.getTensor(0)));
  case Where:
    return choose(0, 1, 2);
  case MaskedFill:
    return choose(1, 2, 0);
  case Minimum:
  case ClampAbove:
  case Maximum: {
    Value x = get(0);
    return meaning != Maximum ? minimum(x, get(1)) : maximum(x, get(1));
  }
  case Clamp: {
    Value x = get(0);
    x = op.getArgument(1) ? maximum(x, get(1)) : x;
    return op.getArgument(2) ? minimum(x, get(2)) : x;
  }
  default:
    return result.isFloat() ? buildFloat() : buildInteger();
  }
}

bool husk::sumsRowsPlainly(TorchOp op) {
  enum Argument : uint8_t { Mode = 4, Weights = 6, HasEnd, Padding };
  return getNumber(op, Mode, 0) == 0 && !op.getArgument(Weights) &&
         getNumber(op, HasEnd, 0) == 0 && getNumber(op, Padding, -1) == -1;
}

Value husk::buildElement(ImplicitLocOpBuilder &b, TorchOp op,
                         function_ref<Value(Value)> getOperand) {
  return Element{b, op, getOperand}.build();
}
