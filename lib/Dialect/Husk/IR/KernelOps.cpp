// Verifiers of the ops that run generated kernels.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Verification.h"
#include "mlir/Interfaces/FunctionInterfaces.h"

using namespace mlir;
using namespace husk;

/// Checks that `reference` names a function of `count` arguments.
static LogicalResult verifyCallee(Operation *op, SymbolTableCollection &symbols,
                                  Attribute reference, size_t count,
                                  StringRef what) {
  auto callee = cast_if_present<FunctionOpInterface>(
      lookupOrComplain<FunctionOpInterface>(op, symbols, reference,
                                            "a function"));
  if (!callee)
    return failure();
  if (callee.getNumArguments() != count)
    return op->emitOpError("passes ")
           << count << " arguments to a " << what << " that takes "
           << callee.getNumArguments();
  return success();
}

LogicalResult AllocOp::verify() {
  size_t dynamic = llvm::count_if(getType().getShape(), ShapedType::isDynamic);
  if (dynamic != getDynamicSizes().size())
    return emitOpError("needs ")
           << dynamic << " sizes, but has " << getDynamicSizes().size();
  StringRef device = getType().getDevice();
  if (!getType().isContiguous() || (device != "cpu" && !isGPU(device)))
    return emitOpError("makes contiguous CPU or CUDA tensors, not ")
           << getType();
  return success();
}

LogicalResult LaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  // The two ends of a piece take the place of `tasks` and `grain`.
  return verifyCallee(*this, symbols, getKernel(), getNumOperands(), "kernel");
}

/// Checks that the runtime can find each of `views` within its input.
static LogicalResult verifyViews(Operation *op, ValueRange inputs,
                                 ArrayRef<int64_t> offsets, TypeRange views) {
  if (offsets.size() != inputs.size() || views.size() != inputs.size())
    return op->emitOpError("needs an offset and a view for each input");
  for (auto [input, offset, type] : llvm::zip(inputs, offsets, views)) {
    auto base = cast<husk::TensorType>(input.getType());
    auto view = dyn_cast<husk::TensorType>(type);
    if (!view || view.getElementType() != base.getElementType())
      return op->emitOpError("can't view ") << base << " as " << type;
    if (offset == -1)
      continue;
    SmallVector<int64_t> strides = view.computeStrides();
    bool fits = offset >= 0 && base.hasStaticShape() && view.hasStaticShape() &&
                llvm::all_of(strides, [](int64_t step) { return step >= 0; });
    int64_t last = offset;
    for (auto [size, stride] : llvm::zip(view.getShape(), strides))
      last += fits ? (size - 1) * stride : 0;
    if (!fits || last >= base.getNumElements())
      return op->emitOpError("can't find ")
             << view << " at " << offset << " in " << base;
  }
  return success();
}

LogicalResult MapOp::verifySymbolUses(SymbolTableCollection &symbols) {
  if (failed(verifyCallee(*this, symbols, getBodyAttr(), getNumOperands(),
                          "function")))
    return failure();
  auto body = symbols.lookupNearestSymbolFrom<FunctionOpInterface>(
      *this, getBodyAttr());
  if (body.getResultTypes() != ArrayRef<Type>(getType()))
    return emitOpError("needs a body that gives ") << getType();
  return verifyViews(*this, getInputs(), getOffsets(), body.getArgumentTypes());
}

LogicalResult MapLaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  size_t leading = getOutput().getType().getRank() - 1;
  if (failed(verifyCallee(*this, symbols, getKernel(),
                          2 + leading + getNumOperands() * (leading + 1),
                          "kernel")))
    return failure();
  return verifyViews(*this, getInputs(), getOffsets(),
                     llvm::to_vector(getViews().getAsValueRange<TypeAttr>()));
}

LogicalResult LaunchOp::verify() {
  if (getWithNext() && !isa_and_present<LaunchOp>((*this)->getNextNode()))
    return emitOpError("has 'with_next', but no launch follows it");
  return success();
}

LogicalResult GPULaunchOp::verify() {
  StringRef first;
  for (Value operand : llvm::concat<Value>(getInputs(), getOutputs())) {
    auto tensor = dyn_cast<husk::TensorType>(operand.getType());
    StringRef device = tensor ? tensor.getDevice()
                              : cast<PackedType>(operand.getType()).getDevice();
    first = first.empty() ? device : first;
    if (!isGPU(device) || device != first)
      return emitOpError("needs all its tensors on one GPU, but has ")
             << operand.getType();
  }
  return success();
}

LogicalResult GPULaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyCallee(
      *this, symbols, getKernel(),
      getScalars().size() + getInputs().size() + getOutputs().size(), "kernel");
}

LogicalResult CheckedCallOp::verify() {
  if (getLimits().size() + 1 != getCallees().size() ||
      !llvm::is_sorted(getLimits()))
    return emitOpError(
        "needs ascending limits for all its callees but the last");
  if (getInput().getType().getRank() == 0)
    return emitOpError("needs an input that has a first size");
  return success();
}

LogicalResult CheckedCallOp::verifySymbolUses(SymbolTableCollection &symbols) {
  for (Attribute callee : getCallees())
    if (failed(verifyCallee(*this, symbols, callee,
                            getNumOperands() - getSources().size(),
                            "function")))
      return failure();
  if (!getUnfused())
    return success();
  return verifyCallee(*this, symbols, getUnfusedAttr(), getNumOperands() - 1,
                      "function");
}
