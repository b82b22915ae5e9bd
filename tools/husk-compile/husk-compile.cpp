// husk-compile: takes a traced program through every stage.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Input.h"
#include "Tools.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "husk/InitAll.h"
#include "husk/Pipelines.h"
#include "husk/Target/Program/Export.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/AsmState.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Support/FileUtilities.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/SourceMgr.h"
#include "llvm/Support/ToolOutputFile.h"
#include "llvm/Support/WithColor.h"

using namespace mlir;
namespace cl = llvm::cl;

namespace {

enum class Output : uint8_t {
  Traced,
  Desugared,
  Fused,
  Kernels,
  Assembly,
  Program,
  File
};

struct Options {
  cl::OptionCategory category{"husk-compile options"};
  cl::opt<std::string> input{cl::Positional, cl::desc("<traced MLIR>"),
                             cl::init("-"), cl::cat(category)};
  cl::opt<std::string> output{"o", cl::desc("Where to write"),
                              cl::value_desc("file"), cl::init("-"),
                              cl::cat(category)};
  cl::opt<Output> emit{
      "emit", cl::desc("What to write"), cl::init(Output::Program),
      cl::cat(category),
      cl::values(
          clEnumValN(Output::Traced, "traced",
                     "MLIR as it is given, with any measurements"),
          clEnumValN(Output::Desugared, "desugared", "MLIR on plain tensors"),
          clEnumValN(Output::Fused, "fused", "MLIR with dequant-matmul ops"),
          clEnumValN(Output::Kernels, "kernels", "MLIR with generated kernels"),
          clEnumValN(Output::Assembly, "assembly",
                     "JSON from each kernel's name to its assembly"),
          clEnumValN(Output::Program, "program",
                     "What Python loads (the default)"),
          clEnumValN(Output::File, "file",
                     "What husk-run runs (the default for -o NAME.husk)"))};
  cl::opt<husk::Precision> precision{
      "precision", cl::desc("How kernels treat activations"),
      cl::init(husk::Precision::Default), cl::cat(category),
      husk::getPrecisionValues()};
  cl::opt<std::string> cpu{
      "cpu", cl::desc("LLVM's name for the processor (default: native)"),
      cl::init("native"), cl::cat(category)};
  cl::opt<std::string> gpu{
      "gpu", cl::desc("The architecture of the GPU (default: sm_80)"),
      cl::init("sm_80"), cl::cat(category)};
  cl::opt<std::string> tuning{
      "tuning",
      cl::desc("A table of CUDA schedules (default: the built-in one)"),
      cl::value_desc("file"), cl::cat(category)};
  cl::opt<std::string> kernelCache{
      "kernel-cache", cl::desc("Where to keep and find compiled CPU kernels"),
      cl::value_desc("folder"), cl::cat(category)};
  cl::opt<bool> fuse{
      "fuse",
      cl::desc("Off leaves only common ops on plain tensors (default: on)"),
      cl::init(true), cl::cat(category)};
  cl::opt<bool> optimize{
      "optimize",
      cl::desc("Speed up the ops between the products (default: on)"),
      cl::init(true), cl::cat(category)};
  cl::opt<bool> freeze{"freeze",
                       cl::desc("Take packed weights, as a saved program does"),
                       cl::cat(category)};
  cl::opt<bool> moveToGPU{
      "move-to-gpu", cl::desc("Compute on a GPU what was traced on the CPU"),
      cl::cat(category)};
  cl::list<unsigned> tangents{
      "tangents", cl::CommaSeparated, cl::value_desc("outputs"),
      cl::desc("Compile the backward pass, for gradients of these outputs"),
      cl::cat(category)};
};

} // namespace

static LogicalResult runPasses(ModuleOp module, const Options &options) {
  if (options.emit == Output::Traced)
    return success();
  PassManager manager(module.getContext());
  if (failed(applyPassManagerCLOptions(manager)))
    return failure();
  applyDefaultTimingPassManagerCLOptions(manager);
  using husk::Stage;
  husk::buildCompilePipeline(
      manager,
      {.stage = options.emit == Output::Desugared ? Stage::Desugared
                : options.emit == Output::Fused   ? Stage::Fused
                                                  : Stage::Kernels,
       .precision = options.precision,
       .cpu = options.cpu,
       .gpu = options.gpu,
       .tuning = options.tuning,
       .fuse = options.fuse,
       .optimize = options.optimize,
       .freeze = options.freeze,
       .moveToGPU = options.moveToGPU,
       .tangents = {options.tangents.begin(), options.tangents.end()}});
  return manager.run(module);
}

static LogicalResult write(ModuleOp module, const Options &options,
                           raw_ostream &stream) {
  if (options.emit < Output::Assembly) {
    module.print(stream);
    return success();
  }
  FailureOr<husk::PTXKernels> ptx = husk::compileToPTX(module);
  if (failed(ptx))
    return failure();
  auto kernels = module.lookupSymbol<ModuleOp>(husk::kKernelModule);
  if (options.emit >= Output::Program) {
    FailureOr<husk::CodeImage> image =
        kernels
            ? husk::compileToImage(kernels, options.cpu, options.kernelCache)
            : husk::CodeImage();
    auto *writer =
        options.emit == Output::File ? husk::exportFile : husk::exportProgram;
    return failed(image) ? failure() : writer(module, *image, *ptx, stream);
  }
  using Listings = std::map<std::string, std::string>;
  FailureOr<Listings> listings =
      kernels ? husk::compileToAssembly(kernels, options.cpu) : Listings();
  if (failed(listings))
    return failure();
  llvm::json::Object object;
  for (auto &[name, text] : *listings)
    object[name] = text;
  for (auto &[name, kernel] : ptx->kernels)
    object[name] = kernel.text;
  stream << llvm::json::Value(std::move(object)) << '\n';
  return success();
}

int husk::runCompile(int argc, char **argv) {
  llvm::InitLLVM init(argc, argv);
  Options options;
  cl::HideUnrelatedOptions(options.category);
  registerAsmPrinterCLOptions();
  registerPassManagerCLOptions();
  registerDefaultTimingManagerCLOptions();
  cl::ParseCommandLineOptions(argc, argv, "Husk's compiler\n");
  if (!options.emit.getNumOccurrences() && options.output.ends_with(".husk"))
    options.emit = Output::File;

  std::string error;
  std::unique_ptr<llvm::MemoryBuffer> input =
      openInputFile(options.input, &error);
  std::unique_ptr<llvm::ToolOutputFile> output =
      input ? openOutputFile(options.output, &error) : nullptr;
  if (!output) {
    llvm::WithColor::error() << error << '\n';
    return EXIT_FAILURE;
  }

  DialectRegistry registry;
  husk::registerDialects(registry);
  MLIRContext context(registry, MLIRContext::Threading::DISABLED);
  context.printOpOnDiagnostic(false);
  llvm::SourceMgr sources;
  SourceMgrDiagnosticHandler diagnostics(sources, &context);

  OwningOpRef<ModuleOp> module = husk::readInput(
      std::move(input), sources, context, options.emit == Output::File);
  if (!module || failed(runPasses(*module, options)) ||
      failed(write(*module, options, output->os())))
    return EXIT_FAILURE;
  output->keep();
  return EXIT_SUCCESS;
}
