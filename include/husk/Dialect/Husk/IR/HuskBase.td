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
    A traced program holds Python classes, a snapshot of the objects that it was
    called with, and functions that read attributes and dispatch operators.
    `--husk-desugar` leaves plain tensors, `husk.op`, and a description of the
    boundary with Python: guards, rebuilt objects and write-backs.
    `--husk-fuse` then turns products with quantized weights into `husk.pack`
    and `husk.dequant_matmul`, and a target lowers those to `husk.launch`.

    Sizes are `i64` values, computed with the `arith` dialect.
  }];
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
