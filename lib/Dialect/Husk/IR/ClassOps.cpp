// Verifiers of classes, their members, and instances.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Verification.h"
#include "husk/Dialect/Husk/IR/Lookup.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "llvm/ADT/StringMap.h"

using namespace mlir;
using namespace husk;

Member ClassOp::findOwnMember(StringRef name) {
  for (Member member : getMembers().getOps<Member>())
    if (member.getMemberName() == name)
      return member;
  return {};
}

LogicalResult ClassOp::verify() {
  llvm::StringMap<Location> seen;
  for (Operation &op : getMembers().getOps()) {
    auto member = dyn_cast<Member>(op);
    if (!member)
      return op.emitOpError("cannot be a member of a class");
    auto [first, isNew] = seen.try_emplace(member.getMemberName(), op.getLoc());
    if (!isNew)
      return (op.emitOpError("defines \"")
              << member.getMemberName() << "\" a second time")
                 .attachNote(first->second)
             << "first defined here";
  }
  return success();
}

LogicalResult ClassOp::verifySymbolUses(SymbolTableCollection &symbols) {
  ClassHierarchy hierarchy(symbols.getSymbolTable((*this)->getParentOp()));
  return failure(hierarchy.getOrder(*this).empty());
}

/// Checks that `value` is a literal or names an instance.
static LogicalResult verifyHeld(Operation *op, SymbolTableCollection &symbols,
                                Attribute value) {
  return success(isa<LiteralAttr>(value) ||
                 lookupOrComplain<InstanceOp>(op, symbols, value,
                                              "an instance or a literal"));
}

static LogicalResult verifyCases(Operation *op, SymbolTableCollection &symbols,
                                 ArrayAttr cases) {
  return success(!cases || llvm::all_of(cases, [&](Attribute name) {
    return lookupOrComplain<FunctionOpInterface>(op, symbols, name,
                                                 "a function");
  }));
}

LogicalResult AttributeOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyHeld(*this, symbols, getValue());
}

LogicalResult MethodOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyCases(*this, symbols, getCases());
}

LogicalResult
CachedPropertyOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyCases(*this, symbols, getCases());
}

static LogicalResult verifyAccessors(auto op, SymbolTableCollection &symbols) {
  return success(succeeded(verifyCases(op, symbols, op.getGetterAttr())) &&
                 succeeded(verifyCases(op, symbols, op.getSetterAttr())) &&
                 succeeded(verifyCases(op, symbols, op.getDeleterAttr())));
}

LogicalResult PropertyOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyAccessors(*this, symbols);
}

LogicalResult DescriptorOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyAccessors(*this, symbols);
}

LogicalResult HandlersOp::verifySymbolUses(SymbolTableCollection &symbols) {
  for (NamedAttribute entry : getTable()) {
    auto cases = dyn_cast<ArrayAttr>(entry.getValue());
    if (!cases)
      return emitOpError("needs a list of functions for ") << entry.getName();
    if (failed(verifyCases(*this, symbols, cases)))
      return failure();
  }
  return success();
}

LogicalResult InstanceOp::verify() {
  auto object = dyn_cast<ObjectType>(getType());
  if (object && object.getCls() != getClsAttr())
    return emitOpError("is of class ")
           << getClsAttr() << " but has the type " << object;
  return verifyKeys(*this, getKeys(), getValues());
}

LogicalResult InstanceOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return success(
      lookupOrComplain<ClassOp>(*this, symbols, getClsAttr(), "a class") &&
      llvm::all_of(getValues(), [&](Attribute value) {
        return succeeded(verifyHeld(*this, symbols, value));
      }));
}
