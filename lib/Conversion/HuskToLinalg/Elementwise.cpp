// Converts the operators that compute each element on its own.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Call.h"
#include "husk/Dialect/Husk/IR/Formulas.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using namespace husk;
using arith::CmpFPredicate, arith::CmpIPredicate;
using enum Meaning;

Value Call::getScalar(OpFoldResult argument, Type element) {
  auto value = dyn_cast<Value>(argument);
  value = value ? lookup(value)
                : arith::ConstantOp::create(
                      b, cast<TypedAttr>(cast<Attribute>(argument)));
  return b.convert(value, value.getType(), element);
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
    TensorValue tensor = op.getTensor(position);
    if (!tensor)
      return call.getScalar(op.getArgument(position), type);
    Value element =
        elements[llvm::find(tensors, call.lookup(tensor)) - tensors.begin()];
    return b.convert(element, tensor.getType().getElementType(), type);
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
  Value buildFloat();
  Value buildInteger();

  Call &call;
  ArrayRef<Value> tensors;
  ValueRange elements;
  LinalgBuilder &b = call.b;
  TorchOp op = call.op;
  Type result = call.getType().getElementType();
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
  return b.convert(holds, b.getI1Type(), result);
}

/// In PyTorch a shift by the width or more takes all bits out.
Value Element::shift() {
  Value x = get(0),
        last = b.constant(result, result.getIntOrFloatBitWidth() - 1);
  Value asked = get(1), bits = arith::MinUIOp::create(b, asked, last);
  if (op.getMeaning() == ShiftRight && !result.isUnsignedInteger())
    return arith::ShRSIOp::create(b, x, bits);
  Value shifted = op.getMeaning() == ShiftLeft
                      ? Value(arith::ShLIOp::create(b, x, bits))
                      : arith::ShRUIOp::create(b, x, bits);
  Value fits = arith::CmpIOp::create(b, CmpIPredicate::eq, asked, bits);
  return arith::SelectOp::create(b, fits, shifted, b.constant(result, 0));
}

Value Element::buildFloat() {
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
    return SubIOp::create(b, b.constant(result, 0), x);
  case Abs:
    return result.isUnsignedInteger() ? x : math::AbsIOp::create(b, x);
  case Relu:
    return maximum(x, b.constant(result, 0));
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
    return arith::XOrIOp::create(b, x, b.constant(result, -1));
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
    return b.createOrFold<arith::BitcastOp>(elements.back().getType(),
                                            elements[0]);
  case Where:
    return choose(0, 1, 2);
  case MaskedFill:
    return choose(1, 2, 0);
  case Minimum:
  case Maximum: {
    Value x = get(0);
    return meaning == Minimum ? minimum(x, get(1)) : maximum(x, get(1));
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

static Value convertArange(Call &call) {
  LinalgBuilder &b = call.b;
  Type result = call.getType().getElementType();
  Type wide = result.isFloat() ? Type(b.getF64Type()) : b.getI64Type();
  StringRef overload = call.op.getSchema().split('.').second;
  std::array<OpFoldResult, 3> range = {
      b.getI64IntegerAttr(0), call.op.getArgument(0), b.getI64IntegerAttr(1)};
  if (!overload.empty())
    range = {call.op.getArgument(0), call.op.getArgument(1), range[2]};
  if (overload == "start_step" && call.op.getArgument(2))
    range[2] = call.op.getArgument(2);
  auto [start, end, step] =
      std::tuple(call.getScalar(range[0], wide), call.getScalar(range[1], wide),
                 call.getScalar(range[2], wide));
  OpFoldResult count = b.getIndexAttr(call.getType().getShape()[0]);
  if (!call.getType().hasStaticShape()) {
    if (result.isFloat())
      return {};
    count = b.toIndex(b.createOrFold<arith::CeilDivSIOp>(
        b.createOrFold<arith::SubIOp>(end, start), step));
  }
  return b.generate({count}, result, {}, [&](ValueRange) {
    Value position = b.convert(
        arith::IndexCastOp::create(b, b.getI64Type(), b.getPositions(1)[0]),
        b.getI64Type(), wide);
    Value value = result.isFloat()
                      ? Value(arith::AddFOp::create(
                            b, start, arith::MulFOp::create(b, position, step)))
                      : arith::AddIOp::create(
                            b, start, arith::MulIOp::create(b, position, step));
    return b.convert(value, wide, result);
  });
}

/// Such an operator takes a tensor to imitate, a list of sizes, both or
/// neither, and then any value.
static Value convertFull(Call &call) {
  TorchOp op = call.op;
  unsigned next = op.getTensor(0) ? 1 : 0;
  Sizes sizes;
  if (isa_and_present<ArrayAttr>(
          dyn_cast_if_present<Attribute>(op.getArgument(next))))
    sizes = call.getSizes(next++);
  else if (op.getTensor(0))
    sizes = call.b.getSizes(call.getTensor(0));
  Type result = call.getType().getElementType();
  return call.b.fill(sizes,
                     op.getMeaning() == Full
                         ? call.getScalar(op.getArgument(next), result)
                         : call.b.constant(result, op.getMeaning() == Ones));
}

Value husk::convertElementwise(Call &call) {
  Meaning meaning = call.op.getMeaning();
  if (meaning == Arange)
    return convertArange(call);
  if (meaning >= Full && meaning <= Zeros)
    return convertFull(call);
  Type result = call.getType().getElementType();
  if (meaning < Add || meaning > Bitcast ||
      (meaning == Bitcast && call.getElement(0).getIntOrFloatBitWidth() !=
                                 result.getIntOrFloatBitWidth()))
    return {};
  SetVector<Value> tensors;
  for (Value operand : call.operands)
    if (isa<RankedTensorType>(operand.getType()))
      tensors.insert(operand);
  bool isKnown = true;
  Value mapped =
      call.b.map(result, tensors.getArrayRef(), [&](ValueRange elements) {
        Value element = Element{call, tensors.getArrayRef(), elements}.build();
        isKnown = static_cast<bool>(element);
        return isKnown ? element : elements.back();
      });
  return isKnown ? mapped : Value();
}
