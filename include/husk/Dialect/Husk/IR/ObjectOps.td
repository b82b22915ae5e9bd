// Ops on Python objects. None is left after --husk-desugar.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_OBJECTOPS_TD
#define HUSK_DIALECT_HUSK_IR_OBJECTOPS_TD

include "husk/Dialect/Husk/IR/ClassOps.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Husk_LiteralOp : Husk_Op<"literal", [Pure]> {
  let summary = "An immutable Python value";
  let description = [{
    ```mlir
    %none = husk.literal #husk.literal<"None">
    ```
  }];
  let arguments = (ins Husk_LiteralAttr:$value);
  let results = (outs Husk_LiteralType:$result);
  let assemblyFormat = "$value attr-dict";
}

def Husk_ExpectOp : Husk_Op<"expect"> {
  let summary = "States which literal or truth value the trace saw";
  let description = [{
    Python branched on the value or baked it into later ops, so the rest of the
    program holds for that one only. Where lookup finds another, desugaring fails.

    ```mlir
    husk.expect %bits = #husk.literal<"8">
    ```
  }];
  let arguments = (ins AnyTypeOf<[Husk_LiteralType, I1]>:$value,
                       AnyAttrOf<[Husk_LiteralAttr, BoolAttr]>:$expected);
  let assemblyFormat = "$value `=` $expected `` custom<TypeOf>(ref($expected), type($value)) attr-dict";
}

def Husk_IsOp : Husk_Op<"is", [Pure]> {
  let summary = "`lhs is rhs`";
  let description = [{
    Two literals are the same if their texts are.

    ```mlir
    %same = husk.is %a, %b : !husk.object<@Box>, !husk.object<@Box>
    ```
  }];
  let arguments = (ins Husk_Value:$lhs, Husk_Value:$rhs);
  let results = (outs I1:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict `:` type($lhs) `,` type($rhs)";
}

def Husk_InputOp : Husk_Op<"input", [Pure, Husk_ChecksSymbols]> {
  let summary = "The object of a `husk.instance`";
  let description = [{
    `--husk-resolve-attributes` makes one for each instance that a lookup
    reaches, and `--husk-flatten-signature` makes arguments of the tensors.

    ```mlir
    %box = husk.input @box : !husk.object<@Box>
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$instance);
  let results = (outs Husk_Input:$result);
  let assemblyFormat = "$instance attr-dict `:` type($result)";
}

def Husk_NewOp : Husk_Op<"new", [Husk_ChecksSymbols]> {
  let summary = "Creates an object with no entries";
  let description = [{
    The instance of a tensor subclass takes its storage from `data`. If it is a
    `wrapper` it has none, and `data` gives only its sizes and strides.

    ```mlir
    %box = husk.new : !husk.object<@Box>
    %w = husk.new wrapper (%like : !husk.tensor<4xf32>) : !husk.object<@Int8, !husk.tensor<4xf32>>
    ```
  }];
  let arguments = (ins Optional<Husk_TensorType>:$data, UnitAttr:$wrapper);
  let results = (outs Res<Husk_ObjectType, "", [MemAlloc]>:$result);
  let assemblyFormat = [{
    (`wrapper` $wrapper^)? (`(` $data^ `:` qualified(type($data)) `)`)?
    attr-dict `:` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Husk_DataOp : Husk_Op<"data", [Pure]> {
  let summary = "The plain tensor under a subclass that has storage of its own";
  let description = [{
    ```mlir
    %plain = husk.data %w : (!husk.object<@Scaled, !husk.tensor<4xf32>>) -> !husk.tensor<4xf32>
    ```
  }];
  let arguments = (ins Husk_ObjectType:$object);
  let results = (outs Husk_TensorType:$result);
  let assemblyFormat = "$object attr-dict `:` functional-type(operands, results)";
  let hasVerifier = 1;
}

// An op that may run a case of a member. `operands` are passed to the case, and
// `results` come from it. Besides Python's own arguments and results they hold
// the values that the case shares with its caller through closures and
// containers.
class Husk_LookupOp<string mnemonic, dag leading = (ins)>
    : Husk_Op<mnemonic, [Husk_AttributeAccessInterface]> {
  let arguments = !con((ins Husk_Holder:$object, StrAttr:$name), leading, (ins
    Variadic<Husk_Value>:$arguments,
    UnitAttr:$generic, UnitAttr:$special, OptionalAttr<FlatSymbolRefAttr>:$superOf,
    DefaultValuedAttr<ConfinedAttr<I64Attr, [IntNonNegative]>, "0">:$caseIndex));
  let results = (outs Variadic<Husk_Value>:$results);
  defvar value = !if(!empty(leading), "", "`=` $value");
  let assemblyFormat = [{
    oilist(`generic` $generic | `special` $special | `super` $superOf)
    $object $name
  }] # value # [{
    (`(` $arguments^ `)`)? (`case` $caseIndex^)? attr-dict
    `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Husk_GetAttrOp : Husk_LookupOp<"getattr"> {
  let summary = "`object.name`";
  let description = [{
    Runs the class's `__getattribute__`. Without one it follows CPython's generic
    getattr: a data descriptor of the class, then the instance's dictionary, then
    any other member of the class. If that raises AttributeError, `__getattr__`
    has the last word.

    One of three keywords may narrow the search, here and in the other lookups:

    - `generic` leaves out the hooks, as `object.__getattribute__` does.
    - `special` searches only the class, as Python does for an operator.
    - `super @C` searches only the classes after `@C`, as `super(C, object)` does.

    ```mlir
    %q = husk.getattr %w "qdata" : (!husk.object<@Int8>) -> !husk.tensor<4x8xi8>
    ```
  }];
}

def Husk_SetAttrOp : Husk_LookupOp<"setattr", (ins Husk_Value:$value)> {
  let summary = "`object.name = value`";
  let description = [{
    Runs the class's `__setattr__`. Without one, a data descriptor of the class
    takes the value, and otherwise it goes into the instance's dictionary.

    ```mlir
    husk.setattr %box "signal" = %x : (!husk.object<@Box>, !husk.tensor<4xf32>) -> ()
    ```
  }];
}

def Husk_DelAttrOp : Husk_LookupOp<"delattr"> {
  let summary = "`del object.name`";
  let description = [{
    Runs the class's `__delattr__`. Without one, a data descriptor of the class
    answers, and otherwise the instance's dictionary must have the name.

    ```mlir
    husk.delattr %box "signal" : (!husk.object<@Box>) -> ()
    ```
  }];
}

def Husk_HasAttrOp : Husk_LookupOp<"hasattr"> {
  let summary = "`hasattr(object, name)`";
  let description = [{
    Does all that `husk.getattr` does, and gives an `i1` that is false if that
    raises AttributeError.

    ```mlir
    %has = husk.hasattr %box "signal" : (!husk.object<@Box>) -> i1
    ```
  }];
}

def Husk_CallMethodOp : Husk_LookupOp<"call_method"> {
  let summary = "`object.name(arguments)`";
  let description = [{
    Looks `name` up as `husk.getattr` does, which must lead to a `husk.method`.
    `object`'s own three hooks are there too, so that a hook can pass a name on:

    ```mlir
    husk.call_method super @A %self "__setattr__"(%name, %value)
        : (!husk.any, !husk.literal, !husk.any) -> ()
    ```
  }];
}

def Husk_VarsOp : Husk_Op<"vars"> {
  let summary = "`list(vars(object))`";
  let description = [{
    The names in the object's dictionary, in order. `husk.load`, `husk.store` and
    `husk.erase` reach its values.

    ```mlir
    %names = husk.vars %box : !husk.object<@Box>
    ```
  }];
  let arguments = (ins Husk_Holder:$object);
  let results = (outs Husk_LiteralType:$result);
  let assemblyFormat = "$object attr-dict `:` type($object)";
}

def Husk_RaiseOp : Husk_Op<"raise"> {
  let summary = "`raise exception(message)`";
  let description = [{
    The ops after it in its block do not run.

    ```mlir
    husk.raise "ValueError"("the gain is negative")
    ```
  }];
  let arguments = (ins StrAttr:$exception, StrAttr:$message);
  let assemblyFormat = "$exception `(` $message `)` attr-dict";
}

def Husk_TryOp : Husk_Op<"try"> {
  let summary = "`try` and `except`";
  let description = [{
    If `body` raises `exception`, then `handler` runs and gives the results. Its
    argument is a literal of the exception's name and message. "Exception"
    catches all.

    ```mlir
    %gain = husk.try {
      %0 = husk.getattr %x "gain" : (!husk.any) -> !husk.any
      husk.yield %0 : !husk.any
    } except "AttributeError" {
    ^bb0(%error: !husk.literal):
      husk.yield %error : !husk.literal
    } : !husk.any
    ```
  }];
  let arguments = (ins StrAttr:$exception);
  let results = (outs Variadic<Husk_Value>:$results);
  let regions = (region SizedRegion<1>:$body, SizedRegion<1>:$handler);
  let assemblyFormat = [{
    $body `except` $exception $handler attr-dict (`:` type($results)^)?
  }];
  let hasRegionVerifier = 1;
}

def Husk_YieldOp : Husk_Op<"yield", [
    Pure, Terminator, ParentOneOf<["TryOp", "MapOp", "GroupOp", "DecodeOp"]>]> {
  let summary = "Gives what the region of a `husk.try`, `group`, `map` or `decode` computes";
  let description = [{
    ```mlir
    husk.yield %x : !husk.tensor<4xf32>
    ```
  }];
  let arguments = (ins Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def Husk_DispatchOp : Husk_Op<"dispatch", [AttrSizedOperandSegments]> {
  let summary = "Offers an operator to the handler of one of its arguments";
  let description = [{
    The classes of `arguments` that have a handler for `protocol` are asked from
    left to right, except that a class comes before its bases. This op asks the
    one whose turn comes `after` that many have declined, and goes on to the next
    if the case returns the literal `NotImplemented`.
    `captures` are passed to the case too, but have no say in the order.

    ```mlir
    %y = husk.dispatch __torch_dispatch__ "aten.mm.default"(%x, %w)
        : (!husk.tensor<2x8xf32>, !husk.object<@Int8>) -> !husk.tensor<2x4xf32>
    ```
  }];
  let arguments = (ins
    Husk_Protocol:$protocol, StrAttr:$name,
    Variadic<Husk_Value>:$arguments, Variadic<Husk_Value>:$captures,
    DefaultValuedAttr<ConfinedAttr<I64Attr, [IntNonNegative]>, "0">:$after,
    DefaultValuedAttr<ConfinedAttr<I64Attr, [IntNonNegative]>, "0">:$caseIndex);
  let results = (outs Variadic<Husk_Value>:$results);
  let assemblyFormat = [{
    $protocol $name `` `(` $arguments `)` (`captures` `(` $captures^ `)`)?
    (`after` $after^)? (`case` $caseIndex^)? attr-dict
    `:` functional-type(operands, results)
  }];
}

def Husk_LoadOp : Husk_Op<"load"> {
  let summary = "Reads an entry of an object, without any lookup";
  let description = [{
    `vars(object)[name]`, `object[index]`, or a slot's cell.

    ```mlir
    %x = husk.load %box[#husk.item<"0">] : (!husk.object<@Box>) -> !husk.tensor<4xf32>
    ```
  }];
  let arguments = (ins Husk_Holder:$object, Husk_Key:$key);
  let results = (outs Husk_Value:$result);
  let assemblyFormat = [{
    $object `[` $key `]` attr-dict `:` functional-type(operands, results)
  }];
}

def Husk_StoreOp : Husk_Op<"store"> {
  let summary = "Writes an entry of an object, without any lookup";
  let description = [{
    A new key goes last, and an existing one keeps its place.

    ```mlir
    husk.store %box["signal"] = %x : !husk.object<@Box>, !husk.tensor<4xf32>
    ```
  }];
  let arguments = (ins Husk_Holder:$object, Husk_Key:$key, Husk_Value:$value);
  let assemblyFormat = [{
    $object `[` $key `]` `=` $value attr-dict `:` type($object) `,` type($value)
  }];
}

def Husk_EraseOp : Husk_Op<"erase"> {
  let summary = "Removes an entry of an object, without any lookup";
  let description = [{
    ```mlir
    husk.erase %box["signal"] : !husk.object<@Box>
    ```
  }];
  let arguments = (ins Husk_Holder:$object, Husk_Key:$key);
  let assemblyFormat = "$object `[` $key `]` attr-dict `:` type($object)";
}

#endif // HUSK_DIALECT_HUSK_IR_OBJECTOPS_TD
