// What the CPU and CUDA targets ask of LLVM.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Backend.h"
#include "llvm/Config/Targets.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/Transforms/Utils/Cloning.h"

using namespace llvm;
using namespace husk;

void husk::initializeTargets() {
#define HUSK_INITIALIZE(Name)                                                  \
  LLVMInitialize##Name##TargetInfo();                                          \
  LLVMInitialize##Name##Target();                                              \
  LLVMInitialize##Name##TargetMC();                                            \
  LLVMInitialize##Name##AsmPrinter();
#if LLVM_HAS_X86_TARGET
  HUSK_INITIALIZE(X86)
#endif
#if LLVM_HAS_AARCH64_TARGET
  HUSK_INITIALIZE(AArch64)
#endif
#if LLVM_HAS_NVPTX_TARGET
  HUSK_INITIALIZE(NVPTX)
#endif
#undef HUSK_INITIALIZE
}

Error husk::optimize(Module &module, TargetMachine &machine) {
  LoopAnalysisManager loops;
  FunctionAnalysisManager functions;
  CGSCCAnalysisManager components;
  ModuleAnalysisManager modules;
  PassBuilder builder(&machine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(components);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, components, modules);

  ModulePassManager passes;
  if (Error error = builder.parsePassPipeline(
          passes,
          "always-inline,function(early-cse<memssa>,"
          "instcombine<no-verify-fixpoint>,simplifycfg,"
          "loop-mssa(loop-rotate,licm,indvars,loop-deletion),"
          "simplifycfg,early-cse<memssa>,instcombine<no-verify-fixpoint>)"))
    return error;
  passes.run(module, modules);
  return Error::success();
}

Expected<std::string> husk::emit(Module &module, TargetMachine &machine,
                                 CodeGenFileType type) {
  SmallString<0> text;
  raw_svector_ostream stream(text);
  legacy::PassManager passes;
  if (machine.addPassesToEmitFile(passes, stream, nullptr, type))
    return createStringError("LLVM cannot write code for this processor");
  passes.run(module);
  return text.str().str();
}

Expected<std::string> husk::emitListing(Module &module, TargetMachine &machine,
                                        StringRef name,
                                        ArrayRef<std::string> names) {
  ValueToValueMapTy mapping;
  std::unique_ptr<Module> alone =
      CloneModule(module, mapping, [&](const GlobalValue *value) {
        return value->getName() == name;
      });
  for (const std::string &other : names)
    if (other != name)
      alone->getFunction(other)->eraseFromParent();
  return emit(*alone, machine, CodeGenFileType::AssemblyFile);
}
