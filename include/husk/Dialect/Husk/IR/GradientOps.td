// The ops that mark a backward pass within a traced function.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_GRADIENTOPS_TD
#define HUSK_DIALECT_HUSK_IR_GRADIENTOPS_TD

include "husk/Dialect/Husk/IR/TensorOps.td"

def Husk_TangentsOp : Husk_Op<"tangents"> {
  let summary = "Begins the backward pass, with a gradient for each output";
  let description = [{
    The ops from here to `husk.gradients` are those that PyTorch's autograd ran
    for the ones before. They may read any earlier value, and write only to what
    they have made. Each result has its output's sizes and element type, and is
    contiguous. `--husk-split-backward` removes this op.

    ```mlir
    %y = husk.op "aten::exp"(%x) : (!husk.tensor<4xf32>) -> !husk.tensor<4xf32>
    %dy = husk.tangents(%y) : (!husk.tensor<4xf32>) -> !husk.tensor<4xf32>
    %dx = husk.op "aten::mul.Tensor"(%dy, %y)
        : (!husk.tensor<4xf32>, !husk.tensor<4xf32>) -> !husk.tensor<4xf32>
    husk.gradients(%dx) : !husk.tensor<4xf32>
    return %y : !husk.tensor<4xf32>
    ```
  }];
  let arguments = (ins Variadic<Husk_TensorType>:$outputs);
  let results = (outs Variadic<Husk_TensorType>:$results);
  let assemblyFormat = [{
    `(` $outputs `)` attr-dict `:` functional-type($outputs, $results)
  }];
  let hasVerifier = 1;
}

def Husk_GradientsOp : Husk_Op<"gradients"> {
  let summary = "Ends the backward pass, with the gradients of the inputs";
  let description = [{
    The caller knows which input each one is for. That need not be an argument:
    a wrapper has a gradient and no data.

    ```mlir
    husk.gradients(%dx) : !husk.tensor<4xf32>
    ```
  }];
  let arguments = (ins Variadic<Husk_TensorType>:$gradients);
  let assemblyFormat = [{
    `(` $gradients `)` attr-dict (`:` qualified(type($gradients))^)?
  }];
}

def Husk_CheckpointOp : Husk_Op<"checkpoint"> {
  let summary = "Begins, or with `end` ends, what the backward pass computes again";
  let description = [{
    It stands for `torch.utils.checkpoint`. Of the values between two such ops,
    `--husk-split-backward` saves only those that are used after them, that are
    random, or that are written to. Nested ones count as a part of the outermost.

    ```mlir
    husk.checkpoint
    husk.checkpoint end
    ```
  }];
  let arguments = (ins UnitAttr:$end);
  let assemblyFormat = "(`end` $end^)? attr-dict";
}

#endif // HUSK_DIALECT_HUSK_IR_GRADIENTOPS_TD
