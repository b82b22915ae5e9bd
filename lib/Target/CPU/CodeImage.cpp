// Optimizes kernels and compiles them to machine code, with LLVM.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Stages.h"
#include "husk/Target/CPU/Processor.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/Transforms/Utils/Cloning.h"

using namespace llvm;
using namespace husk;

/// Puts in the place of `kernel` a function that reads its arguments from an
/// array of words.
static void addEntryPoint(Function &kernel) {
  IRBuilder<> builder(kernel.getContext());
  Function *entry = Function::Create(
      FunctionType::get(builder.getVoidTy(), builder.getPtrTy(), false),
      Function::ExternalLinkage, "", kernel.getParent());
  entry->takeName(&kernel);
  kernel.setLinkage(Function::InternalLinkage);
  kernel.addFnAttr(Attribute::AlwaysInline);
  for (Function *function : {entry, &kernel}) {
    function->addFnAttr(Attribute::NoUnwind);
    function->addFnAttr("no-builtins");
    function->addFnAttr("prefer-vector-width", "512");
  }

  builder.SetInsertPoint(BasicBlock::Create(kernel.getContext(), "", entry));
  SmallVector<Value *> arguments;
  for (Argument &argument : kernel.args())
    arguments.push_back(builder.CreateLoad(
        argument.getType(),
        builder.CreateConstGEP1_32(builder.getInt64Ty(), entry->getArg(0),
                                   argument.getArgNo())));
  builder.CreateCall(&kernel, arguments);
  builder.CreateRetVoid();
}

/// The generators have already vectorized and unrolled, so only scalar clean-up
/// is left. The full pipeline takes longer and gives the same inner loops.
static Error optimize(Module &module, TargetMachine &machine) {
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

static Expected<std::string> emit(Module &module, TargetMachine &machine,
                                  CodeGenFileType type) {
  SmallString<0> text;
  raw_svector_ostream stream(text);
  legacy::PassManager passes;
  if (machine.addPassesToEmitFile(passes, stream, nullptr, type))
    return createStringError("LLVM cannot write code for this processor");
  passes.run(module);
  return text.str().str();
}

/// Calls `finish` with the optimized module and the names of its kernels, and
/// reports any error as a diagnostic.
template <typename Result, typename Finish>
static mlir::FailureOr<Result> compile(mlir::ModuleOp kernels, StringRef cpu,
                                       Finish finish) {
  auto report = [&](Error error) {
    return mlir::emitError(kernels.getLoc(), toString(std::move(error)));
  };
  Expected<std::unique_ptr<TargetMachine>> machine = createTargetMachine(cpu);
  if (!machine)
    return report(machine.takeError());
  LLVMContext context;
  std::unique_ptr<Module> module = lowerToLLVM(kernels, context);
  if (!module)
    return mlir::failure();
  module->setTargetTriple((*machine)->getTargetTriple());
  module->setDataLayout((*machine)->createDataLayout());

  SmallVector<std::string> names;
  for (Function &function : *module)
    if (!function.isDeclaration())
      names.push_back(function.getName().str());
  for (const std::string &name : names)
    addEntryPoint(*module->getFunction(name));
  if (Error error = optimize(*module, **machine))
    return report(std::move(error));

  Expected<Result> result = finish(*module, **machine, names);
  if (!result)
    return report(result.takeError());
  return std::move(*result);
}

mlir::FailureOr<CodeImage> husk::compileToImage(mlir::ModuleOp kernels,
                                                StringRef cpu) {
  return compile<CodeImage>(
      kernels, cpu,
      [](Module &module, TargetMachine &machine,
         ArrayRef<std::string> names) -> Expected<CodeImage> {
        Expected<std::string> object =
            emit(module, machine, CodeGenFileType::ObjectFile);
        if (!object)
          return object.takeError();
        return linkImage(*object, names);
      });
}

mlir::FailureOr<std::map<std::string, std::string>>
husk::compileToAssembly(mlir::ModuleOp kernels, StringRef cpu) {
  using Listings = std::map<std::string, std::string>;
  return compile<Listings>(
      kernels, cpu,
      [](Module &module, TargetMachine &machine,
         ArrayRef<std::string> names) -> Expected<Listings> {
        Listings listings;
        for (const std::string &name : names) {
          ValueToValueMapTy mapping;
          std::unique_ptr<Module> alone =
              CloneModule(module, mapping, [&](const GlobalValue *value) {
                return value->getName() == name;
              });
          Expected<std::string> text =
              emit(*alone, machine, CodeGenFileType::AssemblyFile);
          if (!text)
            return text.takeError();
          listings[name] = std::move(*text);
        }
        return listings;
      });
}
