// Writes a compiled module as a program for the runtime.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Target/Program/Export.h"
#include "Serialize.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/SHA256.h"

using namespace mlir;
using namespace husk;
namespace json = llvm::json;

/// Equal for recipes that compute the same, in this program or another.
static std::string getDigest(func::FuncOp recipe) {
  OwningOpRef<func::FuncOp> copy = recipe.clone();
  copy->setSymName("recipe");
  std::string text;
  llvm::raw_string_ostream stream(text);
  copy->print(stream, OpPrintingFlags().enableDebugInfo(false));
  return llvm::toHex(llvm::SHA256::hash(llvm::arrayRefFromStringRef(text)));
}

LogicalResult husk::exportProgram(ModuleOp module, const CodeImage &image,
                                  raw_ostream &stream, const PTXKernels &ptx) {
  func::FuncOp entry = getEntryFunction(module);
  if (!entry)
    return failure();
  FailureOr<json::Object> boundary = serializeBoundary(entry);
  FailureOr<json::Object> main = serializeFunction(entry);
  if (failed(boundary) || failed(main))
    return failure();

  json::Object recipes;
  for (PackOp pack : entry.getOps<PackOp>()) {
    if (recipes.get(pack.getRecipe()))
      continue;
    auto function = module.lookupSymbol<func::FuncOp>(pack.getRecipe());
    FailureOr<json::Object> recipe = serializeFunction(function);
    if (failed(recipe))
      return failure();
    (*recipe)["digest"] = getDigest(function);
    recipes[pack.getRecipe()] = std::move(*recipe);
  }

  json::Object functions;
  SymbolTable symbols(module);
  for (CheckedCallOp call : entry.getOps<CheckedCallOp>()) {
    SmallVector<StringRef> names(
        call.getCallees().getAsValueRange<FlatSymbolRefAttr>());
    if (std::optional<StringRef> unfused = call.getUnfused())
      names.push_back(*unfused);
    for (StringRef name : names) {
      if (functions.get(name))
        continue;
      FailureOr<json::Object> function =
          serializeFunction(symbols.lookup<func::FuncOp>(name));
      if (failed(function))
        return failure();
      functions[name] = std::move(*function);
    }
  }

  json::Object kernels, gpuKernels;
  for (const auto &[name, start] : image.entries)
    kernels[name] = start;
  for (const auto &[name, kernel] : ptx.kernels)
    gpuKernels[name] = json::Object{{"ptx", kernel.text},
                                    {"capability", ptx.capability},
                                    {"threads", kernel.threads},
                                    {"shared_bytes", kernel.sharedBytes},
                                    {"awaits", kernel.awaits}};

  bool followsArguments = false;
  entry.walk([&](Operation *op) {
    for (Type type : op->getResultTypes())
      if (auto tensor = dyn_cast<husk::TensorType>(type))
        followsArguments |= tensor.getDevice() == "cuda";
  });

  // One line for the caller, one for the runtime, and then the code.
  stream << json::Value(std::move(*boundary)) << '\n'
         << json::Value(json::Object{{"main", std::move(*main)},
                                     {"recipes", std::move(recipes)},
                                     {"follows_arguments", followsArguments},
                                     {"functions", std::move(functions)},
                                     {"kernels", std::move(kernels)},
                                     {"architecture", image.architecture},
                                     {"features", json::Array(image.features)},
                                     {"gpu_kernels", std::move(gpuKernels)}})
         << '\n'
         << image.bytes;
  return success();
}
