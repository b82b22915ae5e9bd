// The passes that lower fused ops to generated kernels, or to upstream dialects.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

include "mlir/Pass/PassBase.td"

def ConvertHuskToCPUPass : Pass<"husk-to-cpu", "::mlir::ModuleOp"> {
  let summary = "Generate a vectorized kernel for each husk.dequant_matmul";
  let description = [{
    Each product on the CPU whose weight has a layout becomes two `husk.launch` ops: one
    prepares the activations, and one multiplies. A `husk.dequant_rows` becomes
    one launch, and so does a `husk.map`. The kernels go into the nested module `@kernels`, in the `vector`,
    `scf`, `arith` and `memref` dialects. Sizes are arguments, so all products of
    one layout and dtype share them.

    A product whose weight has not been measured yet is left as it is.

    Examples: [husk-to-cpu.mlir](../../test/Conversion/husk-to-cpu.mlir).
  }];
  let options = [
    Option<"cpu", "cpu", "std::string", [{"native"}],
           "LLVM's name for the processor to generate code for">,
    Option<"precision", "precision", "::husk::Precision",
           "::husk::Precision::Default", "How kernels treat activations",
           "::husk::getPrecisionValues()">];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::memref::MemRefDialect",
    "::mlir::scf::SCFDialect", "::mlir::vector::VectorDialect",
    "::mlir::math::MathDialect", "::mlir::LLVM::LLVMDialect"];
}

def ConvertHuskToCUDAPass : Pass<"husk-to-cuda", "::mlir::ModuleOp"> {
  let summary = "Generate CUDA kernels for the fused ops that are on a GPU";
  let description = [{
    Each product or lookup whose weight has a layout becomes a
    `husk.checked_call`. It has a function for each range of rows that the input
    can have: for few rows these launch a fused kernel, and for many they
    decode the weight and call PyTorch's product. The kernels go into the
    `gpu.module` `@gpu_kernels`, in the `gpu`, `nvvm`, `vector`, `scf` and `arith`
    dialects. Sizes are arguments, so all products of one layout, dtype and
    schedule share them. A schedule comes from the table for the architecture if
    that lists the weight, and otherwise from heuristics.

    Each `husk.group`, each other map, and attention for up to 8 queries also become a
    `husk.checked_call`, of one kernel. It is checked against the same ops one by one,
    with PyTorch's operators in the place of maps and of attention.

    Each `aten::_int_mm` on a GPU becomes `husk::int_mm`, which takes any sizes.

    Examples: [husk-to-cuda.mlir](../../test/Conversion/husk-to-cuda.mlir).
  }];
  let options = [
    Option<"tuning", "tuning", "std::string", "",
           "A table of schedules, in the place of the architecture's own">,
    Option<"gpu", "gpu", "std::string", [{"sm_80"}],
           "The architecture to generate code for: sm_80 or later">,
    Option<"frozen", "frozen", "bool", "false",
           "Check fused kernels against the decoded weight, and use no sources">];
  let dependentDialects = [
    "::mlir::arith::ArithDialect", "::mlir::func::FuncDialect",
    "::mlir::gpu::GPUDialect", "::mlir::math::MathDialect", "::mlir::scf::SCFDialect",
    "::mlir::vector::VectorDialect", "::mlir::LLVM::LLVMDialect",
    "::mlir::NVVM::NVVMDialect"];
}

def ConvertHuskToLinalgPass : Pass<"convert-husk-to-linalg", "::mlir::ModuleOp"> {
  let summary = "Leave only upstream dialects, with linalg on tensors";
  let description = [{
    Takes the level of tensors, or the fused one. Weights stay quantized: the
    arguments are the same tensors, each with a `husk.name`, and the ops that decode
    them become loops like any other. Integers lose their signedness.

    Tensors become values. For each argument that the program writes to, it also
    returns what that holds afterwards, under the argument's `husk.name`. Arguments
    must not overlap. The guards on Python's objects and the write-backs are dropped,
    and a guard on sizes or values becomes a `cf.assert`, as does the range of an index.

    It knows the operators that have a meaning in `Operators.def`: element-wise
    arithmetic, views, lookups, reductions, products and attention. Any other is an
    error at the line that called it.

    Examples: [husk-to-linalg.mlir](../../test/Conversion/husk-to-linalg.mlir).
  }];
  let dependentDialects = [
    "::mlir::cf::ControlFlowDialect", "::mlir::linalg::LinalgDialect",
    "::mlir::math::MathDialect", "::mlir::scf::SCFDialect", "::mlir::tensor::TensorDialect"];
}
