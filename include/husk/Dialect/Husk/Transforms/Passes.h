// The passes that stay within the husk dialect, and their pipelines.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_TRANSFORMS_PASSES_H
#define HUSK_DIALECT_HUSK_TRANSFORMS_PASSES_H

#include "husk/PassStatistic.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace husk {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"

/// `--husk-desugar`: from the "traced" stage to the "desugared" one.
void buildDesugarPipeline(mlir::OpPassManager &manager);

/// `--husk-fuse`: from the "desugared" stage to the "fused" one.
void buildFusePipeline(mlir::OpPassManager &manager);

/// `--husk-optimize`: speeds up what lies between the products of fused IR.
void buildOptimizePipeline(mlir::OpPassManager &manager);

void registerHuskPipelines();

} // namespace husk

#endif // HUSK_DIALECT_HUSK_TRANSFORMS_PASSES_H
