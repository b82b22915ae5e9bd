// Verifiers of the ops on Python objects.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Verification.h"
#include "husk/Dialect/Husk/IR/Lookup.h"

using namespace mlir;
using namespace husk;

LogicalResult InputOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto instance = cast_if_present<InstanceOp>(lookupOrComplain<InstanceOp>(
      *this, symbols, getInstanceAttr(), "an instance"));
  if (!instance)
    return failure();
  if (instance.getType() != getType())
    return emitOpError("has the type ")
           << getType() << " but its instance has " << instance.getType();
  return success();
}

LogicalResult NewOp::verify() {
  if (bool(getData()) != bool(getType().getTensor()))
    return emitOpError("takes data if and only if it creates a tensor");
  if (getWrapper() && !getData())
    return emitOpError("needs data to give the wrapper its sizes");
  return success();
}

LogicalResult NewOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return success(lookupOrComplain<ClassOp>(*this, symbols, getType().getCls(),
                                           "a class") != nullptr);
}

LogicalResult DataOp::verify() {
  if (getObject().getType().getTensor() != getType())
    return emitOpError("must give the tensor type of its operand, not ")
           << getType();
  return success();
}

static LogicalResult verifyAccess(AttributeAccess op, bool isWrite = false) {
  int onClass = int(op.getSpecial()) + int(bool(op.getSuperOfAttr()));
  if (onClass + int(op.getGeneric()) > 1)
    return op.emitOpError("takes at most one of generic, special and super");
  if (onClass && isWrite)
    return op.emitOpError("cannot be special or super; call the hook instead");
  return success();
}

LogicalResult GetAttrOp::verify() { return verifyAccess(*this); }
LogicalResult CallMethodOp::verify() { return verifyAccess(*this); }
LogicalResult SetAttrOp::verify() {
  return verifyAccess(*this, /*isWrite=*/true);
}
LogicalResult DelAttrOp::verify() {
  return verifyAccess(*this, /*isWrite=*/true);
}

LogicalResult HasAttrOp::verify() {
  if (getNumResults() != 1 || !getType(0).isSignlessInteger(1))
    return emitOpError("must give one i1");
  return verifyAccess(*this);
}

LogicalResult TryOp::verifyRegions() {
  Type literal = LiteralType::get(getContext());
  if (getBody().getNumArguments() != 0 ||
      getHandler().getArgumentTypes() != TypeRange(literal))
    return emitOpError(
        "needs a body without arguments, and a handler that takes a literal");
  for (Region *region : getRegions()) {
    auto yield = dyn_cast<YieldOp>(region->front().getTerminator());
    if (!yield || !conforms(yield.getOperandTypes(), getResultTypes()))
      return emitOpError("needs regions that yield (")
             << getResultTypes() << ")";
  }
  return success();
}
