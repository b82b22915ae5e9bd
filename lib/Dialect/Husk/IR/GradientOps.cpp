// Verifies the ops that mark a backward pass.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace husk;

LogicalResult TangentsOp::verify() {
  if (getNumResults() != getNumOperands())
    return emitOpError("has ") << getNumOperands() << " outputs, but "
                               << getNumResults() << " results";
  for (auto [given, made] : llvm::zip(getOperandTypes(), getResultTypes())) {
    auto output = cast<husk::TensorType>(given);
    auto tangent = cast<husk::TensorType>(made);
    if (failed(verifyCompatibleShape(output.getShape(), tangent.getShape())) ||
        tangent != output.getDense(tangent.getShape(), output.getElementType()))
      return emitOpError("must give ")
             << output.getDense(output.getShape(), output.getElementType())
             << ", not " << tangent;
  }
  return success();
}
