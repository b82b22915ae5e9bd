// The named pipelines between the stages of a program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;

void husk::buildDesugarPipeline(OpPassManager &manager) {
  // Dispatch depends on classes alone, so it is resolved once in each function,
  // before inlining multiplies it.
  manager.addPass(createResolveDispatchPass());
  manager.addPass(createResolveAttributesPass());
  // What is dead must not become an argument.
  manager.addNestedPass<func::FuncOp>(
      createDropDeadOpsPass({.keepChecks = true}));
  manager.addPass(createFlattenSignaturePass());
  // Some ops fed only objects, which are now gone.
  manager.addNestedPass<func::FuncOp>(
      createDropDeadOpsPass({.keepChecks = true}));
}

void husk::buildFusePipeline(OpPassManager &manager) {
  manager.addNestedPass<func::FuncOp>(createRemoveMutationPass());
  manager.addNestedPass<func::FuncOp>(createSplitBatchesPass());
  manager.addNestedPass<func::FuncOp>(createNormalizeIntegerProductsPass());
  manager.addPass(createFuseDequantMatmulPass());
  manager.addNestedPass<func::FuncOp>(createDropDeadOpsPass());
  manager.addPass(createCSEPass());
}

void husk::buildOptimizePipeline(OpPassManager &manager) {
  manager.addPass(createBoundAttentionPass());
  manager.addPass(createCollapseViewsPass());
  // A view that is dead must not count as a use that ends a chain.
  manager.addNestedPass<func::FuncOp>(createDropDeadOpsPass());
  manager.addPass(createShareValuesPass());
  manager.addPass(createFuseEpiloguesPass());
  manager.addPass(createFuseElementwisePass());
  manager.addNestedPass<func::FuncOp>(createDropDeadOpsPass());
  // Last, since the passes above stop at a write.
  manager.addPass(createOverwriteGradientsPass());
}

void husk::registerHuskPipelines() {
  PassPipelineRegistration<>(
      "husk-optimize", "Speed up what lies between the products of fused IR",
      buildOptimizePipeline);
  PassPipelineRegistration<>(
      "husk-desugar",
      "Remove classes, objects and handlers, and leave ops on plain tensors",
      buildDesugarPipeline);
  PassPipelineRegistration<>(
      "husk-fuse", "Fuse the products with quantized weights in desugared IR",
      buildFusePipeline);
}
