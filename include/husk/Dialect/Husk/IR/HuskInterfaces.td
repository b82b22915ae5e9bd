// The op interfaces of the husk dialect.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_HUSKINTERFACES_TD
#define HUSK_DIALECT_HUSK_IR_HUSKINTERFACES_TD

include "mlir/IR/Interfaces.td"

def Husk_MemberInterface : OpInterface<"Member"> {
  let cppNamespace = "::husk";
  let description = "An entry in the dictionary of a class.";
  let methods = [
    InterfaceMethod<"The key of the entry.", "::llvm::StringRef", "getMemberName",
                    (ins), "", "return $_op.getName();">,
    InterfaceMethod<"Whether its type has `__set__` or `__delete__`.", "bool",
                    "isDataDescriptor", (ins), "", "return false;">,
    InterfaceMethod<"For a data descriptor, whether its type has `__get__`.",
                    "bool", "hasGetter", (ins), "", "return true;">];
}

def Husk_AttributeAccessInterface : OpInterface<"AttributeAccess"> {
  let cppNamespace = "::husk";
  let description = "An op that looks a name up on its first operand.";
  let methods = [
    InterfaceMethod<"", "::mlir::StringAttr", "getNameAttr">,
    InterfaceMethod<"", "bool", "getGeneric">,
    InterfaceMethod<"", "bool", "getSpecial">,
    InterfaceMethod<"", "::mlir::FlatSymbolRefAttr", "getSuperOfAttr">,
    InterfaceMethod<"", "uint64_t", "getCaseIndex">];
}

#endif // HUSK_DIALECT_HUSK_IR_HUSKINTERFACES_TD
