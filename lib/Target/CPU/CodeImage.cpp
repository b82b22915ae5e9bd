// Optimizes kernels and compiles them to machine code, with LLVM.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Backend.h"
#include "KernelCache.h"
#include "Stages.h"
#include "husk/Target/CPU/Processor.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/Module.h"
#include "llvm/Support/Endian.h"
#include "llvm/Support/Parallel.h"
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

namespace {

/// One kernel, apart from all others, so that any thread can compile it.
struct Job {
  std::string name, key;
  std::unique_ptr<TargetMachine> machine;
  std::unique_ptr<LLVMContext> context;
  std::unique_ptr<Module> module;
  std::string result, error;
};

/// What has been made of each kernel.
using Listings = std::map<std::string, std::string>;

/// What to make of an optimized module with one entry point.
using Finish =
    function_ref<Expected<std::string>(Module &, TargetMachine &, StringRef)>;

} // namespace

static Expected<std::string> run(Job &job, StringRef entry, Finish finish) {
  job.module->setTargetTriple(job.machine->getTargetTriple());
  job.module->setDataLayout(job.machine->createDataLayout());
  addEntryPoint(*job.module->getFunction(entry));
  if (Error error = optimize(*job.module, *job.machine))
    return error;
  return finish(*job.module, *job.machine, entry);
}

/// Compiles each kernel by itself, on all cores. With a `cache`, kernels have
/// one name, so that equal ones have one key.
static mlir::FailureOr<Listings> compileEach(mlir::ModuleOp kernels,
                                             StringRef cpu,
                                             const KernelCache *cache,
                                             Finish finish) {
  constexpr StringLiteral kAnyName = "kernel";
  Listings results;
  std::vector<Job> jobs;
  for (auto kernel : kernels.getOps<mlir::func::FuncOp>()) {
    Job job;
    job.name = kernel.getName();
    mlir::OwningOpRef<mlir::ModuleOp> alone = kernels.cloneWithoutRegions();
    mlir::func::FuncOp copy = kernel.clone();
    alone->getBodyRegion().emplaceBlock().push_back(copy);
    if (cache) {
      copy.setName(kAnyName);
      std::string text;
      raw_string_ostream stream(text);
      alone->print(stream, mlir::OpPrintingFlags().printGenericOpForm());
      job.key = cache->identify(text);
      if (std::optional<std::string> known = cache->load(job.key)) {
        results[job.name] = std::move(*known);
        continue;
      }
    }
    job.machine = cantFail(createTargetMachine(cpu));
    job.context = std::make_unique<LLVMContext>();
    job.module = lowerToLLVM(*alone, *job.context);
    if (!job.module)
      return mlir::failure();
    jobs.push_back(std::move(job));
  }

  parallelForEach(jobs, [&](Job &job) {
    StringRef entry = cache ? StringRef(kAnyName) : job.name;
    if (Error error = run(job, entry, finish).moveInto(job.result))
      job.error = toString(std::move(error));
    else if (cache)
      cache->store(job.key, job.result);
    job.module.reset();
    job.context.reset();
  });
  for (Job &job : jobs) {
    if (!job.error.empty())
      return mlir::emitError(kernels.getLoc(), job.error);
    results[job.name] = std::move(job.result);
  }
  return results;
}

static std::unique_ptr<TargetMachine> findMachine(mlir::ModuleOp kernels,
                                                  StringRef cpu) {
  std::unique_ptr<TargetMachine> machine;
  if (Error error = createTargetMachine(cpu).moveInto(machine))
    mlir::emitError(kernels.getLoc(), toString(std::move(error)));
  return machine;
}

/// Where the entry point is, in a word, and then the image.
static Expected<std::string> emitPiece(Module &module, TargetMachine &machine,
                                       StringRef entry) {
  Expected<std::string> object =
      emit(module, machine, CodeGenFileType::ObjectFile);
  if (!object)
    return object.takeError();
  Expected<CodeImage> image = linkImage(*object, entry.str());
  if (!image)
    return image.takeError();
  std::string start(sizeof(uint64_t), 0);
  support::endian::write64le(start.data(), image->entries[entry.str()]);
  return start + image->bytes;
}

mlir::FailureOr<CodeImage> husk::compileToImage(mlir::ModuleOp kernels,
                                                StringRef cpu,
                                                StringRef cacheFolder) {
  std::unique_ptr<TargetMachine> machine = findMachine(kernels, cpu);
  if (!machine)
    return mlir::failure();
  const Triple &triple = machine->getTargetTriple();
  KernelCache cache(cacheFolder, (triple.str() + " " + machine->getTargetCPU() +
                                  machine->getTargetFeatureString())
                                     .str());
  mlir::FailureOr<Listings> pieces =
      compileEach(kernels, cpu, &cache, emitPiece);
  if (mlir::failed(pieces))
    return mlir::failure();

  CodeImage image;
  image.architecture = triple.getArchName();
  image.features = listFeatures(*machine);
  // AArch64 finds constants by their page.
  uint64_t alignment = triple.isX86() ? 64 : 4096;
  for (const auto &[name, piece] : *pieces) {
    image.bytes.resize(alignTo(image.bytes.size(), alignment));
    image.entries[name] =
        image.bytes.size() + support::endian::read64le(piece.data());
    image.bytes.append(piece, sizeof(uint64_t));
  }
  return image;
}

mlir::FailureOr<Listings> husk::compileToAssembly(mlir::ModuleOp kernels,
                                                  StringRef cpu) {
  if (!findMachine(kernels, cpu))
    return mlir::failure();
  return compileEach(kernels, cpu, nullptr,
                     [](Module &module, TargetMachine &machine, StringRef) {
                       return emit(module, machine,
                                   CodeGenFileType::AssemblyFile);
                     });
}
