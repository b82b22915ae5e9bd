// Verifiers of guards, rebuilt objects and write-backs.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Verification.h"

using namespace mlir;
using namespace husk;

/// Checks that the caller can find each of `values` that is not null.
static LogicalResult verifyValues(Operation *op, SymbolTableCollection &symbols,
                                  ArrayRef<Attribute> values) {
  return success(llvm::all_of(values, [&](Attribute value) {
    return !value || isa<LiteralAttr, ResultAttr>(value) ||
           (isa<UnitAttr>(value) && isa<GuardOp>(op)) ||
           lookupOrComplain<GuardOp, RebuildOp>(op, symbols, value,
                                                "a guarded or rebuilt object");
  }));
}

LogicalResult GuardOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return success(
      succeeded(verifyKeys(*this, getKeys(), getValues())) &&
      succeeded(verifyValues(*this, symbols, getClsAttr())) &&
      succeeded(verifyValues(*this, symbols, getValues().getValue())));
}

LogicalResult RebuildOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return verifyValues(*this, symbols, {getClsAttr(), getDataAttr()});
}

LogicalResult WriteBackOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return success(
      succeeded(verifyKeys(*this, getKeys(), getValues())) &&
      succeeded(verifyValues(*this, symbols, getTarget())) &&
      succeeded(verifyValues(*this, symbols, getValues().getValue())));
}
