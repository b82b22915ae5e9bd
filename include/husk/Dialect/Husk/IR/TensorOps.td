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
    number, a string, `none`, an element type for a dtype,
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
  let extraClassDeclaration = [{
    /// The schema's name without its overload, such as "aten::add".
    ::llvm::StringRef getOperatorName() { return getSchema().split('.').first; }
    /// The operand or constant at `position` in the schema. It is null if the
    /// argument is `none` or left out.
    ::mlir::OpFoldResult getArgument(unsigned position);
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
  let arguments = (ins Husk_TensorType:$tensor, I64Attr:$dim, UnitAttr:$stride);
  let results = (outs I64:$result);
  let assemblyFormat = [{
    (`stride` $stride^)? $tensor `[` $dim `]` attr-dict
    `:` qualified(type($tensor))
  }];
  let hasVerifier = 1;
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
  }];
  let arguments = (ins I1:$condition, StrAttr:$message);
  let assemblyFormat = "$condition `,` $message attr-dict";
}

def Husk_AssumeValueOp : Husk_Op<"assume_value"> {
  let summary = "A guard on a value that the trace read into Python";
  let description = "Like `husk.assume`, on the only element of `tensor`.";
  let arguments = (ins Husk_TensorType:$tensor,
                       AnyAttrOf<[BoolAttr, I64Attr, F64Attr]>:$value,
                       StrAttr:$message);
  let assemblyFormat = [{
    $tensor `=` $value `,` $message attr-dict `:` qualified(type($tensor))
  }];
}

def Husk_PackOp : Husk_Op<"pack", [
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>, Husk_ChecksSymbols]> {
  let summary = "The packed copy of a quantized weight";
  let description = [{
    `recipe` is a function of `sources` alone. It returns the codes, and after
    them the planes that `planes` names, so that the weight is
    `(codes - zero) * scale + offset`. Each has the weight's elements in
    row-major order, in any shape, and is usually a broadcast view.

    The runtime calls the recipe once, and again when a source has changed.
    What the codes are (integers, entries of a table, small floats), their width,
    the size of a group and the types of the planes all follow from the values.
    So `layout` is absent until the runtime has measured them. `index` numbers
    the program's uses of quantized weights, which is how a measurement finds its
    way back here.

    With an `obstacle` the values had no layout, and nothing uses the result. The
    op stays so that the runtime notices when other values do have one.

    Recipes run on the CPU, with copies of sources that are elsewhere. For a GPU
    there is also `unfused`: a function of an input of rank 2, or of indices of
    rank 1, and of `sources`, that uses the weight as eager does.

    ```mlir
    %w = husk.pack 0 @recipe(%q, %s) planes ["scale"]
        : (!husk.tensor<64x256xi8>, !husk.tensor<64x1xf32>) -> !husk.packed<64, 256>
    ```
  }];
  let arguments = (ins I64Attr:$index, FlatSymbolRefAttr:$recipe,
                       Variadic<Husk_TensorType>:$sources, StrArrayAttr:$planes,
                       OptionalAttr<Husk_LayoutAttr>:$layout,
                       OptionalAttr<Husk_ObstacleAttr>:$obstacle,
                       OptionalAttr<FlatSymbolRefAttr>:$unfused);
  let results = (outs Husk_PackedType:$result);
  let assemblyFormat = [{
    $index $recipe `(` $sources `)` (`as` qualified($layout)^)?
    (`despite` qualified($obstacle)^)? `planes` $planes
    (`unfused` $unfused^)? attr-dict `:` functional-type($sources, $result)
  }];
  let hasVerifier = 1;
}

def Husk_Activation : I32EnumAttr<"Activation", "an activation function", [
    I32EnumAttrCase<"Relu", 1, "relu">, I32EnumAttrCase<"Silu", 2, "silu">,
    I32EnumAttrCase<"Gelu", 3, "gelu">, I32EnumAttrCase<"GeluTanh", 4, "gelu_tanh">]> {
  let cppNamespace = "::husk";
}

def Husk_DequantMatmulOp : Husk_Op<"dequant_matmul"> {
  let summary = "`linear(input, weight, bias)` with a packed weight";
  let description = [{
    `input` has any number of leading dimensions. It, `bias` and the result have
    one element type: `f32`, `bf16` or `f16`. Sums are in `f32`. The result is
    contiguous.

    On the CPU, `bias` may also have the type of the result, as a residual does,
    and `activation` is applied last.

    An input of `i8` gives the exact product in `i32`. Then there is no bias or
    activation, and the weight has no planes.

    With `transposed` the result is `input @ weight`, which is the gradient of the
    plain op's input. It reads the same packed copy, takes floats, and has no bias
    or activation.
  }];
  let arguments = (ins Arg<Husk_TensorType, "", [MemRead]>:$input,
                       Husk_PackedType:$weight,
                       Arg<Optional<Husk_TensorType>, "", [MemRead]>:$bias,
                       OptionalAttr<Husk_Activation>:$activation,
                       UnitAttr:$transposed);
  let results = (outs Res<Husk_TensorType, "", [MemAlloc]>:$result);
  let assemblyFormat = [{
    $input `,` $weight (`transposed` $transposed^)? (`bias` $bias^)?
    (`then` $activation^)? attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Husk_DequantRowsOp : Husk_Op<"dequant_rows"> {
  let summary = "`weight[indices]` with a packed weight";
  let description = [{
    `indices` are `i64`, in any shape, and negative ones count from the end. One
    that is out of range gives some row of the weight; raising an error for it is
    left to another op. The result is contiguous, in `f32`, `bf16` or `f16`.
  }];
  let arguments = (ins Arg<Husk_TensorType, "", [MemRead]>:$indices,
                       Husk_PackedType:$weight);
  let results = (outs Res<Husk_TensorType, "", [MemAlloc]>:$result);
  let assemblyFormat = [{
    $indices `,` $weight attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Husk_MapOp : Husk_Op<"map", [Husk_ChecksSymbols]> {
  let summary = "A chain of element-wise ops that runs as one kernel";
  let description = [{
    The result is that of `body`, a function of `husk.op`s that work within a row:
    arithmetic with broadcasting, and sums and concatenations along the last
    dimension. `body` takes a view of each input. Where `offsets` has -1 that is
    the input itself. Otherwise the input is contiguous, and the view starts at
    that element and has the sizes and strides of `body`'s argument.

    ```mlir
    %y = husk.map @rotate(%x, %x) offsets [0, 32]
        : (!husk.tensor<4x64xf32>, !husk.tensor<4x64xf32>) -> !husk.tensor<4x64xf32>
    ```
  }];
  let arguments = (ins FlatSymbolRefAttr:$body,
                       Arg<Variadic<Husk_TensorType>, "", [MemRead]>:$inputs,
                       DenseI64ArrayAttr:$offsets);
  let results = (outs Res<Husk_TensorType, "", [MemAlloc]>:$result);
  let assemblyFormat = [{
    $body `(` $inputs `)` `offsets` $offsets attr-dict
    `:` functional-type($inputs, $result)
  }];
}

#endif // HUSK_DIALECT_HUSK_IR_TENSOROPS_TD
