// Classes, their members, and the snapshot of the objects a program starts with.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_CLASSOPS_TD
#define HUSK_DIALECT_HUSK_IR_CLASSOPS_TD

include "husk/Dialect/Husk/IR/HuskAttrs.td"
include "husk/Dialect/Husk/IR/HuskInterfaces.td"
include "husk/Dialect/Husk/IR/HuskTypes.td"
include "mlir/IR/RegionKindInterface.td"
include "mlir/IR/SymbolInterfaces.td"

defvar Husk_ChecksSymbols = DeclareOpInterfaceMethods<SymbolUserOpInterface>;

def Husk_Input : AnyTypeOf<[Husk_Reference, I64, F64]>;
def Husk_Bases : TypedArrayAttrBase<FlatSymbolRefAttr, "classes">;

def Husk_ClassOp : Husk_Op<"class", [
    Symbol, Husk_ChecksSymbols, IsolatedFromAbove, NoRegionArguments,
    NoTerminator, SingleBlock, HasParent<"::mlir::ModuleOp">]> {
  let summary = "A Python class";
  let description = [{
    The body lists the members that the class itself defines. Inherited ones are
    found along the C3 order of `bases`; `object` is left out. An instance has no
    `__dict__` if every class along that order is `slotted`. Behind the members
    of `@Tensor` lie the built-in attributes of tensors, such as `T` and `shape`.

    A member that runs Python code names one function for each *case*: each
    different way in which the trace saw that code run. The op that reaches the
    member says which case it took. A case takes that op's operands and returns
    its results.

    ```mlir
    husk.class @Int8 bases [@Tensor] {
      husk.attribute "bits" = #husk.literal<"8">
      husk.method "dequantize" [@Int8.dequantize]
      husk.handlers __torch_dispatch__ {"aten.mm.default" = [@Int8.mm]}
    }
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name,
                       DefaultValuedAttr<Husk_Bases, "{}">:$bases,
                       UnitAttr:$slotted);
  let regions = (region MaxSizedRegion<1>:$members);
  let assemblyFormat = [{
    (`slotted` $slotted^)? $sym_name (`bases` $bases^)? attr-dict-with-keyword
    $members
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The member that this class itself has under `name`, or null.
    Member findOwnMember(::llvm::StringRef name);
  }];
}

class Husk_MemberOp<string mnemonic, list<Trait> traits = []>
    : Husk_Op<mnemonic, traits # [HasParent<"ClassOp">, Husk_MemberInterface]>;

def Husk_AttributeOp : Husk_MemberOp<"attribute", [Husk_ChecksSymbols]> {
  let summary = "A class attribute that is no descriptor";
  let description = [{
    The value is a literal or a `husk.instance`. An entry of the same name in an
    instance's dictionary hides it.

    ```mlir
    husk.attribute "bits" = #husk.literal<"8">
    ```
  }];
  let arguments = (ins StrAttr:$name,
                       AnyAttrOf<[Husk_LiteralAttr, FlatSymbolRefAttr]>:$value);
  let assemblyFormat = "$name `=` $value attr-dict";
}

def Husk_MethodOp : Husk_MemberOp<"method", [Husk_ChecksSymbols]> {
  let summary = "A function, class method or static method";
  let description = [{
    `husk.call_method` runs one of `cases`. Like any non-data descriptor, a
    method is hidden by an entry in the instance's dictionary.

    The methods `__getattribute__`, `__getattr__`, `__setattr__` and
    `__delattr__` are the *hooks* that the lookup ops run. As in Python they take
    the name after the object, here as a literal such as `"'scale'"`.

    ```mlir
    husk.method "dequantize" [@Int8.dequantize]
    ```
  }];
  let arguments = (ins StrAttr:$name, FlatSymbolRefArrayAttr:$cases);
  let assemblyFormat = "$name $cases attr-dict";
}

class Husk_AccessorsOp<string mnemonic> : Husk_MemberOp<mnemonic, [Husk_ChecksSymbols]> {
  let arguments = (ins StrAttr:$name,
                       OptionalAttr<FlatSymbolRefArrayAttr>:$getter,
                       OptionalAttr<FlatSymbolRefArrayAttr>:$setter,
                       OptionalAttr<FlatSymbolRefArrayAttr>:$deleter);
  let assemblyFormat = [{
    $name oilist(`get` $getter | `set` $setter | `delete` $deleter) attr-dict
  }];
}

def Husk_PropertyOp : Husk_AccessorsOp<"property"> {
  let summary = "A `property`";
  let description = [{
    It comes before the instance's dictionary even if it has no setter. An access
    for which it has no list of cases raises AttributeError.

    ```mlir
    husk.property "gain" get [@gain] set [@set_gain]
    ```
  }];
  let extraClassDeclaration = "bool isDataDescriptor() { return true; }";
}

def Husk_DescriptorOp : Husk_AccessorsOp<"descriptor"> {
  let summary = "An object with `__get__`, `__set__` or `__delete__`";
  let description = [{
    With either of the last two it is a data descriptor, which takes over stores
    and deletions and comes before the instance's dictionary. Otherwise it comes
    after the dictionary. An empty list is a method that the trace never saw run.

    ```mlir
    husk.descriptor "strong" get [@strong] set []
    ```
  }];
  let extraClassDeclaration = [{
    bool isDataDescriptor() { return getSetter() || getDeleter(); }
    bool hasGetter() { return getGetter().has_value(); }
  }];
}

def Husk_CachedPropertyOp : Husk_MemberOp<"cached_property", [Husk_ChecksSymbols]> {
  let summary = "A `functools.cached_property`";
  let description = [{
    The first result of its case goes into the instance's dictionary, where it
    hides this member from then on.

    ```mlir
    husk.cached_property "dense" [@Int8.dense]
    ```
  }];
  let arguments = (ins StrAttr:$name, FlatSymbolRefArrayAttr:$cases);
  let assemblyFormat = "$name $cases attr-dict";
}

def Husk_SlotOp : Husk_MemberOp<"slot"> {
  let summary = "A name in `__slots__`";
  let description = [{
    A data descriptor that keeps its value in the entry `key`. Two classes that
    declare the same name have different keys.

    ```mlir
    husk.slot "offset" = #husk.slot<"Slotted.offset">
    ```
  }];
  let arguments = (ins StrAttr:$name, Husk_SlotAttr:$key);
  let assemblyFormat = "$name `=` qualified($key) attr-dict";
  let extraClassDeclaration = "bool isDataDescriptor() { return true; }";
}

def Husk_Inheritance : I32EnumAttr<"Inheritance", "how tables are inherited", [
    I32EnumAttrCase<"Order", 0, "mro">, I32EnumAttrCase<"Copy", 1, "copy">]> {
  let cppNamespace = "::husk";
}

def Husk_HandlersOp : Husk_MemberOp<"handlers", [Husk_ChecksSymbols]> {
  let summary = "`__torch_function__` or `__torch_dispatch__`";
  let description = [{
    `table` maps the name of an operator to its cases. A class that sets the
    protocol's name to a plain `husk.attribute` has turned the protocol off.

    Like any member, a table hides those of the bases, unless it `inherits` the
    operators that it lacks. With `mro` they come from the first table along the
    method order that has them. With `copy` a later base wins over an earlier
    one, as in torchao, where a new class copies its bases' tables in turn.

    ```mlir
    husk.handlers __torch_dispatch__ inherits copy {"aten.mm.default" = [@mm]}
    ```
  }];
  let arguments = (ins Husk_Protocol:$protocol, DictionaryAttr:$table,
                       OptionalAttr<Husk_Inheritance>:$inherits);
  let assemblyFormat = "$protocol (`inherits` $inherits^)? $table attr-dict";
  let extraClassDeclaration = [{
    ::llvm::StringRef getName() { return stringifyProtocol(getProtocol()); }
  }];
}

def Husk_InstanceOp : Husk_Op<"instance", [
    Symbol, Husk_ChecksSymbols, HasParent<"::mlir::ModuleOp">]> {
  let summary = "An object as it is when the program starts";
  let description = [{
    The symbol is the object's identity. Each entry holds a literal or another
    instance. An argument of an entry function names its instance with the
    attribute `husk.instance`. `state` marks what is expected to stay the same
    from call to call: a parameter, a buffer, or what an object holds. An
    instance of type `i64` is an integer that may change from call to call.

    ```mlir
    husk.instance @w of @Int8 : !husk.object<@Int8> {
      "codes" = @codes, "group" = #husk.literal<"32">}
    husk.instance @codes of @Tensor : !husk.tensor<64x256xi8> {}
    ```
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, FlatSymbolRefAttr:$cls,
                       TypeAttrOf<Husk_Input>:$type, UnitAttr:$state,
                       Husk_Keys:$keys, ArrayAttr:$values);
  let assemblyFormat = [{
    (`state` $state^)? $sym_name `of` $cls `:` $type
    custom<Entries>($keys, $values) attr-dict-with-keyword
  }];
  let hasVerifier = 1;
}

#endif // HUSK_DIALECT_HUSK_IR_CLASSOPS_TD
