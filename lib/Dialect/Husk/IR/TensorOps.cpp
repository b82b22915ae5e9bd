// Verifiers, effects and accessors of the ops on plain tensors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Verification.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/FunctionInterfaces.h"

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

OpFoldResult TorchOp::getArgument(unsigned position) {
  ArrayRef<Attribute> arguments = getArguments().getValue();
  if (position >= arguments.size())
    return {};
  Attribute argument = arguments[position];
  if (isa<OperandAttr>(argument))
    return getOperand(countOperands(arguments.take_front(position)));
  auto type = dyn_cast<TypeAttr>(argument);
  return type && isa<NoneType>(type.getValue()) ? OpFoldResult() : argument;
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
  return llvm::any_of(std::array{"index", "embedding", "gather", "scatter",
                                 "take", "put", "loss", "entropy", "unpool",
                                 "bincount", "histc", "repeat_interleave",
                                 "linalg", "cholesky"},
                      [&](StringRef part) { return name.contains(part); });
}

static bool isValidArgument(Attribute argument) {
  if (auto list = dyn_cast<ArrayAttr>(argument))
    return llvm::all_of(list, isValidArgument);
  if (auto complex = dyn_cast<DenseF64ArrayAttr>(argument))
    return complex.size() == 2;
  if (auto integer = dyn_cast<IntegerAttr>(argument))
    return isa<BoolAttr>(integer) || integer.getType().isSignlessInteger(64);
  return isa<OperandAttr, FloatAttr, StringAttr, TypeAttr>(argument);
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

void PackOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  // Like a guard, it can make the program stop.
  if (getObstacle())
    effects.emplace_back(MemoryEffects::Write::get());
}

LogicalResult PackOp::verify() {
  if (getObstacle() && (getLayout() || !use_empty()))
    return emitOpError("has an obstacle, so it can have no layout and no use");
  llvm::SmallDenseSet<StringRef> seen;
  for (StringRef name : getPlanes().getAsValueRange<StringAttr>())
    if (!llvm::is_contained(kPlaneNames, std::string_view(name)) ||
        !seen.insert(name).second)
      return emitOpError("may list each of \"scale\", \"zero\" and \"offset\" "
                         "once, but lists ")
             << getPlanes();
  return success();
}

LogicalResult PackOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto recipe = cast_if_present<FunctionOpInterface>(
      lookupOrComplain<FunctionOpInterface>(*this, symbols, getRecipeAttr(),
                                            "a function"));
  if (!recipe ||
      (getUnfused() && !lookupOrComplain<FunctionOpInterface>(
                           *this, symbols, getUnfusedAttr(), "a function")))
    return failure();
  if (TypeRange(recipe.getArgumentTypes()) != getSources().getTypes())
    return emitOpError("has sources that its recipe does not take");
  if (recipe.getNumResults() != getPlanes().size() + 1)
    return emitOpError("needs a recipe that returns the codes and ")
           << getPlanes().size() << " planes";
  int64_t size = getType().getRows() * getType().getColumns();
  for (Type type : recipe.getResultTypes()) {
    auto tensor = dyn_cast<husk::TensorType>(type);
    if (!tensor || !tensor.hasStaticShape() || tensor.getNumElements() != size)
      return emitOpError("needs tensors of ")
             << size << " elements from its recipe, but gets " << type;
  }
  return success();
}

/// Checks that the result of `op` is contiguous, with this shape and type, and
/// that all is on the weight's device.
static LogicalResult verifyResult(Operation *op, ArrayRef<int64_t> shape,
                                  Type element) {
  auto type = cast<husk::TensorType>(op->getResult(0).getType());
  StringRef device = cast<PackedType>(op->getOperand(1).getType()).getDevice();
  if (failed(verifyCompatibleShape(shape, type.getShape())) ||
      type != husk::TensorType::get(type.getShape(), element, device))
    return op->emitOpError("must give ")
           << husk::TensorType::get(shape, element, device) << ", not " << type;
  for (Type operand : op->getOperandTypes())
    if (auto tensor = dyn_cast<husk::TensorType>(operand);
        tensor && tensor.getDevice() != device)
      return op->emitOpError("has its weight on ")
             << device << ", but an operand on " << tensor.getDevice();
  return success();
}

LogicalResult DequantRowsOp::verify() {
  husk::TensorType indices = getIndices().getType();
  if (!indices.getElementType().isSignlessInteger(64))
    return emitOpError("takes i64 indices, not ") << indices.getElementType();
  Type element = getType().getElementType();
  if (!isActivationType(element))
    return emitOpError("gives f32, bf16 or f16, not ") << element;
  SmallVector<int64_t> shape(indices.getShape());
  shape.push_back(getWeight().getType().getColumns());
  return verifyResult(*this, shape, element);
}

LogicalResult DequantMatmulOp::verify() {
  husk::TensorType input = getInput().getType();
  PackedType weight = getWeight().getType();
  Type element = input.getElementType();
  if (element.isSignlessInteger(8)) {
    auto pack = getWeight().getDefiningOp<PackOp>();
    if (getBias() || (pack && !pack.getPlanes().empty()))
      return emitOpError("takes neither a bias nor planes with an i8 input");
    element = IntegerType::get(getContext(), 32);
  } else if (!isActivationType(element)) {
    return emitOpError("takes f32, bf16, f16 or i8 activations, not ")
           << element;
  }
  int64_t inputs = weight.getColumns(), outputs = weight.getRows();
  if (getTransposed()) {
    if (getBias() || getActivation() || element.isInteger())
      return emitOpError("is transposed, and so takes floats, and neither a "
                         "bias nor an activation");
    std::swap(inputs, outputs);
  }
  if (input.getRank() == 0 ||
      failed(verifyCompatibleDims({input.getShape().back(), inputs})))
    return emitOpError("needs an input whose last size is ")
           << inputs << ", but has " << input;

  SmallVector<int64_t> shape(input.getShape());
  shape.back() = outputs;
  if (failed(verifyResult(*this, shape, element)))
    return failure();
  bool hasEpilogue = input.getDevice() == "cpu" && !element.isInteger();
  if (getActivation() && !hasEpilogue)
    return emitOpError("takes an activation only for floats on the CPU");
  if (TensorValue bias = getBias();
      bias && !(hasEpilogue && bias.getType() == getType()))
    if (bias.getType().getElementType() != element ||
        bias.getType().getShape() != ArrayRef(weight.getRows()))
      return emitOpError("needs a bias of ")
             << weight.getRows() << " x " << element << ", but has "
             << bias.getType();
  return success();
}
