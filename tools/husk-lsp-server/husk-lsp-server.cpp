// husk-lsp-server: MLIR's language server, with the husk dialect.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Tools.h"
#include "husk/InitAll.h"
#include "mlir/IR/DialectRegistry.h"
#include "mlir/Tools/mlir-lsp-server/MlirLspServerMain.h"

int husk::runLspServer(int argc, char **argv) {
  mlir::DialectRegistry registry;
  husk::registerDialects(registry);
  return mlir::failed(mlir::MlirLspServerMain(argc, argv, registry));
}
