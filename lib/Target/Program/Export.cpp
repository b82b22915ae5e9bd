// Writes a compiled module as a program for the runtime.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Target/Program/Export.h"
#include "Serialize.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SHA256.h"

using namespace mlir;
using namespace husk;
using schema::append, schema::emplace;

/// Equal for recipes that compute the same, in this program or another.
static std::string getDigest(func::FuncOp recipe) {
  OwningOpRef<func::FuncOp> copy = recipe.clone();
  copy->setSymName("recipe");
  std::string text;
  llvm::raw_string_ostream stream(text);
  copy->print(stream, OpPrintingFlags().enableDebugInfo(false));
  return llvm::toHex(llvm::SHA256::hash(llvm::arrayRefFromStringRef(text)));
}

/// The recipes and the callees of `entry`.
static LogicalResult serializeFunctions(func::FuncOp entry,
                                        schema::ExecutableT &out) {
  SetVector<StringRef> recipes, callees;
  entry.walk([&](Operation *op) {
    if (auto pack = dyn_cast<PackOp>(op))
      recipes.insert(pack.getRecipe());
    for (Type type : op->getResultTypes())
      if (auto tensor = dyn_cast<husk::TensorType>(type))
        out.follows_arguments |= tensor.getDevice() == "cuda";
  });
  auto addCallees = [&](CheckedCallOp call) {
    callees.insert_range(
        call.getCallees().getAsValueRange<FlatSymbolRefAttr>());
    if (std::optional<StringRef> unfused = call.getUnfused())
      callees.insert(*unfused);
  };
  entry.walk(addCallees);
  callees.insert_range(recipes);
  SymbolTable symbols(entry->getParentOp());
  // The list grows meanwhile.
  for (size_t next = 0; next < callees.size();) {
    StringRef name = callees[next++];
    auto function = symbols.lookup<func::FuncOp>(name);
    function.walk(addCallees);
    if (failed(serializeFunction(function, append(out.functions))))
      return failure();
    if (recipes.contains(name))
      out.functions.back()->digest = getDigest(function);
  }
  return serializeFunction(entry, emplace(out.main));
}

FailureOr<std::string> husk::serializeExecutable(func::FuncOp entry,
                                                 const CodeImage &image,
                                                 const PTXKernels &ptx) {
  schema::ExecutableT out;
  if (failed(serializeFunctions(entry, out)))
    return failure();
  for (const auto &[name, start] : image.entries) {
    schema::KernelT &kernel = append(out.kernels);
    kernel.name = name;
    kernel.start = static_cast<int64_t>(start);
  }
  for (const auto &[name, own] : ptx.kernels) {
    schema::GPUKernelT &kernel = append(out.gpu_kernels);
    kernel.name = name;
    kernel.ptx = own.text;
    kernel.capability = ptx.capability;
    kernel.threads = own.threads;
    kernel.shared_bytes = own.sharedBytes;
    kernel.awaits = own.awaits;
    kernel.is_specific = own.isSpecific;
  }
  out.image.assign(image.bytes.begin(), image.bytes.end());
  out.architecture = image.architecture;
  out.features.assign(image.features.begin(), image.features.end());
  return schema::toBytes(out);
}

LogicalResult husk::exportProgram(ModuleOp module, const CodeImage &image,
                                  const PTXKernels &ptx, raw_ostream &stream) {
  func::FuncOp entry = getEntryFunction(module);
  schema::CompiledT out;
  if (!entry || failed(serializeBoundary(entry, emplace(out.boundary))))
    return failure();
  FailureOr<std::string> executable = serializeExecutable(entry, image, ptx);
  if (failed(executable))
    return failure();
  out.executable.assign(executable->begin(), executable->end());
  stream << schema::toBytes(out);
  return success();
}
