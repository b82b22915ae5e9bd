// --husk-group-kernels.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Groups.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_GROUPKERNELSPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

namespace {
struct GroupKernelsPass final
    : husk::impl::GroupKernelsPassBase<GroupKernelsPass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    if (hasUnmeasuredWeight(getOperation()))
      return;
    numSaved += groupProducts(entry.front());
    numSaved += groupRows(entry.front());
  }
};
} // namespace
