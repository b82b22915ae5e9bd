// Converts the operators that compute each element on its own.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Call.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using namespace husk;
using enum Meaning;

Value Call::getScalar(OpFoldResult argument, Type element) {
  auto value = dyn_cast<Value>(argument);
  value = value ? lookup(value)
                : arith::ConstantOp::create(
                      b, cast<TypedAttr>(cast<Attribute>(argument)));
  return b.convert(value, value.getType(), element);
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

/// A view as a type of another width. The low bytes come first.
static Value convertRegrouping(Call &call) {
  LinalgBuilder &b = call.b;
  husk::TensorType type = call.getType();
  Type result = makeSignless(type.getElementType());
  int64_t own = call.getElement(0).getIntOrFloatBitWidth(),
          wanted = result.getIntOrFloatBitWidth();
  if (!type.hasStaticShape() || own == 1 || wanted == 1)
    return {};
  Type wide = b.getIntegerType(std::max(own, wanted));
  return b.generate(
      getAsIndexOpFoldResult(b.getContext(), type.getShape()), result, {},
      [&](ValueRange) {
        SmallVector<Value> at = b.getPositions(type.getRank());
        Value first = arith::MulIOp::create(b, at.back(), b.index(wanted)),
              bits = b.constant(wide, 0);
        for (int64_t offset = 0; offset < wanted; offset += own) {
          at.back() = arith::DivUIOp::create(
              b, arith::AddIOp::create(b, first, b.index(offset)),
              b.index(own));
          Value piece = b.createOrFold<arith::BitcastOp>(
              b.getIntegerType(own),
              tensor::ExtractOp::create(b, call.getTensor(0), at));
          piece = own < wanted ? arith::ExtUIOp::create(b, wide, piece) : piece;
          bits = arith::OrIOp::create(
              b, bits,
              arith::ShLIOp::create(
                  b, piece, b.constant(wide, static_cast<double>(offset))));
        }
        if (own > wanted) {
          Value shift = arith::IndexCastOp::create(
              b, wide, arith::RemUIOp::create(b, first, b.index(own)));
          bits =
              arith::TruncIOp::create(b, b.getIntegerType(wanted),
                                      arith::ShRUIOp::create(b, bits, shift));
        }
        return b.createOrFold<arith::BitcastOp>(result, bits);
      });
}

Value husk::convertElementwise(Call &call) {
  Meaning meaning = call.op.getMeaning();
  if (meaning == Arange)
    return convertArange(call);
  if (meaning >= Full && meaning <= Zeros)
    return convertFull(call);
  Type result = call.getType().getElementType();
  if (meaning < Add || meaning > Bitcast)
    return {};
  if (meaning == Bitcast && call.getElement(0).getIntOrFloatBitWidth() !=
                                result.getIntOrFloatBitWidth())
    return convertRegrouping(call);
  SetVector<Value> tensors;
  for (Value operand : call.operands)
    if (isa<RankedTensorType>(operand.getType()))
      tensors.insert(operand);
  bool isKnown = true;
  Value mapped =
      call.b.map(result, tensors.getArrayRef(), [&](ValueRange elements) {
        Value element = buildElement(call.b, call.op, [&](Value operand) {
          Value own = call.lookup(operand);
          const Value *found = llvm::find(tensors, own);
          return found == tensors.end() ? own
                                        : elements[found - tensors.begin()];
        });
        isKnown = static_cast<bool>(element);
        return isKnown ? element : elements.back();
      });
  return isKnown ? mapped : Value();
}
