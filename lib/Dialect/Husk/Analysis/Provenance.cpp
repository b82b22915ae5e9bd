// What each tensor of a desugared function is computed from.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Provenance.h"

using namespace mlir;
using namespace husk;

void Origin::join(const Origin &other) {
  if (other.codeBits > codeBits) {
    codes = other.codes;
    codeBits = other.codeBits;
  }
  information = std::max(information, other.information);
  usesFloats |= other.usesFloats;
  usesCallArgument |= other.usesCallArgument;
  usesActivation |= other.usesActivation;
  usesTangent |= other.usesTangent;
  varies |= other.varies;
}

static Origin describeArgument(func::FuncOp function, BlockArgument argument) {
  auto has = [&](StringRef name) {
    return function.getArgAttr(argument.getArgNumber(), name) != nullptr;
  };
  bool isState = has(kStateAttr);
  Origin origin;
  origin.usesTangent = has(kTangentAttr);
  auto type = dyn_cast<husk::TensorType>(argument.getType());
  origin.varies = !type || !type.hasStaticShape() || origin.usesTangent ||
                  has(kActivationAttr);
  if (origin.varies)
    return origin;

  Type element = type.getElementType();
  origin.usesFloats = element.isFloat();
  origin.usesCallArgument = !isState;
  origin.usesActivation = !isState && element.isInteger(64);
  // A lone 64-bit integer is a counter, such as the length of a cache.
  bool isCounter = element.isInteger(64) && type.getNumElements() == 1;
  bool isNarrowFloat =
      element.isFloat() && element.getIntOrFloatBitWidth() <= 8;
  if ((element.isInteger() && !isCounter) || isNarrowFloat) {
    origin.codes = argument;
    origin.codeBits = type.getNumElements() * element.getIntOrFloatBitWidth();
    origin.information = origin.codeBits;
  }
  return origin;
}

/// What is left in `result` of the `information` in the operands of `op`.
static int64_t getInformation(TorchOp op, husk::TensorType result,
                              int64_t information) {
  int64_t size = result.getNumElements();
  TensorValue source = op.getTensor(0);
  // A view of a part has its share.
  if (source && !op.getAliases().empty() &&
      source.getType().getElementType() == result.getElementType() &&
      size < source.getType().getNumElements())
    return static_cast<int64_t>(static_cast<double>(information) * size /
                                source.getType().getNumElements());
  Type element = result.getElementType();
  return element.isIntOrFloat()
             ? std::min(information, size * element.getIntOrFloatBitWidth())
             : information;
}

Provenance::Provenance(func::FuncOp function, const Aliasing &aliasing)
    : aliasing(aliasing) {
  for (BlockArgument argument : function.getArguments())
    computed[argument] = describeArgument(function, argument);

  for (TorchOp op : listCalls(function.front())) {
    Origin origin;
    origin.varies = op.getOrdered();
    origin.usesActivation = op.is(Operator::Primitive);
    int64_t total = 0;
    for (Value operand : op.getOperands()) {
      origin.join(get(operand));
      total += get(operand).information;
    }
    for (husk::TensorType type :
         llvm::map_range(op.getResultTypes(), llvm::CastTo<husk::TensorType>))
      origin.varies |= !type.hasStaticShape();
    if (op.getSchema() == aten::Cat || op.getSchema() == aten::Stack)
      origin.information = total;
    for (Value result : op.getResults()) {
      Origin &own = computed[result] = origin;
      if (!own.varies)
        own.information = getInformation(
            op, cast<husk::TensorType>(result.getType()), own.information);
    }
    for (int64_t number : op.getWrites()) {
      // Pieces that are copied into a tensor add up.
      Origin &stored = written[aliasing.getStorage(op.getOperand(number))];
      if (op.getSchema() == aten::CopyTo && op.getTensor(1))
        origin.information =
            stored.information + get(op.getTensor(1)).information;
      stored.join(origin);
    }
  }
}

Origin Provenance::get(Value value) const {
  Origin unknown;
  unknown.varies = true;
  Origin origin = computed.lookup_or(value, unknown);
  origin.join(written.lookup(aliasing.getStorage(value)));
  return origin;
}
