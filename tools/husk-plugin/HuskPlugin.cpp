// The husk dialect and its passes, as a plugin for a stock mlir-opt.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/InitAll.h"
#include "mlir/Tools/Plugins/DialectPlugin.h"
#include "mlir/Tools/Plugins/PassPlugin.h"
#include "llvm/Config/llvm-config.h"

#include <mutex>

/// Either flag loads the passes, and a user may give both.
static void registerPassesOnce() {
  static std::once_flag flag;
  std::call_once(flag, husk::registerPasses);
}

extern "C" mlir::DialectPluginLibraryInfo mlirGetDialectPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "Husk", LLVM_VERSION_STRING,
          [](mlir::DialectRegistry *registry) {
            husk::registerDialects(*registry);
            registerPassesOnce();
          }};
}

extern "C" mlir::PassPluginLibraryInfo mlirGetPassPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "Husk", LLVM_VERSION_STRING,
          registerPassesOnce};
}
