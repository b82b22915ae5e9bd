// The uses of a weight whose elements a kernel computes as it needs them.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_DECODEOPS_TD
#define HUSK_DIALECT_HUSK_IR_DECODEOPS_TD

include "husk/Dialect/Husk/IR/TensorOps.td"

def Husk_DecodeOp : Husk_Op<"decode", [
    IsolatedFromAbove, AttrSizedOperandSegments, Husk_ChecksSymbols]> {
  let summary = "`linear(input, weight)` or `weight[input]`, with a formula for the weight";
  let description = [{
    The weight has `rows` rows and `columns` columns, and is never written out. `body`
    takes a row and a column as `index` values, and each of `tensors` as a builtin
    tensor. It yields that element of the weight in `f32`. It may contain `tensor.extract`,
    `husk.position`, and the ops of `arith` and `math` on scalars. Each `index` is at least
    0 and less than 2^31, and is multiplied and divided by constants alone.

    With an `input` of floats the op is as `husk.dequant_matmul`, and with one of `i64` as
    `husk.dequant_rows`. `use` numbers it among the program's uses of quantized weights.
    With `ends` it is as `husk.routed_matmul`. Then each matrix has `rows` rows, and the
    body's row counts through all of them. On a GPU, `unfused` and its `sources` are as for `husk.pack`.

    ```mlir
    %y = husk.decode %x by 64 x 256 from (%q) use 0
        : (!husk.tensor<?x256xf32>, !husk.tensor<64x256xi8>) -> !husk.tensor<?x64xf32> {
    ^bb0(%row: index, %column: index, %codes: tensor<64x256xi8>):
      %code = tensor.extract %codes[%row, %column] : tensor<64x256xi8>
      %value = arith.sitofp %code : i8 to f32
      %curved = math.tanh %value : f32
      husk.yield %curved : f32
    }
    ```
  }];
  let arguments = (ins
    Arg<Husk_TensorType, "", [MemRead]>:$input,
    Arg<Optional<Husk_TensorType>, "", [MemRead]>:$ends,
    Arg<Variadic<Husk_TensorType>, "", [MemRead]>:$tensors,
    Arg<Variadic<Husk_TensorType>, "", [MemRead]>:$sources,
    ConfinedAttr<I64Attr, [IntPositive]>:$rows, ConfinedAttr<I64Attr, [IntPositive]>:$columns,
    OptionalAttr<I64Attr>:$use, OptionalAttr<FlatSymbolRefAttr>:$unfused);
  let results = (outs Res<Husk_TensorType, "", [MemAlloc]>:$result);
  let regions = (region SizedRegion<1>:$body);
  let assemblyFormat = [{
    $input (`in` $ends^)? `by` $rows `x` $columns `from` `(` $tensors `)` (`use` $use^)?
    (`else` $unfused^ `(` $sources `)`)? attr-dict
    `:` functional-type(operands, results) $body
  }];
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    /// No tensor of a kernel has more elements.
    static constexpr int64_t kMaxElements = INT32_MAX;

    /// The type of `tensor` in a body. Null if a kernel can't read it.
    static ::mlir::RankedTensorType getBodyType(::husk::TensorType tensor);
    /// Whether `op` may be a part of a body.
    static bool takes(::mlir::Operation *op);

    bool isLookup() { return getInput().getType().getElementType().isInteger(); }
    int64_t getNumMatrices() { return getEnds() ? getEnds().getType().getShape()[0] : 1; }
    /// The rows, or with 1 the columns.
    int64_t getSize(unsigned axis) {
      return (axis ? getColumnsAttr() : getRowsAttr()).getInt();
    }
  }];
}

def Husk_PositionOp : Husk_Op<"position", [NoMemoryEffect, HasParent<"DecodeOp">]> {
  let summary = "A number from a tensor, as an index along a dimension";
  let description = [{
    If `value` is not from 0 to less than `size`, the `husk.decode` raises an error, as
    PyTorch does for an index that is out of range.

    ```mlir
    %entry = husk.position %code in 16
    ```
  }];
  let arguments = (ins I64:$value, ConfinedAttr<I64Attr, [IntPositive]>:$size);
  let results = (outs Index:$result);
  let assemblyFormat = "$value `in` $size attr-dict";
}

#endif // HUSK_DIALECT_HUSK_IR_DECODEOPS_TD
