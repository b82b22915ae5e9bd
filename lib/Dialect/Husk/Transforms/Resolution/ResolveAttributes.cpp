// Replaces attribute dictionaries by SSA values, by partial evaluation.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Evaluator.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/UB/IR/UBOps.h"

namespace husk {
#define GEN_PASS_DEF_RESOLVEATTRIBUTESPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

namespace {
struct ResolveAttributesPass final
    : husk::impl::ResolveAttributesPassBase<ResolveAttributesPass> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();

    SymbolTable symbols(getOperation());
    OwningOpRef<func::FuncOp> resolved = entry.cloneWithoutRegions();
    Block &body = *resolved->addEntryBlock();
    for (auto [own, old] : llvm::zip(body.getArguments(), entry.getArguments()))
      own.setLoc(old.getLoc());
    if (failed(Evaluator(body, symbols, maxSteps).runEntry(entry)))
      return signalPassFailure();
    for (Operation &op : llvm::make_early_inc_range(body))
      if (isa<LiteralOp, InputOp, arith::ConstantOp>(op) && op.use_empty())
        op.erase();
    entry.getBody().takeBody(resolved->getBody());
    entry.setType(FunctionType::get(&getContext(), entry.getArgumentTypes(),
                                    body.getTerminator()->getOperandTypes()));
  }
};
} // namespace
