// Shares the functions that passes outline.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_OUTLINEDFUNCTIONS_H
#define HUSK_DIALECT_HUSK_IR_OUTLINEDFUNCTIONS_H

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "llvm/ADT/StringMap.h"

namespace husk {

/// Adds functions to a module, each distinct one once, under a name of its own.
class OutlinedFunctions {
public:
  explicit OutlinedFunctions(mlir::ModuleOp module) : symbols(module) {}

  mlir::FlatSymbolRefAttr add(mlir::OwningOpRef<mlir::func::FuncOp> function) {
    std::string text;
    llvm::raw_string_ostream stream(text);
    function->print(stream, mlir::OpPrintingFlags().assumeVerified());
    mlir::FlatSymbolRefAttr &name = names[text];
    if (!name)
      name = mlir::FlatSymbolRefAttr::get(symbols.insert(function.release()));
    return name;
  }

private:
  mlir::SymbolTable symbols;
  llvm::StringMap<mlir::FlatSymbolRefAttr> names;
};

} // namespace husk

#endif // HUSK_DIALECT_HUSK_IR_OUTLINEDFUNCTIONS_H
