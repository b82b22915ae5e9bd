// The husk dialect and the base classes of its ops, types and attributes.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_HUSKBASE_TD
#define HUSK_DIALECT_HUSK_IR_HUSKBASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"

def Husk_Dialect : Dialect {
  let name = "husk";
  let cppNamespace = "::husk";
  let summary = "PyTorch programs with tensor subclasses";
  let description = [{
    A program goes down four levels, and `--husk-check-level` says what each may
    contain.

    | Level | Has | Reached by |
    |---|---|---|
    | objects | Python classes, a snapshot of the objects that it was called with, and functions that read attributes and dispatch operators | the tracer |
    | tensors | Plain tensors, `husk.op`, and the boundary with Python: guards, rebuilt objects and write-backs | `--husk-desugar` |
    | fused | Also packed weights, their products, maps and attention | `--husk-fuse`, `--husk-optimize` |
    | executable | Allocations and launches of generated kernels in the place of those | `--husk-lower` |

    Sizes are `i64` values, computed with the `arith` dialect.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect"];
  let hasConstantMaterializer = 1;
  let hasOperationAttrVerify = 1;
  let hasRegionArgAttrVerify = 1;
  let hasRegionResultAttrVerify = 1;
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
  let extraClassDeclaration = [{
    void registerAttributes();
    void registerTypes();
  }];
}

class Husk_Op<string mnemonic, list<Trait> traits = []>
    : Op<Husk_Dialect, mnemonic, traits>;

class Husk_Type<string name, string typeMnemonic>
    : TypeDef<Husk_Dialect, name> {
  let mnemonic = typeMnemonic;
}

class Husk_Attr<string name, string attrMnemonic>
    : AttrDef<Husk_Dialect, name> {
  let mnemonic = attrMnemonic;
}

#endif // HUSK_DIALECT_HUSK_IR_HUSKBASE_TD
