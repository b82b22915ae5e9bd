// Verifiers, effects and accessors of the ops on plain tensors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/HuskOps.h"

using namespace mlir;
using namespace husk;

static size_t countOperands(ArrayRef<Attribute> arguments) {
  size_t count = 0;
  for (Attribute argument : arguments) {
    auto list = dyn_cast<ArrayAttr>(argument);
    count += list ? countOperands(list.getValue()) : isa<OperandAttr>(argument);
  }
  return count;
}

static bool isNone(Attribute argument) {
  auto type = dyn_cast<TypeAttr>(argument);
  return type && isa<NoneType>(type.getValue());
}

OpFoldResult TorchOp::getArgument(unsigned position) {
  ArrayRef<Attribute> arguments = getArguments().getValue();
  if (position >= arguments.size())
    return {};
  Attribute argument = arguments[position];
  if (isa<OperandAttr>(argument))
    return getOperand(countOperands(arguments.take_front(position)));
  return isNone(argument) ? OpFoldResult() : argument;
}

SmallVector<OpFoldResult> TorchOp::getList(unsigned position) {
  OpFoldResult argument = getArgument(position);
  auto list =
      dyn_cast_if_present<ArrayAttr>(dyn_cast_if_present<Attribute>(argument));
  if (!list)
    return SmallVector<OpFoldResult>(argument ? 1 : 0, argument);
  size_t next = countOperands(getArguments().getValue().take_front(position));
  return llvm::map_to_vector(list, [&](Attribute element) -> OpFoldResult {
    if (isa<OperandAttr>(element))
      return getOperand(next++);
    return isNone(element) ? OpFoldResult() : element;
  });
}

TensorValue TorchOp::getTensor(unsigned position) {
  return dyn_cast_if_present<TensorValue>(
      dyn_cast_if_present<Value>(getArgument(position)));
}

bool TorchOp::checksValues() {
  StringRef name = getOperatorName();
  // Random ops check their parameters, and assertions return nothing.
  if (!isKnown() || getOrdered())
    return true;
  name = name.split("::").second.trim('_');
  if (llvm::is_contained<StringRef>(
          {"div", "floor_divide", "remainder", "fmod"}, name)) {
    TensorValue divisor = getTensor(1);
    return divisor && divisor.getType().getElementType().isInteger();
  }
  return mayRefuseValues(name);
}

static bool isValidArgument(Attribute argument) {
  if (auto list = dyn_cast<ArrayAttr>(argument))
    return llvm::all_of(list, isValidArgument);
  if (auto complex = dyn_cast<DenseF64ArrayAttr>(argument))
    return complex.size() == 2;
  if (auto integer = dyn_cast<IntegerAttr>(argument))
    return isa<BoolAttr>(integer) || integer.getType().isSignlessInteger(64);
  return isa<OperandAttr, FloatAttr, StringAttr, TypeAttr, DeviceAttr>(
      argument);
}

LogicalResult TorchOp::verify() {
  if (!getSchema().contains("::"))
    return emitOpError("needs a name such as \"aten::add.Tensor\", not ")
           << getSchemaAttr();
  for (Attribute argument : getArguments())
    if (!isValidArgument(argument))
      return emitOpError("cannot pass ") << argument << " to an operator";
  if (size_t places = countOperands(getArguments().getValue());
      places != getNumOperands())
    return emitOpError("has ")
           << getNumOperands() << " operands but places for " << places;
  for (ArrayRef<int64_t> numbers : {getAliases(), getWrites()})
    for (int64_t number : numbers)
      if (number < 0 || number >= getNumOperands() ||
          !isa<husk::TensorType>(getOperand(number).getType()))
        return emitOpError("aliases or writes operand ")
               << number << ", which is not a tensor operand";
  return success();
}

void TorchOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  for (OpOperand &operand : getOperation()->getOpOperands())
    if (isa<husk::TensorType>(operand.get().getType()))
      effects.emplace_back(MemoryEffects::Read::get(), &operand);
  for (int64_t number : getWrites())
    effects.emplace_back(MemoryEffects::Write::get(),
                         &getOperation()->getOpOperand(number));
  // Even a view is a new tensor, whose identity and metadata are its own.
  for (OpResult result : getResults())
    effects.emplace_back(MemoryEffects::Allocate::get(), result);
  if (getOrdered())
    effects.emplace_back(MemoryEffects::Write::get());
}

LogicalResult ItemOp::verify() {
  husk::TensorType type = getTensor().getType();
  if (llvm::any_of(type.getShape(), [](int64_t size) {
        return ShapedType::isStatic(size) && size != 1;
      }))
    return emitOpError("takes a tensor of one element, not ") << type;
  Type element = type.getElementType();
  if (getType().isFloat() ? !element.isFloat() : !element.isInteger())
    return emitOpError("can't give ") << getType() << " for " << element;
  return success();
}

LogicalResult ExtentOp::verify() {
  int64_t rank = getTensor().getType().getRank();
  if (getDim() >= static_cast<uint64_t>(rank))
    return emitOpError("reads dimension ")
           << getDimAttr().getInt() << " of a tensor of rank " << rank;
  return success();
}
