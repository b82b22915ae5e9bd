// Optimizes kernels and compiles them to machine code, with LLVM.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Backend.h"
#include "Stages.h"
#include "husk/Target/CPU/Processor.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/Module.h"
#include "llvm/Target/TargetMachine.h"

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
        Expected<CodeImage> image = linkImage(*object, names);
        if (image) {
          image->architecture = machine.getTargetTriple().getArchName();
          image->features = listFeatures(machine);
        }
        return image;
      });
}

mlir::FailureOr<std::map<std::string, std::string>>
husk::compileToAssembly(mlir::ModuleOp kernels, StringRef cpu) {
  return compile<Listings>(kernels, cpu, emitListings);
}
