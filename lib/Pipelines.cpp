// The named pipelines between the levels of a program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Pipelines.h"
#include "husk/Conversion/Passes.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/Transforms/Passes.h"

using namespace mlir;
using namespace husk;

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
  manager.addPass(createCheckLevelPass({Level::Tensors}));
}

void husk::buildFusePipeline(OpPassManager &manager) {
  manager.addNestedPass<func::FuncOp>(createRemoveMutationPass());
  manager.addNestedPass<func::FuncOp>(createRouteProductsPass());
  manager.addNestedPass<func::FuncOp>(createDistributeProductsPass());
  // A rotation that is no longer needed would pass for a product of its own.
  manager.addNestedPass<func::FuncOp>(createDropDeadOpsPass());
  manager.addNestedPass<func::FuncOp>(createSplitBatchesPass());
  manager.addNestedPass<func::FuncOp>(createNormalizeIntegerProductsPass());
  manager.addPass(createFuseDequantMatmulPass());
  manager.addNestedPass<func::FuncOp>(createDropDeadOpsPass());
  manager.addPass(createCSEPass());
  manager.addPass(createCheckLevelPass({Level::Fused}));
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

void husk::buildLowerPipeline(OpPassManager &manager,
                              const CompileOptions &options) {
  manager.addPass(createConvertHuskToCPUPass(
      {.cpu = options.cpu, .precision = options.precision}));
  if (options.optimize)
    manager.addPass(createGroupKernelsPass());
  manager.addPass(createConvertHuskToCUDAPass({.tuning = options.tuning,
                                               .gpu = options.gpu,
                                               .frozen = options.freeze}));
  manager.addPass(createMergeLaunchesPass());
  manager.addPass(createPlanMemoryPass());
  if (options.freeze)
    manager.addPass(createFreezeWeightsPass());
  manager.addPass(createCheckLevelPass({Level::Executable}));
}

void husk::buildCompilePipeline(OpPassManager &manager,
                                const CompileOptions &options) {
  buildDesugarPipeline(manager);
  if (options.stage >= Stage::Fused)
    manager.addPass(createSplitBackwardPass(
        {.tangents = llvm::to_vector_of<unsigned>(options.tangents)}));
  if (options.moveToGPU)
    manager.addPass(createMoveToGPUPass());
  if (!options.fuse)
    manager.addNestedPass<func::FuncOp>(createExpandProductsPass());
  if (options.stage < Stage::Fused || !options.fuse)
    return;
  buildFusePipeline(manager);
  if (options.optimize)
    buildOptimizePipeline(manager);
  if (options.stage == Stage::Kernels)
    buildLowerPipeline(manager, options);
}

namespace {

struct Flags : PassPipelineOptions<Flags> {
  CompileOptions get() const {
    return {stage,     precision,
            cpu,       gpu,
            tuning,    fuse,
            optimize,  freeze,
            moveToGPU, {tangents.begin(), tangents.end()}};
  }

  const CompileOptions defaults;
  Option<Stage> stage{
      *this, "emit", llvm::cl::init(defaults.stage),
      llvm::cl::values(clEnumValN(Stage::Desugared, "desugared", ""),
                       clEnumValN(Stage::Fused, "fused", ""),
                       clEnumValN(Stage::Kernels, "kernels", ""))};
  Option<Precision> precision{*this, "precision",
                              llvm::cl::init(defaults.precision),
                              getPrecisionValues()};
  Option<std::string> cpu{*this, "cpu", llvm::cl::init(defaults.cpu)};
  Option<std::string> gpu{*this, "gpu", llvm::cl::init(defaults.gpu)};
  Option<std::string> tuning{*this, "tuning"};
  Option<bool> fuse{*this, "fuse", llvm::cl::init(defaults.fuse)};
  Option<bool> optimize{*this, "optimize", llvm::cl::init(defaults.optimize)};
  Option<bool> freeze{*this, "freeze"};
  Option<bool> moveToGPU{*this, "move-to-gpu"};
  ListOption<unsigned> tangents{*this, "tangents"};
};

} // namespace

void husk::registerPipelines() {
  PassPipelineRegistration<>(
      "husk-desugar",
      "Remove classes, objects and handlers, and leave ops on plain tensors",
      buildDesugarPipeline);
  PassPipelineRegistration<>(
      "husk-fuse", "Fuse the products with quantized weights in desugared IR",
      buildFusePipeline);
  PassPipelineRegistration<>(
      "husk-optimize", "Speed up what lies between the products of fused IR",
      buildOptimizePipeline);
  PassPipelineRegistration<Flags>(
      "husk-lower", "Generate the kernels of fused IR, and plan their launches",
      [](OpPassManager &manager, const Flags &flags) {
        buildLowerPipeline(manager, flags.get());
      });
  PassPipelineRegistration<Flags>(
      "husk-compile", "Run the passes of husk-compile, with its flags",
      [](OpPassManager &manager, const Flags &flags) {
        buildCompilePipeline(manager, flags.get());
      });
}
