// Turns each husk.dispatch into a call of the handler that it reaches.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/Lookup.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/IR/PatternMatch.h"

namespace husk {
#define GEN_PASS_DEF_RESOLVEDISPATCHPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

static LogicalResult resolve(DispatchOp op, ClassHierarchy &hierarchy,
                             const SymbolTable &symbols) {
  if (llvm::any_of(op.getArguments().getTypes(), llvm::IsaPred<AnyType>))
    return success();
  SmallVector<ClassOp> order =
      hierarchy.orderHandlers(op.getProtocol(), op.getArguments().getTypes());
  if (op.getAfter() >= order.size())
    return op.emitOpError("finds no ")
           << stringifyProtocol(op.getProtocol()) << " left to handle "
           << op.getNameAttr();

  HandlersOp handlers =
      hierarchy.findTable(order[op.getAfter()], op.getProtocol(), op.getName());
  FailureOr<FlatSymbolRefAttr> callee = selectCase(
      op, handlers, handlers.getTable().getAs<ArrayAttr>(op.getName()),
      op.getCaseIndex(), op.getOperandTypes(), symbols);
  if (failed(callee))
    return failure();
  FunctionType type = cast<FunctionType>(
      symbols.lookup<FunctionOpInterface>(callee->getAttr()).getFunctionType());
  bool mayDecline =
      llvm::any_of(type.getResults(), llvm::IsaPred<LiteralType, AnyType>);
  if (!mayDecline &&
      type == FunctionType::get(op.getContext(), op.getOperandTypes(),
                                op.getResultTypes()))
    IRRewriter(op).replaceOpWithNewOp<func::CallOp>(
        op, *callee, op.getResultTypes(), op.getOperands());
  return success();
}

namespace {
struct ResolveDispatchPass final
    : husk::impl::ResolveDispatchPassBase<ResolveDispatchPass> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    ClassHierarchy hierarchy(symbols);
    getOperation().walk([&](DispatchOp op) {
      if (failed(resolve(op, hierarchy, symbols)))
        signalPassFailure();
    });
  }
};
} // namespace
