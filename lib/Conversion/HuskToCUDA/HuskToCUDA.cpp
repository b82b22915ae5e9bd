// Lowers the ops on weights that are packed for a GPU to checked calls.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Lowering.h"
#include "husk/Conversion/Passes.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Target/CUDA/PTX.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_CONVERTHUSKTOCUDAPASS
#include "husk/Conversion/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;
using namespace husk::cuda;

/// A GPU's own integer product refuses most sizes. Those in a program may come
/// from a trace on the CPU, or from the check on first use.
static void widenIntegerProducts(ModuleOp module) {
  module.walk([](TorchOp op) {
    if (op.getSchema() == aten::IntMm && op.getTensor(0) &&
        isGPU(op.getTensor(0).getType().getDevice()))
      op.setSchema(own::kIntMm);
  });
}

/// All groups, after each other op that gets a kernel has become one. A program
/// with a weight that has not been measured never gets to those.
static SmallVector<GroupOp> collectGroups(ModuleOp module) {
  bool isMeasured = !hasUnmeasuredWeight(module);
  SmallVector<Operation *> found;
  module.walk<WalkOrder::PreOrder>([&](Operation *op) {
    if (!isa<GroupOp, MapOp, AttentionOp>(op))
      return WalkResult::advance();
    if (isa<GroupOp>(op) ||
        isGPU(cast<husk::TensorType>(op->getResult(0).getType()).getDevice()))
      found.push_back(op);
    return WalkResult::skip();
  });
  SmallVector<GroupOp> groups;
  for (Operation *op : found) {
    auto own = dyn_cast<AttentionOp>(op);
    if (own &&
        !(isMeasured && own.findFixedScale() &&
          isDecodingAttention(own.getQuery(), own.getKeys(), own.getValues(),
                              own.getMask(), own.getType())))
      expand(own);
    else if (isMeasured)
      groups.push_back(isa<GroupOp>(op) ? cast<GroupOp>(op)
                                        : GroupOp::enclose(op));
  }
  return groups;
}

/// What the verifier can't know, in a group that was written by hand.
static LogicalResult checkKernels(GroupOp group) {
  for (Operation &op : group.getBody().front()) {
    if (auto map = dyn_cast<MapOp>(op); map && !findDimOrder(map.getType()))
      return op.emitOpError("needs a result without gaps to get a kernel");
    if (auto own = dyn_cast<AttentionOp>(op);
        own &&
        !(own.findFixedScale() &&
          isDecodingAttention(own.getQuery(), own.getKeys(), own.getValues(),
                              own.getMask(), own.getType())))
      return op.emitOpError("has no kernel, and so can't be in a group");
  }
  DenseSet<Attribute> layouts;
  for (auto product : group.getBody().getOps<DequantMatmulOp>()) {
    auto pack = product.getWeight().getDefiningOp<PackOp>();
    layouts.insert(pack ? pack.getLayoutAttr() : Attribute());
  }
  if (layouts.size() > 1 || layouts.contains(Attribute()))
    return group.emitOpError("needs packed weights of one layout");
  return success();
}

namespace {
struct ConvertHuskToCUDAPass final
    : husk::impl::ConvertHuskToCUDAPassBase<ConvertHuskToCUDAPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    llvm::Expected<int> capability = getCapability(gpu);
    if (!capability) {
      emitError(module.getLoc(), llvm::toString(capability.takeError()));
      return signalPassFailure();
    }
    widenIntegerProducts(module);
    SmallVector<GroupOp> groups = collectGroups(module);
    SmallVector<WeightUse> uses = findWeightUses(module, /*isOnGPU=*/true);
    SmallVector<DecodeOp> decodings = findDecodings(module, /*isOnGPU=*/true);
    if (uses.empty() && decodings.empty() && groups.empty())
      return;
    if (llvm::any_of(groups,
                     [](GroupOp group) { return failed(checkKernels(group)); }))
      return signalPassFailure();
    llvm::Expected<Tuning> table =
        tuning.empty() ? Tuning::getBuiltIn(*capability) : Tuning::read(tuning);
    if (!table) {
      emitError(module.getLoc(), "the table of schedules can't be used: ")
          << llvm::toString(table.takeError());
      return signalPassFailure();
    }
    for (WeightUse use : uses) {
      if (!use.pack.getUnfused()) {
        use.pack.emitOpError("is for a GPU, and so needs an unfused function");
        return signalPassFailure();
      }
    }

    auto kernels = module.lookupSymbol<gpu::GPUModuleOp>(kGPUKernelModule);
    if (!kernels) {
      auto builder = OpBuilder::atBlockEnd(module.getBody());
      Attribute target = NVVM::NVVMTargetAttr::get(
          &getContext(), /*optLevel=*/2, "nvptx64-nvidia-cuda", gpu, "");
      kernels = gpu::GPUModuleOp::create(builder, builder.getUnknownLoc(),
                                         kGPUKernelModule, ArrayRef(target));
    }
    Target target{kernels, *capability, OutlinedFunctions(module)};
    Lowering lowering(module, target, *table, frozen);
    llvm::erase_if(uses, [](WeightUse use) {
      return isa<GroupOp>(use.op->getParentOp());
    });
    for (WeightUse use : uses)
      lowering.lower(use);
    for (DecodeOp op : decodings)
      lowering.lower(op);
    for (GroupOp group : groups)
      lowering.lower(group);

    // The generators leave it to CSE to share addresses and constants.
    OpPassManager cleanup(ModuleOp::getOperationName());
    cleanup.addPass(createCSEPass());
    if (failed(runPipeline(cleanup, module)))
      signalPassFailure();
  }
};
} // namespace
