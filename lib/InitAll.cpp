// Registers what Husk's tools have in common.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/InitAll.h"
#include "husk/Conversion/Passes.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "husk/Pipelines.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Target/LLVM/NVVM/Target.h"

using namespace mlir;

void husk::registerDialects(DialectRegistry &registry) {
  registry
      .insert<HuskDialect, arith::ArithDialect, func::FuncDialect,
              gpu::GPUDialect, LLVM::LLVMDialect, NVVM::NVVMDialect,
              cf::ControlFlowDialect, linalg::LinalgDialect,
              tensor::TensorDialect, math::MathDialect, memref::MemRefDialect,
              scf::SCFDialect, ub::UBDialect, vector::VectorDialect>();
  NVVM::registerNVVMTargetInterfaceExternalModels(registry);
}

void husk::registerPasses() {
  registerHuskTransformPasses();
  registerHuskConversionPasses();
  registerPipelines();
}
