// Lowers CUDA kernels with upstream conversions, and compiles them with LLVM.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Target/CUDA/PTX.h"
#include "Common/Backend.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/ReconcileUnrealizedCasts/ReconcileUnrealizedCasts.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVMPass.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Pass/Pass.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Target/LLVMIR/Dialect/GPU/GPUToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/Module.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Target/TargetMachine.h"

using namespace mlir;
using namespace husk;

static constexpr int kLeastCapability = 80;

llvm::Expected<int> husk::getCapability(StringRef architecture) {
  StringRef digits = architecture;
  int capability = 0;
  if (!digits.consume_front("sm_") || digits.getAsInteger(10, capability) ||
      capability > 999)
    return llvm::createStringError("'" + architecture +
                                   "' is no GPU architecture such as sm_90");
  if (capability < kLeastCapability)
    return llvm::createStringError("the kernels need sm_80 or later, not " +
                                   architecture);
  return capability;
}

/// For the newest architecture up to `capability` that LLVM knows. The driver
/// compiles PTX for any later one, unless it is `specific`.
static llvm::Expected<std::unique_ptr<llvm::TargetMachine>>
createMachine(int capability, bool specific) {
  initializeTargets();
  llvm::Triple triple("nvptx64-nvidia-cuda");
  std::string error;
  const llvm::Target *target =
      llvm::TargetRegistry::lookupTarget(triple, error);
  if (!target)
    return llvm::createStringError("this LLVM was built without NVPTX: " +
                                   error);
  std::unique_ptr<llvm::MCSubtargetInfo> known(
      target->createMCSubtargetInfo(triple, "", ""));
  auto getName = [&] { return "sm_" + std::to_string(capability); };
  while (capability > kLeastCapability && !known->isCPUStringValid(getName()))
    --capability;
  return std::unique_ptr<llvm::TargetMachine>(target->createTargetMachine(
      triple, specific ? getName() + "a" : getName(), specific ? "+ptx80" : "",
      llvm::TargetOptions(), std::nullopt));
}

static std::unique_ptr<llvm::Module> translate(gpu::GPUModuleOp kernels,
                                               llvm::LLVMContext &llvmContext) {
  MLIRContext *context = kernels.getContext();
  registerGPUDialectTranslation(*context);
  registerLLVMDialectTranslation(*context);
  registerNVVMDialectTranslation(*context);

  // The upstream pass for this would need an extension of every loaded dialect.
  OwningOpRef<gpu::GPUModuleOp> copy = kernels.clone();
  LLVMTypeConverter converter(context);
  configureGpuToNVVMTypeConverter(converter);
  RewritePatternSet patterns(context);
  populateGpuToNVVMConversionPatterns(converter, patterns);
  LLVMConversionTarget target(*context);
  configureGpuToNVVMConversionLegality(target);
  target.addLegalOp<LLVM::SqrtOp>(); // It is an instruction, and needs no
                                     // libdevice.
  if (failed(applyPartialConversion(*copy, target, std::move(patterns))))
    return nullptr;

  auto manager = PassManager::on<gpu::GPUModuleOp>(context);
  manager.addPass(createConvertVectorToLLVMPass());
  manager.addPass(createSCFToControlFlowPass());
  manager.addPass(createArithToLLVMConversionPass());
  manager.addPass(createUBToLLVMConversionPass());
  manager.addPass(createReconcileUnrealizedCastsPass());
  if (failed(manager.run(*copy)))
    return nullptr;
  RewritePatternSet branches(context);
  cf::populateControlFlowToLLVMConversionPatterns(converter, branches);
  if (failed(applyPartialConversion(*copy, target, std::move(branches))))
    return nullptr;
  return translateModuleToLLVMIR(*copy, llvmContext);
}

FailureOr<PTXKernels> husk::compileToPTX(ModuleOp module) {
  auto kernels = module.lookupSymbol<gpu::GPUModuleOp>(kGPUKernelModule);
  if (!kernels)
    return PTXKernels();
  auto report = [&](llvm::Error error) {
    return emitError(kernels.getLoc(), llvm::toString(std::move(error)));
  };
  ArrayAttr targets = kernels.getTargetsAttr();
  auto target = targets ? dyn_cast<NVVM::NVVMTargetAttr>(targets[0]) : nullptr;
  llvm::Expected<int> capability =
      getCapability(target ? target.getChip() : "");
  if (!capability)
    return report(capability.takeError());
  auto machine = createMachine(*capability, /*specific=*/false);
  if (!machine)
    return report(machine.takeError());

  PTXKernels compiled{*capability, {}};
  SmallVector<std::string> names;
  for (auto function : kernels.getOps<gpu::GPUFuncOp>()) {
    std::optional<ArrayRef<int32_t>> block = function.getKnownBlockSize();
    if (!block)
      return function.emitOpError("needs a known block size");
    auto shared = function->getAttrOfType<IntegerAttr>(kSharedBytesAttr);
    bool awaits = false;
    function.walk([&](NVVM::GriddepcontrolOp op) {
      awaits |= op.getKind() == NVVM::GridDepActionKind::wait;
    });
    compiled.kernels[names.emplace_back(function.getName())] = {
        "", block->front(), shared ? shared.getInt() : 0, awaits,
        function->hasAttr(kSpecificAttr)};
  }

  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> translated = translate(kernels, context);
  if (!translated)
    return failure();
  translated->setTargetTriple((*machine)->getTargetTriple());
  // A few comparisons cost a warp less than an indirect branch.
  for (llvm::Function &function : *translated)
    if (!function.isDeclaration())
      function.addFnAttr("no-jump-tables", "true");
  translated->setDataLayout((*machine)->createDataLayout());
  if (llvm::Error error = optimize(*translated, **machine))
    return report(std::move(error));
  for (auto &[name, kernel] : compiled.kernels) {
    auto own = createMachine(*capability, kernel.isSpecific);
    llvm::Expected<std::string> text =
        own ? emitListing(*translated, **own, name, names) : own.takeError();
    if (!text)
      return report(text.takeError());
    kernel.text = std::move(*text);
  }
  return compiled;
}
