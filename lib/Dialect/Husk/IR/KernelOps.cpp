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

LogicalResult MapLaunchOp::verifySymbolUses(SymbolTableCollection &symbols) {
  size_t leading = getOutput().getType().getRank() - 1;
  if (failed(verifyCallee(*this, symbols, getKernel(),
                          2 + leading + getNumOperands() * (leading + 1),
                          "kernel")))
    return failure();
  return verifyViews(*this, getInputs(), getOffsets(), getViews());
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
  return verifyCallee(*this, symbols, getKernel(),
                      getScalars().size() + getInputs().size() +
                          getOutputs().size() + getCounts(),
                      "kernel");
}

LogicalResult CheckedCallOp::verify() {
  if (getLimits().size() + 1 != getCallees().size() ||
      !llvm::is_sorted(getLimits()))
    return emitOpError(
        "needs ascending limits for all its callees but the last");
  if (getIndices().size() != getTargets().size() ||
      getDims().size() != getTargets().size())
    return emitOpError("needs indices and a dimension for each target");
  if (!getKernel() &&
      (getWeights().size() != 1 ||
       !isa<PackedType>(getWeights()[0].getType()) || getNumResults() != 1 ||
       getInput().getType().getRank() == 0))
    return emitOpError("needs the name of its kernel, or else one weight, one "
                       "result and an input with rows");
  return success();
}

LogicalResult CheckedCallOp::verifySymbolUses(SymbolTableCollection &symbols) {
  for (Attribute callee : getCallees())
    if (callee != getUnfusedAttr() &&
        failed(verifyCallee(*this, symbols, callee,
                            getNumOperands() - getSources().size(),
                            "function")))
      return failure();
  if (!getUnfused())
    return success();
  return verifyCallee(*this, symbols, getUnfusedAttr(),
                      getNumOperands() - getWeights().size(), "function");
}
