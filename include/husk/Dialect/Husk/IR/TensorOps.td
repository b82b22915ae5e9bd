// Ops on plain tensors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_TENSOROPS_TD
#define HUSK_DIALECT_HUSK_IR_TENSOROPS_TD

include "husk/Dialect/Husk/IR/ClassOps.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Husk_TorchOp : Husk_Op<"op", [
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Calls an operator of PyTorch's dispatcher";
  let description = [{
    `schema` names the overload, and the arguments are in the schema's order;
    trailing ones may be left to their defaults. An argument is an operand, a
    number, a string, `none`, an element type for a dtype, a `#husk.device`,
    `array<f64: re, im>` for a complex number, or a list of these. The results
    are the tensors that the operator returns, in order, less those that it
    returns only because it wrote to them, and those whose places among the
    schema's returns are in `absent`. The trace saw `None` there. Another kernel
    of the operator may define those, and leave some of the results undefined.

    The schema's alias annotations become lists of operand numbers: the results
    may be views of the operands in `aliases`, and those in `writes` are changed.
    An `ordered` op has some other effect, such as drawing random numbers.
    Autograd records an op that is marked `grad`. A `raw` op runs as inside a
    `__torch_dispatch__`, where PyTorch does not resolve conj and neg bits.
    A `constant` op runs once, and its result serves all later calls.

    ```mlir
    %row = husk.op "aten::slice.Tensor"(%x, 0, none, %n) aliases [0]
        : (!husk.tensor<?x8xf32>, i64) -> !husk.tensor<?x8xf32>
    husk.op "aten::mul_.Tensor"(%row, 2) writes [0] : (!husk.tensor<?x8xf32>) -> ()
    ```
  }];
  let arguments = (ins
    StrAttr:$schema, ArrayAttr:$arguments,
    Variadic<AnyTypeOf<[Husk_TensorType, Husk_Number]>>:$inputs,
    DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$aliases,
    DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$writes,
    UnitAttr:$ordered, UnitAttr:$grad, UnitAttr:$raw, UnitAttr:$constant,
    DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$absent);
  let results = (outs Variadic<Husk_TensorType>:$results);
  let assemblyFormat = [{
    $schema `` custom<Arguments>($arguments, $inputs)
    oilist(`aliases` $aliases | `writes` $writes | `ordered` $ordered
           | `grad` $grad | `raw` $raw | `constant` $constant | `absent` $absent)
    attr-dict `:` functional-type($inputs, $results)
  }];
  let hasVerifier = 1;
  let hasCanonicalizer = 1;
  let extraClassDeclaration = [{
    /// The schema's name without its overload, such as "aten::add".
    ::llvm::StringRef getOperatorName() { return getSchema().split('.').first; }
    /// What the table says of its operator.
    const ::husk::Operator &getOperator() { return ::husk::Operator::find(getSchema()); }
    ::husk::Meaning getMeaning() { return getOperator().meaning; }
    bool is(::husk::Operator::Trait trait) { return getOperator().has(trait); }
    /// The operand or constant at `position` in the schema. It is null if the
    /// argument is `none` or left out.
    ::mlir::OpFoldResult getArgument(unsigned position);
    /// The same for each element of a list. Any other argument is a list of one.
    ::llvm::SmallVector<::mlir::OpFoldResult> getList(unsigned position);
    /// Whether it is PyTorch's or the runtime's own, and so has no effect that its
    /// annotations leave out.
    bool isKnown() {
      return getSchema().starts_with("aten::") || getSchema().starts_with("husk::");
    }
    /// Whether some values of its operands make it raise, as an index does that
    /// is out of range.
    bool checksValues();
    /// The tensor at `position` in the schema, or null.
    ::mlir::TypedValue<::husk::TensorType> getTensor(unsigned position);
  }];
}

def Husk_ExtentOp : Husk_Op<"extent", [NoMemoryEffect]> {
  let summary = "A size of a tensor, or with `stride` a stride";
  let description = [{
    ```mlir
    %rows = husk.extent %x[0] : !husk.tensor<?x8xf32>
    ```
  }];
  let arguments = (ins Husk_TensorType:$tensor, I64Attr:$dim, UnitAttr:$stride);
  let results = (outs I64:$result);
  let assemblyFormat = [{
    (`stride` $stride^)? $tensor `[` $dim `]` attr-dict
    `:` qualified(type($tensor))
  }];
  let hasVerifier = 1;
  let hasFolder = 1;
}

def Husk_ItemOp : Husk_Op<"item"> {
  let summary = "The only element of a tensor, as a number";
  let description = [{
    A tensor of floats gives `f64`, and one of integers `i64`.

    ```mlir
    %n = husk.item %length : !husk.tensor<i32> -> i64
    ```
  }];
  let arguments = (ins Arg<Husk_TensorType, "", [MemRead]>:$tensor);
  let results = (outs AnyTypeOf<[I64, F64]>:$result);
  let assemblyFormat = [{
    $tensor attr-dict `:` qualified(type($tensor)) `->` type($result)
  }];
  let hasVerifier = 1;
}

def Husk_AssumeOp : Husk_Op<"assume"> {
  let summary = "A guard on symbolic sizes and numbers";
  let description = [{
    If `condition` is false, the program does not apply to this call: it stops,
    undoes its writes and random draws, and the caller tries another. So no other
    effect may come before this op.

    ```mlir
    husk.assume %fits, "rows <= 512"
    ```
  }];
  let arguments = (ins I1:$condition, StrAttr:$message);
  let assemblyFormat = "$condition `,` $message attr-dict";
  let hasCanonicalizer = 1;
}

def Husk_AssumeValueOp : Husk_Op<"assume_value"> {
  let summary = "A guard on a value that the trace read into Python";
  let description = [{
    Like `husk.assume`, on the only element of `tensor`.

    ```mlir
    husk.assume_value %length = 5, "the length is 5" : !husk.tensor<i64>
    ```
  }];
  let arguments = (ins Husk_TensorType:$tensor,
                       AnyAttrOf<[BoolAttr, I64Attr, F64Attr]>:$value,
                       StrAttr:$message);
  let assemblyFormat = [{
    $tensor `=` $value `,` $message attr-dict `:` qualified(type($tensor))
  }];
}

#endif // HUSK_DIALECT_HUSK_IR_TENSOROPS_TD
