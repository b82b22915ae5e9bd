// The attributes of the husk dialect.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_HUSKATTRS_TD
#define HUSK_DIALECT_HUSK_IR_HUSKATTRS_TD

include "husk/Dialect/Husk/IR/HuskBase.td"
include "mlir/IR/EnumAttr.td"

class Husk_TextAttr<string name, string attrMnemonic>
    : Husk_Attr<name, attrMnemonic> {
  let parameters = (ins "::mlir::StringAttr":$text);
  let assemblyFormat = "`<` $text `>`";
}

def Husk_LiteralAttr : Husk_TextAttr<"Literal", "literal"> {
  let summary = "immutable Python value";
  let description = [{
    The tracer spells equal values alike and different values differently, and
    keeps the table that leads from the text back to the value.
  }];
}

def Husk_ItemAttr : Husk_TextAttr<"Item", "item"> {
  let summary = "key of an item of a list, tuple or dict";
  let description = [{
    An object's state is an ordered list of entries. A string is the key of an
    entry in its `__dict__`; `#husk.item<"0">` is what `object[0]` reads.
  }];
}

def Husk_SlotAttr : Husk_TextAttr<"Slot", "slot"> {
  let summary = "key of the cell behind a name in `__slots__`";
}

def Husk_DeviceAttr : Husk_TextAttr<"Device", "device"> {
  let summary = "device among the arguments of a `husk.op`";
}

def Husk_Key : AnyAttrOf<[StrAttr, Husk_ItemAttr, Husk_SlotAttr]>;
def Husk_Keys : TypedArrayAttrBase<Husk_Key, "entry keys">;

def Husk_ResultAttr : Husk_Attr<"Result", "result"> {
  let summary = "result of the desugared entry function";
  let parameters = (ins "unsigned":$index);
  let assemblyFormat = "`<` $index `>`";
}

def Husk_OperandAttr : Husk_Attr<"Operand", "operand"> {
  let summary = "place of the next operand in the arguments of a `husk.op`";
}

def Husk_CodedAttr : Husk_Attr<"Coded", "coded"> {
  let summary = "how a plane of a weight is packed, if it has codes of its own";
  let description = [{
    Each group has a code of `bits` bits. `coding` turns it into a number, as in a
    `#husk.layout`; `"e8m0"` is a power of two. The plane is

        (number * step + first) * scale + offset + addend

    where `scale` and `offset` have the element types given here or are absent, and
    change with each run of groups. The other three are stored once for the weight.

    ```mlir
    #husk.coded<bits = 6, scale = f16>
    ```
  }];
  let parameters = (ins
    "int64_t":$bits, OptionalParameter<"::mlir::StringAttr">:$coding,
    OptionalParameter<"::mlir::Type">:$scale, OptionalParameter<"::mlir::Type">:$offset);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Husk_BookAttr : Husk_Attr<"Book", "book"> {
  let summary = "how the codes of a weight are packed, if they form few vectors";
  let description = [{
    Each 4 or 8 `columns` of a row are stored as a number of `bits` bits, which
    picks their codes from the weight's own book. With `signs`, a bit for each column
    then turns its code `c` into `mirror - c`. Of each 8 such bits, 7 are stored if
    their number is always even.

    ```mlir
    #husk.book<columns = 4, bits = 9, signs = 8, mirror = 15>
    ```
  }];
  let parameters = (ins
    "int64_t":$columns, "int64_t":$bits, DefaultValuedParameter<"int64_t", "0">:$signs,
    DefaultValuedParameter<"int64_t", "0">:$mirror);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Husk_LayoutAttr : Husk_Attr<"Layout", "layout"> {
  let summary = "how a weight is packed";
  let description = [{
    The weight is `(value - zero) * scale + offset`. Each value is stored as a
    code of `bits` bits, and `coding` says what the code means:

    | `coding` | Value |
    |---|---|
    | `"integer"`, or absent | `code * spacing + base` |
    | `"table"`, `"exact_table"` | an entry of the weight's own table |
    | `"e4m3"`, `"e5m2"` | an 8-bit float |
    | `"sparse"` | there are no codes and no planes, but a list of what is not zero |

    `scale`, `zero` and `offset` change every `group` columns. Each of the three
    has the element type given here, or is absent. A `group` of 0 is the whole
    row. With `order` the columns are stored in an order of their own, and with
    `factors` each is multiplied by a number; kernels apply both to the input.

    A plane may be a `#husk.coded` instead, whose coarser planes change every `run`
    groups, or with 0 every row. With a `#husk.book`, whole vectors of codes are stored
    by their numbers.

    ```mlir
    #husk.layout<bits = 4, group = 32, base = -8, scale = bf16>
    #husk.layout<bits = 4, group = 64, coding = "table", scale = f32>
    ```
  }];
  let parameters = (ins
    "int64_t":$bits, "int64_t":$group,
    DefaultValuedParameter<"int64_t", "0">:$base,
    DefaultValuedParameter<"int64_t", "1">:$spacing,
    OptionalParameter<"::mlir::StringAttr">:$coding,
    OptionalParameter<"::mlir::Type">:$scale,
    OptionalParameter<"::mlir::Type">:$zero,
    OptionalParameter<"::mlir::Type">:$offset,
    DefaultValuedParameter<"bool", "false">:$order,
    DefaultValuedParameter<"bool", "false">:$factors,
    OptionalParameter<"::husk::CodedAttr">:$coded_scale,
    OptionalParameter<"::husk::CodedAttr">:$coded_zero,
    OptionalParameter<"::husk::CodedAttr">:$coded_offset,
    DefaultValuedParameter<"int64_t", "0">:$run,
    OptionalParameter<"::husk::BookAttr">:$book);
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    /// The same facts in the form that the runtime shares.
    ::husk::PackedLayout getValue() const;
    /// Null, after an error, if there is no such layout.
    static LayoutAttr from(::mlir::Location loc, const ::husk::PackedLayout &layout);
  }];
}

def Husk_ObstacleAttr : Husk_Attr<"Obstacle", "obstacle"> {
  let summary = "why a weight has no packed copy";
  let description = [{
    A `Cause` of the schema, perhaps the `Term` that is at fault, and perhaps a device
    or an error of PyTorch's.

    ```mlir
    #husk.obstacle<TrainedWeight>
    #husk.obstacle<SmallGroups in Scale>
    #husk.obstacle<IndicesElsewhere "cuda:0">
    ```
  }];
  let parameters = (ins "::husk::Cause":$cause, "::husk::Term":$term,
                        StringRefParameter<>:$detail);
  let builders = [
    AttrBuilder<(ins "const ::husk::Obstacle &":$obstacle), [{
      return $_get($_ctxt, obstacle.cause, obstacle.term, obstacle.detail);
    }]>];
  let hasCustomAssemblyFormat = 1;
  let extraClassDeclaration = [{
    ::husk::Obstacle getValue() const { return {getCause(), getTerm(), getDetail()}; }
  }];
}

def Husk_UseAttr : Husk_Attr<"Use", "use"> {
  let summary = "what became of one use of a quantized weight";
  let description = [{
    It is a product, or with `lookup` a choice of rows, at `line` of the model.
    `source` is the guard of the weight's codes. With an `obstacle` it has no packed
    copy, because of the operator `op` at `op_line`. Then a `kernel` may still decode it
    from the `bits` that it has for each element, unless `undecoded_op` is in the way.
    `corrected` and `rotated` say what has been split off it.

    ```mlir
    #husk.use<rows = 64, columns = 256, line = "model.py:7", source = @codes>
    ```
  }];
  let parameters = (ins
    "int64_t":$rows, "int64_t":$columns,
    DefaultValuedParameter<"bool", "false">:$lookup, "::mlir::StringAttr":$line,
    OptionalParameter<"::mlir::FlatSymbolRefAttr">:$source,
    OptionalParameter<"::husk::ObstacleAttr">:$obstacle,
    OptionalParameter<"::mlir::StringAttr">:$op,
    OptionalParameter<"::mlir::StringAttr">:$op_line,
    OptionalParameter<"::mlir::FloatAttr">:$bits,
    OptionalParameter<"::mlir::StringAttr">:$kernel,
    DefaultValuedParameter<"bool", "false">:$corrected,
    DefaultValuedParameter<"bool", "false">:$rotated,
    OptionalParameter<"::mlir::StringAttr">:$undecoded_op,
    OptionalParameter<"::mlir::StringAttr">:$undecoded_line);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Husk_Protocol : I32EnumAttr<"Protocol", "override protocol", [
    I32EnumAttrCase<"Function", 0, "__torch_function__">,
    I32EnumAttrCase<"Dispatch", 1, "__torch_dispatch__">]> {
  let cppNamespace = "::husk";
}

#endif // HUSK_DIALECT_HUSK_IR_HUSKATTRS_TD
