// The ops that stand for several of PyTorch's, and that get generated kernels.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_FUSEDOPS_TD
#define HUSK_DIALECT_HUSK_IR_FUSEDOPS_TD

include "husk/Dialect/Husk/IR/TensorOps.td"

def Husk_PackOp : Husk_Op<"pack", [
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>, Husk_ChecksSymbols]> {
  let summary = "The packed copy of a quantized weight";
  let description = [{
    `recipe` is a function of `sources` alone. It returns the codes, and after
    them the planes that `planes` names, so that the weight is
    `(codes - zero) * scale + offset`. Each has the weight's elements in
    row-major order, in any shape, and is usually a broadcast view. A plane that is
    computed from codes also comes in that form, as `"scale.codes"`, `"scale.scale"` and
    so on. A `sparse` weight has no planes, and is mostly zeros.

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
                       OptionalAttr<FlatSymbolRefAttr>:$unfused, UnitAttr:$sparse);
  let results = (outs Husk_PackedType:$result);
  let assemblyFormat = [{
    $index $recipe `(` $sources `)` (`as` qualified($layout)^)?
    (`despite` qualified($obstacle)^)? `planes` $planes (`sparse` $sparse^)?
    (`unfused` $unfused^)? attr-dict `:` functional-type($sources, $result)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// For a name in `planes`: the plane that it is a term of, or `Term::Whole`, and
    /// which term it is. Nothing if there is no such name.
    static ::std::optional<::std::pair<::husk::Term, ::husk::Term>>
    parsePlane(::llvm::StringRef name);
  }];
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

    ```mlir
    %y = husk.dequant_matmul %x, %w bias %b then relu
        : (!husk.tensor<?x256xf32>, !husk.packed<64, 256>, !husk.tensor<64xf32>)
        -> !husk.tensor<?x64xf32>
    ```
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

def Husk_RoutedMatmulOp : Husk_Op<"routed_matmul"> {
  let summary = "`linear` of each group of rows with a packed matrix of its own";
  let description = [{
    `input` is a matrix, and `ends` is a vector of `i32` that says where each group of
    its rows ends, as for `aten::_grouped_mm`. An end is taken to be no less than the one
    before, and no more than the rows. Rows after the last end give zeros.

    The weight is a matrix for each group, one below the other, and each is padded to a
    multiple of 32 rows. Those of empty groups are not read. The types, and `transposed`,
    are as for `husk.dequant_matmul` with floats.

    ```mlir
    %y = husk.routed_matmul %x, %w by %ends
        : (!husk.tensor<?x256xf32>, !husk.packed<512, 256>, !husk.tensor<8xi32>)
        -> !husk.tensor<?x60xf32>
    ```
  }];
  let arguments = (ins Arg<Husk_TensorType, "", [MemRead]>:$input,
                       Husk_PackedType:$weight,
                       Arg<Husk_TensorType, "", [MemRead]>:$ends,
                       UnitAttr:$transposed);
  let results = (outs Res<Husk_TensorType, "", [MemAlloc]>:$result);
  let assemblyFormat = [{
    $input `,` $weight (`transposed` $transposed^)? `by` $ends attr-dict
    `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// So that each matrix starts a panel of the CPU's, and a strip of a GPU's.
    static constexpr int64_t kRowMultiple = 32;
    /// The rows of one matrix, without its padding.
    int64_t getMatrixRows() {
      return (getTransposed() ? getInput().getType() : getType()).getShape().back();
    }
  }];
}

def Husk_DequantRowsOp : Husk_Op<"dequant_rows"> {
  let summary = "`weight[indices]` with a packed weight";
  let description = [{
    `indices` are `i64`, in any shape, and negative ones count from the end. One
    that is out of range gives some row of the weight; raising an error for it is
    left to another op. The result is contiguous, in `f32`, `bf16` or `f16`.

    ```mlir
    %y = husk.dequant_rows %ids, %w
        : (!husk.tensor<?xi64>, !husk.packed<64, 256>) -> !husk.tensor<?x256xf32>
    ```
  }];
  let arguments = (ins Arg<Husk_TensorType, "", [MemRead]>:$indices,
                       Husk_PackedType:$weight);
  let results = (outs Res<Husk_TensorType, "", [MemAlloc]>:$result);
  let assemblyFormat = [{
    $indices `,` $weight attr-dict `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

def Husk_MapOp : Husk_Op<"map", [IsolatedFromAbove]> {
  let summary = "Computes each row of its result from the same row of its inputs";
  let description = [{
    A row is the last dimension, and the inputs are broadcast along the others.
    `body` has an argument for each input, and yields a row of the result. A row
    is a vector, or a scalar if it has one element. The body may contain:

    | Ops | For |
    |---|---|
    | `arith.extf`, `arith.truncf` | All arithmetic is in `f32`. These round where eager does |
    | `arith.constant` of one value, `addf`, `subf`, `mulf`, `divf`, `negf`, `minimumf`, `maximumf`, `cmpf`, `select` | |
    | `math.absf`, `sqrt`, `exp`, `tanh`, `erfc`, `roundeven`, `floor` | |
    | `arith.fptosi`, `sitofp` | Codes of `i8`. Those of `f8E4M3FN` and `f8E5M2` take `truncf` and `extf` |
    | `vector.reduction` with `add` or `maximumf` | The sum or the maximum of a row |
    | `vector.broadcast` of a scalar | |
    | `vector.insert_strided_slice` | Concatenation |

    The body sees each input through one of `views`. Where `offsets` has -1 that
    is the input itself. Otherwise the input is contiguous, and the view starts at
    that element.

    ```mlir
    %y = husk.map (%x) offsets [-1] views [!husk.tensor<4x64xf32>]
        : (!husk.tensor<4x64xf32>) -> !husk.tensor<4x64xf32> {
    ^bb0(%row: vector<64xf32>):
      %max = vector.reduction <maximumf>, %row : vector<64xf32> into f32
      %wide = vector.broadcast %max : f32 to vector<64xf32>
      %shifted = arith.subf %row, %wide : vector<64xf32>
      husk.yield %shifted : vector<64xf32>
    }
    ```
  }];
  let arguments = (ins Arg<Variadic<Husk_TensorType>, "", [MemRead]>:$inputs,
                       DenseI64ArrayAttr:$offsets, TypeArrayAttr:$views);
  let results = (outs Res<Husk_TensorType, "", [MemAlloc]>:$result);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = [{
    ` ` `(` $inputs `)` `offsets` $offsets `views` $views attr-dict
    `:` functional-type($inputs, $result) $body
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// The type of a row of `tensor` in a body.
    static ::mlir::Type getRowType(::husk::TensorType tensor);
    ::husk::TensorType getView(unsigned input) {
      return ::llvm::cast<::husk::TensorType>(
          ::llvm::cast<::mlir::TypeAttr>(getViews()[input]).getValue());
    }
    ::mlir::Value getYielded() { return getBody().front().back().getOperand(0); }
    bool hasReduction();
    /// Whether each element comes from the same elements of the inputs alone,
    /// and all are activations.
    bool isElementwise();
  }];
}

def Husk_AttentionOp : Husk_Op<"attention", [AttrSizedOperandSegments]> {
  let summary = "`softmax(query @ keys.mT * scale + mask) @ values`";
  let description = [{
    The first three are batch by heads by rows by width. The heads of the query
    are a multiple of those of the keys, and each run of them shares one head of
    keys and values. Without `scale` it is one over the root of the width.

    `mask` is broadcast to batch by heads by queries by keys. It may be
    of `i1`, where false stands for minus infinity. A query that sees no key gives
    zeros. The keys after the last that some query sees need not be read.

    On the CPU, where `suitsCPUKernels` holds, there may be more. With `causal`, a query
    sees no key after its own position. With `slots`, of `i64`, the batch has those rows of
    the keys and the values; one that is out of range gives some row. With `scales` they
    are `i8`, times an `f32` for each key and for each value.

    ```mlir
    %y = husk.attention %q, %k, %v mask %mask
        : (!husk.tensor<1x4x1x16xf32>, !husk.tensor<1x2x99x16xf32>,
           !husk.tensor<1x2x99x16xf32>, !husk.tensor<99xf32>) -> !husk.tensor<1x4x1x16xf32>
    ```
  }];
  let arguments = (ins Arg<Husk_TensorType, "", [MemRead]>:$query,
                       Arg<Husk_TensorType, "", [MemRead]>:$keys,
                       Arg<Husk_TensorType, "", [MemRead]>:$values,
                       Arg<Optional<Husk_TensorType>, "", [MemRead]>:$mask,
                       Optional<F64>:$scale,
                       Arg<Optional<Husk_TensorType>, "", [MemRead]>:$slots,
                       Arg<Variadic<Husk_TensorType>, "", [MemRead]>:$scales,
                       UnitAttr:$causal);
  let results = (outs Res<Husk_TensorType, "", [MemAlloc]>:$result);
  let assemblyFormat = [{
    $query `,` $keys `,` $values (`mask` $mask^)? (`scale` $scale^)? (`at` $slots^)?
    (`times` `(` $scales^ `)`)? (`causal` $causal^)? attr-dict
    `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    enum Dim : uint8_t { Batch, Heads, Rows, Width };
    /// What about these operands the op does not take. Null if it takes them.
    static const char *findFault(::mlir::Value query, ::mlir::Value keys,
                                 ::mlir::Value values, ::mlir::Value mask);
    /// Nothing if it is known only at run time.
    ::std::optional<double> findFixedScale();
    /// Whether the CPU has kernels for an op with a fixed scale and these types.
    static bool suitsCPUKernels(::husk::TensorType query, ::husk::TensorType result,
                                ::mlir::Value mask);
    /// Whether PyTorch's operator can't take its place.
    bool needsKernel();
  }];
}

def Husk_GroupOp : Husk_Op<"group", [RecursiveMemoryEffects, NoRegionArguments]> {
  let summary = "Ops on a GPU that are to be one launch";
  let description = [{
    It means what its body does. That is one of:

    - Maps and `husk.put_rows`. Each row reads only the same row of an earlier
      result.
    - Products of one input, whose weights have one layout. A map without
      reductions or concatenations may follow, if it is their only use.
    - One `husk.attention`.

    ```mlir
    %a, %b = husk.group {
      %0 = husk.dequant_matmul %x, %keys
          : (!husk.tensor<1x256xf16, device "cuda">, !husk.packed<64, 256, device "cuda">)
          -> !husk.tensor<1x64xf16, device "cuda">
      %1 = husk.dequant_matmul %x, %values
          : (!husk.tensor<1x256xf16, device "cuda">, !husk.packed<64, 256, device "cuda">)
          -> !husk.tensor<1x64xf16, device "cuda">
      husk.yield %0, %1
          : !husk.tensor<1x64xf16, device "cuda">, !husk.tensor<1x64xf16, device "cuda">
    } : !husk.tensor<1x64xf16, device "cuda">, !husk.tensor<1x64xf16, device "cuda">
    ```
  }];
  let results = (outs Variadic<Husk_TensorType>:$results);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = "$body attr-dict (`:` qualified(type($results))^)?";
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// Moves `ops`, which are in order, into a group where the last one is.
    static GroupOp enclose(::llvm::ArrayRef<::mlir::Operation *> ops);
    ::mlir::ValueRange getYielded() { return getBody().front().back().getOperands(); }
  }];
}

def Husk_PutRowsOp : Husk_Op<"put_rows", [HasParent<"GroupOp">]> {
  let summary = "`target.index_copy_(dim, indices, source)`, as into a cache";
  let description = [{
    `target` is contiguous, and `dim` is not its last dimension. `offset` and `view`
    say how `source` is seen, as for `husk.map`. An index that is out of range stops
    the kernel, as it does PyTorch's.

    ```mlir
    husk.put_rows %new offset -1 view !husk.tensor<2x1x64xf16> into %cache[1] at %position
        : !husk.tensor<2x1x64xf16>, !husk.tensor<2x99x64xf16>, !husk.tensor<1xi64>
    ```
  }];
  let arguments = (ins Arg<Husk_TensorType, "", [MemRead]>:$source,
                       Arg<Husk_TensorType, "", [MemWrite]>:$target,
                       Arg<Husk_TensorType, "", [MemRead]>:$indices,
                       SI64Attr:$offset, TypeAttrOf<Husk_TensorType>:$view, I64Attr:$dim);
  let assemblyFormat = [{
    $source `offset` $offset `view` $view `into` $target `[` $dim `]` `at` $indices attr-dict
    `:` qualified(type($source)) `,` qualified(type($target)) `,` qualified(type($indices))
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// What about these operands the op does not take. Null if it takes them.
    static const char *findFault(::husk::TensorType view, ::husk::TensorType target,
                                 ::husk::TensorType indices, int64_t dim);
  }];
}

#endif // HUSK_DIALECT_HUSK_IR_FUSEDOPS_TD
