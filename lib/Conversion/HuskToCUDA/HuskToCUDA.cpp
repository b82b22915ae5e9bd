// Lowers the ops on weights that are packed for a GPU to checked calls.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "HostFunction.h"
#include "husk/Conversion/Passes.h"
#include "husk/Dialect/Husk/IR/OutlinedFunctions.h"
#include "husk/Target/CUDA/PTX.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_CONVERTHUSKTOCUDAPASS
#include "husk/Conversion/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;
using namespace husk::cuda;

namespace {

class Lowering {
public:
  Lowering(ModuleOp module, gpu::GPUModuleOp kernels, int capability,
           const Tuning &tuning, bool isFrozen)
      : module(module), kernels(kernels), capability(capability),
        tuning(tuning), isFrozen(isFrozen), outlined(module) {}

  void lower(WeightUse use);

private:
  FlatSymbolRefAttr getUnfused(PackOp pack, Type bias);
  SmallVector<Tier> findTiers(WeightUse use, const KernelSpec &spec,
                              Value rows) const;

  ModuleOp module;
  gpu::GPUModuleOp kernels;
  int capability;
  const Tuning &tuning;
  bool isFrozen;
  OutlinedFunctions outlined;
  SymbolTableCollection symbols;
};

} // namespace

/// The weight's unfused use, followed by the addition of any bias.
FlatSymbolRefAttr Lowering::getUnfused(PackOp pack, Type bias) {
  if (!bias)
    return pack.getUnfusedAttr();
  func::FuncOp function =
      symbols.lookupSymbolIn<func::FuncOp>(module, pack.getUnfusedAttr())
          .clone();
  Block &body = function.front();
  Operation *end = body.getTerminator();
  TorchBuilder b(function.getLoc(), end);
  auto product = cast<TensorValue>(end->getOperand(0));
  end->setOperand(0, b.call(aten::Add,
                            {product, body.addArgument(bias, b.getLoc())},
                            product.getType()));
  function.setType(
      b.getFunctionType(body.getArgumentTypes(), function.getResultTypes()));
  return outlined.add(function);
}

/// The tiers that an input of `rows` rows can fall into.
SmallVector<Tier> Lowering::findTiers(WeightUse use, const KernelSpec &spec,
                                      Value rows) const {
  if (isa<DequantRowsOp>(use.op))
    return {Tier()};
  PackedType type = use.pack.getType();
  SmallVector<Tier> tiers =
      use.isTransposed()
          ? planTransposedTiers(spec)
          : planTiers(spec, type.getRows(), type.getColumns(), tuning);
  APInt known;
  if (!matchPattern(rows, m_ConstantInt(&known)))
    return tiers;
  return {*llvm::find_if(tiers,
                         [&](Tier tier) { return known.sle(tier.maxRows); })};
}

void Lowering::lower(WeightUse use) {
  auto [op, pack] = use;
  TorchBuilder b(op->getLoc(), op);
  auto product = dyn_cast<DequantMatmulOp>(op);
  SmallVector<Value> sizes = use.getLeadingSizes(b);
  auto constant = [&](int64_t value) {
    return arith::ConstantIntOp::create(b, value, 64);
  };

  // The functions take a matrix, or a list of indices.
  SmallVector<Value> flatSizes = {multiplySizes(b, sizes)};
  SmallVector<int64_t> flatShape = {ShapedType::kDynamic};
  if (product) {
    flatShape.push_back(use.isTransposed() ? pack.getType().getRows()
                                           : pack.getType().getColumns());
    flatSizes.push_back(constant(flatShape.back()));
  }
  TensorValue input = use.getInput();
  husk::TensorType flat = input.getType().getView(flatShape);
  if (sizes.size() != 1)
    input = b.callWithSizes(aten::Reshape, input, flatSizes, flat);
  SmallVector<Type> types = {flat, pack.getType()};
  TensorValue bias = product ? product.getBias() : TensorValue();
  if (bias)
    types.push_back(bias.getType());

  KernelSpec spec{
      {pack.getLayoutAttr().getValue()}, use.getActivation(), capability};
  SmallVector<Attribute> callees;
  SmallVector<int64_t> limits;
  for (Tier tier : findTiers(use, spec, flatSizes.front())) {
    HostFunction host(kernels, use, spec, types);
    if (!product)
      host.lookUp();
    else if (use.isTransposed())
      host.multiplyTransposed(tier);
    else if (tier.tileRows)
      host.multiply(tier);
    else
      host.decodeAndMultiply();
    if (callees.empty())
      pack->setAttr(kKernelAttr, host.mainKernel);
    callees.push_back(outlined.add(std::move(host.function)));
    limits.push_back(tier.maxRows);
  }
  limits.pop_back();

  // Without the sources, the nearest to an unfused product is another kernel's.
  FlatSymbolRefAttr unfused;
  SmallVector<Value> sources;
  if (!isFrozen) {
    unfused = getUnfused(pack, bias ? bias.getType() : Type());
    sources = pack.getSources();
  } else if (product && !use.isTransposed() &&
             canDecode(spec, pack.getType().getRows())) {
    HostFunction host(kernels, use, spec, types);
    host.decodeAndMultiply();
    unfused = outlined.add(std::move(host.function));
    sources = {pack};
  }

  husk::TensorType type = use.getType();
  int64_t width = type.getShape().back();
  TensorValue result = CheckedCallOp::create(
      b,
      sizes.size() == 1
          ? type
          : type.getDense({ShapedType::kDynamic, width}, type.getElementType()),
      b.getArrayAttr(callees), b.getDenseI64ArrayAttr(limits), unfused, input,
      pack, bias, sources);
  if (sizes.size() != 1) {
    sizes.push_back(constant(width));
    result = b.callWithSizes(aten::UnsafeView, result, sizes, type);
  }
  op->getResult(0).replaceAllUsesWith(result);
  op->erase();
}

/// A GPU's own integer product refuses most sizes. Those in a program may come
/// from a trace on the CPU, or from the check on first use.
static void widenIntegerProducts(ModuleOp module) {
  module.walk([](TorchOp op) {
    if (op.getSchema() == aten::IntMm && op.getTensor(0) &&
        isGPU(op.getTensor(0).getType().getDevice()))
      op.setSchema(own::kIntMm);
  });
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
    module.walk([](AttentionOp op) {
      if (op.getType().getDevice() != "cpu")
        replaceByCall(op, own::kAttendInGroups);
    });
    SmallVector<WeightUse> uses = findWeightUses(module, /*isOnGPU=*/true);
    if (uses.empty())
      return;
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
    Lowering lowering(module, kernels, *capability, *table, frozen);
    for (WeightUse use : uses)
      lowering.lower(use);

    // The generators leave it to CSE to share addresses and constants.
    OpPassManager cleanup(ModuleOp::getOperationName());
    cleanup.addPass(createCSEPass());
    if (failed(runPipeline(cleanup, module)))
      signalPassFailure();
  }
};
} // namespace
