// The named pipelines between the levels of a program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PIPELINES_H
#define HUSK_PIPELINES_H

#include "husk/Conversion/Precision.h"
#include "mlir/Pass/PassManager.h"

#include <string>
#include <vector>

namespace husk {

/// `--husk-desugar`: from objects to tensors.
void buildDesugarPipeline(mlir::OpPassManager &manager);

/// `--husk-fuse`: from tensors to fused products.
void buildFusePipeline(mlir::OpPassManager &manager);

/// `--husk-optimize`: speeds up what lies between the products.
void buildOptimizePipeline(mlir::OpPassManager &manager);

/// Where a compilation stops.
enum class Stage : uint8_t { Desugared, Fused, Kernels };

/// docs/tools.md describes these, as the flags of husk-compile.
struct CompileOptions {
  Stage stage = Stage::Kernels;
  Precision precision = Precision::Default;
  std::string cpu = "native", gpu = "sm_80", tuning;
  bool fuse = true, optimize = true, freeze = false, moveToGPU = false;
  std::vector<unsigned> tangents;
};

/// `--husk-lower`: from the fused level to the executable one.
void buildLowerPipeline(mlir::OpPassManager &manager,
                        const CompileOptions &options);

/// `--husk-compile`: all the passes that the tool of that name runs.
void buildCompilePipeline(mlir::OpPassManager &manager,
                          const CompileOptions &options);

void registerPipelines();

} // namespace husk

#endif // HUSK_PIPELINES_H
