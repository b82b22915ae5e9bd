// What the caller does before and after a desugared program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_BOUNDARYOPS_TD
#define HUSK_DIALECT_HUSK_IR_BOUNDARYOPS_TD

include "husk/Dialect/Husk/IR/ClassOps.td"

class Husk_BoundaryOp<string mnemonic, list<Trait> traits = []>
    : Husk_Op<mnemonic, traits # [Husk_ChecksSymbols,
                                  HasParent<"::mlir::ModuleOp">]>;

def Husk_GuardOp : Husk_BoundaryOp<"guard", [Symbol]> {
  let summary = "An object or class that must be as the trace found it";
  let description = [{
    The caller checks the class, the tensor metadata, and that there are exactly
    these entries. Following the entries also finds the tensors that the entry
    function takes: each such argument names its guard with `husk.source`.
    An entry whose value is `unit` may hold anything, and an object without a guard
    is not checked. A guard without `of` is that of a class, whose other members must
    be the same objects as in the trace.

    ```mlir
    husk.guard @w of @Int8 {"codes" = @codes, "group" = #husk.literal<"32">}
    husk.guard @codes of @Tensor : !husk.tensor<64x256xi8> {}
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name,
                       OptionalAttr<FlatSymbolRefAttr>:$cls,
                       OptionalAttr<TypeAttrOf<Husk_TensorType>>:$type,
                       Husk_Keys:$keys, ArrayAttr:$values);
  let assemblyFormat = [{
    $sym_name (`of` $cls^)? (`:` $type^)? custom<Entries>($keys, $values)
    attr-dict-with-keyword
  }];
}

def Husk_RebuildOp : Husk_BoundaryOp<"rebuild", [Symbol]> {
  let summary = "An object that the program creates and that outlives it";
  let description = [{
    `data` and `wrapper` are those of the `husk.new` that this op replaces; the
    `wrapper` also names its device. A `husk.writeback` fills in the entries.

    ```mlir
    husk.rebuild @new0 of @Int8 from #husk.result<0> wrapper "cpu"
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, FlatSymbolRefAttr:$cls,
                       OptionalAttr<AnyAttr>:$data,
                       OptionalAttr<StrAttr>:$wrapper);
  let assemblyFormat = [{
    $sym_name `of` $cls (`from` $data^)? (`wrapper` $wrapper^)?
    attr-dict-with-keyword
  }];
}

def Husk_WriteBackOp : Husk_BoundaryOp<"writeback"> {
  let summary = "The changes to an object's entries that outlive the program";
  let description = [{
    The caller removes the keys in `erased` and then stores the entries. The
    target and the values are guards, rebuilt objects, literals, or results of
    the entry function. The function's `husk.returns` lists, in the same terms,
    what the call returns.

    ```mlir
    husk.writeback @w erase ["cache"] {"scale" = #husk.result<1>}
    ```
  }];
  let arguments = (ins AnyAttrOf<[FlatSymbolRefAttr, Husk_ResultAttr]>:$target,
                       DefaultValuedAttr<Husk_Keys, "{}">:$erased,
                       Husk_Keys:$keys, ArrayAttr:$values);
  let assemblyFormat = [{
    $target (`erase` $erased^)? custom<Entries>($keys, $values)
    attr-dict-with-keyword
  }];
}

#endif // HUSK_DIALECT_HUSK_IR_BOUNDARYOPS_TD
