// The ops that run generated kernels.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_KERNELOPS_TD
#define HUSK_DIALECT_HUSK_IR_KERNELOPS_TD

include "husk/Dialect/Husk/IR/FusedOps.td"

def Husk_AllocOp : Husk_Op<"alloc"> {
  let summary = "An uninitialized contiguous tensor";
  let description = [{
    Allocations with the same `buffer` have the same type and sizes, and are never
    in use at once. They get one tensor, which is kept from call to call.

    ```mlir
    %y = husk.alloc(%rows) : !husk.tensor<?x64xf32>
    ```
  }];
  let arguments = (ins Variadic<I64>:$dynamicSizes,
                       OptionalAttr<I64Attr>:$buffer);
  let results = (outs Res<Husk_TensorType, "", [MemAlloc]>:$result);
  let assemblyFormat = [{
    `(` $dynamicSizes `)` (`in` $buffer^)? attr-dict `:` qualified(type($result))
  }];
  let hasVerifier = 1;
}

def Husk_LaunchOp : Husk_Op<"launch", [
    AttrSizedOperandSegments, Husk_ChecksSymbols]> {
  let summary = "Runs a generated kernel on PyTorch's thread pool";
  let description = [{
    The range from 0 to `tasks` is split among the threads, in pieces of at least
    `grain`. The kernel takes the two ends of its piece and `scalars` as `index`
    values, and then `inputs` and `outputs` as one-dimensional memrefs. Inputs
    are made contiguous first; outputs must be.

    With `with_next`, it runs together with the launch right after it, which must
    not depend on it.

    ```mlir
    husk.launch @kernels::@scale(%columns) tasks %rows grain %grain
        ins(%x : !husk.tensor<4xf32>) outs(%y : !husk.tensor<4xf32>)
    ```
  }];
  let arguments = (ins
    SymbolRefAttr:$kernel, I64:$tasks, I64:$grain, Variadic<I64>:$scalars,
    Arg<Variadic<AnyTypeOf<[Husk_TensorType, Husk_PackedType]>>, "",
        [MemRead]>:$inputs,
    Arg<Variadic<Husk_TensorType>, "", [MemWrite]>:$outputs,
    UnitAttr:$withNext);
  let assemblyFormat = [{
    $kernel `(` $scalars `)` `tasks` $tasks `grain` $grain
    `ins` `(` $inputs `:` type($inputs) `)`
    `outs` `(` $outputs `:` qualified(type($outputs)) `)`
    (`with_next` $withNext^)? attr-dict
  }];
  let hasVerifier = 1;
}

def Husk_MapLaunchOp : Husk_Op<"map_launch", [Husk_ChecksSymbols]> {
  let summary = "Runs the kernel of a `husk.map` on PyTorch's thread pool";
  let description = [{
    The rows of `output` are split among the threads. The kernel takes the two
    ends of its piece, the leading sizes of `output`, the strides along those of
    each view and of `output`, and then all of them as memrefs. `offsets` and
    `views` say how each input is viewed, as for `husk.map`.

    ```mlir
    husk.map_launch @kernels::@map_0 ins(%x : !husk.tensor<4xf32>) offsets [-1]
        views [!husk.tensor<4xf32>] outs(%y : !husk.tensor<4xf32>)
    ```
  }];
  let arguments = (ins
    SymbolRefAttr:$kernel, Arg<Variadic<Husk_TensorType>, "", [MemRead]>:$inputs,
    DenseI64ArrayAttr:$offsets, TypeArrayAttr:$views,
    Arg<Husk_TensorType, "", [MemWrite]>:$output);
  let assemblyFormat = [{
    $kernel `ins` `(` $inputs `:` qualified(type($inputs)) `)` `offsets` $offsets
    `views` $views `outs` `(` $output `:` qualified(type($output)) `)` attr-dict
  }];
}

def Husk_GPULaunchOp : Husk_Op<"gpu_launch", [
    AttrSizedOperandSegments, Husk_ChecksSymbols]> {
  let summary = "Runs a generated kernel on PyTorch's current CUDA stream";
  let description = [{
    `kernel` is a `gpu.func`, which says how many threads and how much shared
    memory a block has. It takes `scalars` as `i32`, and then `inputs` and
    `outputs` as pointers. Inputs are made contiguous and aligned to 16 bytes
    first, and so are outputs, which are then copied back. All are on one GPU. An
    empty grid does nothing.

    With `counts` it takes one more pointer, to 65536 counters of `i32`. They are zero,
    and it must leave them so. No kernel that could run at the same time has them.

    ```mlir
    husk.gpu_launch @gpu_kernels::@scale(%columns) grid(%rows, %one, %one)
        ins(%x : !husk.tensor<1x256xf16, device "cuda">)
        outs(%y : !husk.tensor<1x256xf16, device "cuda">)
    ```
  }];
  let arguments = (ins
    SymbolRefAttr:$kernel, I64:$gridX, I64:$gridY, I64:$gridZ,
    Variadic<I64>:$scalars,
    Arg<Variadic<AnyTypeOf<[Husk_TensorType, Husk_PackedType]>>, "",
        [MemRead]>:$inputs,
    Arg<Variadic<Husk_TensorType>, "", [MemWrite]>:$outputs,
    UnitAttr:$counts);
  let assemblyFormat = [{
    $kernel `(` $scalars `)` `grid` `(` $gridX `,` $gridY `,` $gridZ `)`
    `ins` `(` $inputs `:` type($inputs) `)`
    `outs` `(` $outputs `:` qualified(type($outputs)) `)` (`counts` $counts^)? attr-dict
  }];
  let hasVerifier = 1;
}

def Husk_CheckedCallOp : Husk_Op<"checked_call", [
    AttrSizedOperandSegments, Husk_ChecksSymbols]> {
  let summary = "Calls the kernels that suit the input, once they have passed a check";
  let description = [{
    The rows of `input` choose among `callees`: the first whose entry in `limits` is no
    less, or else the last, which has no entry. A callee takes all operands but
    `sources`. It may write to each of `targets`, as `index_copy_` does with the
    corresponding ones of `dims` and `indices`.

    Before a callee first runs on a device, the runtime compares it on random floats
    with `unfused`, which takes `sources` in the place of `weights`. If the two
    differ, it warns, and calls `unfused` in that callee's place from then on. It also
    does so whenever a target overlaps another operand. Without `unfused` there is no
    check. It may also be the last of the callees.

    `kernel` names the callees' kernel in that warning. Without it they are those of a
    single packed weight, and take an input of any number of rows. So do they with `rows`,
    which is how many a weight has that is decoded from the tensors `weights`.

    ```mlir
    %y = husk.checked_call [@few, @many] up to [8] (%x, %w) else @unfused(%q)
        : (!husk.tensor<?x256xf16, device "cuda">, !husk.packed<64, 256, device "cuda">,
           !husk.tensor<64x256xi8, device "cuda">) -> !husk.tensor<?x64xf16, device "cuda">
    ```
  }];
  let arguments = (ins
    FlatSymbolRefArrayAttr:$callees, DenseI64ArrayAttr:$limits,
    OptionalAttr<FlatSymbolRefAttr>:$unfused, Arg<Husk_TensorType, "", [MemRead]>:$input,
    Arg<Variadic<AnyTypeOf<[Husk_TensorType, Husk_PackedType]>>, "",
        [MemRead]>:$weights,
    Arg<Variadic<Husk_TensorType>, "", [MemRead]>:$others,
    Arg<Variadic<Husk_TensorType>, "", [MemRead]>:$indices,
    Arg<Variadic<Husk_TensorType>, "", [MemWrite]>:$targets,
    Arg<Variadic<AnyTypeOf<[Husk_TensorType, Husk_PackedType]>>, "",
        [MemRead]>:$sources,
    DefaultValuedAttr<DenseI64ArrayAttr, "{}">:$dims, OptionalAttr<StrAttr>:$kernel,
    OptionalAttr<I64Attr>:$rows);
  let results = (outs Res<Variadic<Husk_TensorType>, "", [MemAlloc]>:$results);
  let assemblyFormat = [{
    $callees `up` `to` $limits ` ` `(` $input (`,` $weights^)? `)` (`with` `(` $others^ `)`)?
    (`at` `(` $indices^ `)` `of` `(` $targets `)` `along` $dims)?
    (`else` $unfused^ `(` $sources `)`)? (`named` $kernel^)? (`rows` $rows^)? attr-dict
    `:` functional-type(operands, results)
  }];
  let hasVerifier = 1;
}

#endif // HUSK_DIALECT_HUSK_IR_KERNELOPS_TD
