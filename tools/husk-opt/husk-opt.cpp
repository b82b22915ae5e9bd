// husk-opt: runs Husk's passes on MLIR text, as mlir-opt does.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Tools.h"
#include "husk/InitAll.h"
#include "mlir/IR/DialectRegistry.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"

int husk::runOpt(int argc, char **argv) {
  mlir::DialectRegistry registry;
  husk::registerDialects(registry);
  husk::registerPasses();
  mlir::registerTransformsPasses();
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "Husk's pass driver\n", registry));
}
