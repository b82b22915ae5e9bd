// Checks that a program has reached a level of the dialect.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"

namespace husk {
#define GEN_PASS_DEF_CHECKLEVELPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

static bool hasType(Operation *op, function_ref<bool(Type)> matches) {
  return llvm::any_of(op->getOperandTypes(), matches) ||
         llvm::any_of(op->getResultTypes(), matches);
}

/// The last level that may have `op`, if any may.
static std::optional<Level> findLastLevel(Operation *op) {
  if (isa<arith::ArithDialect>(op->getDialect()))
    return hasType(op, llvm::IsaPred<ShapedType>) ? std::optional<Level>()
                                                  : Level::Executable;
  if (!isa<HuskDialect, func::FuncDialect>(op->getDialect()) &&
      !isa<scf::IfOp, scf::ForOp, scf::YieldOp, ub::PoisonOp>(op))
    return std::nullopt;
  if (isa<ClassOp, Member, InstanceOp, AttributeAccess, DispatchOp, LoadOp,
          StoreOp, EraseOp, InputOp, DataOp, TryOp, ExpectOp, func::CallOp>(
          op) ||
      hasType(op, llvm::IsaPred<ObjectType, LiteralType, AnyType>))
    return Level::Objects;
  if (isa<TangentsOp, GradientsOp, CheckpointOp>(op))
    return Level::Tensors;
  if (isa<DequantMatmulOp, RoutedMatmulOp, DequantRowsOp, DecodeOp, MapOp,
          AttentionOp, GroupOp, PutRowsOp>(op))
    return Level::Fused;
  return Level::Executable;
}

namespace {
struct CheckLevelPass final : husk::impl::CheckLevelPassBase<CheckLevelPass> {
  using Base::Base;

  void runOnOperation() override {
    constexpr std::array kNames = {"objects", "tensors", "fused", "executable"};
    ModuleOp module = getOperation();
    Level wanted = level;
    if (wanted == Level::Executable && hasUnmeasuredWeight(module))
      wanted = Level::Fused;
    auto check = [&](Operation *op) -> WalkResult {
      bool holdsKernels =
          op->hasTrait<OpTrait::SymbolTable>() && !isa<ClassOp>(op);
      if (holdsKernels && level == Level::Executable)
        return WalkResult::skip();
      std::optional<Level> last =
          op->getDialect() ? findLastLevel(op) : std::nullopt;
      if (!last)
        return op->emitOpError("belongs to no level of a Husk program");
      if (*last < wanted)
        return op->emitOpError("belongs to the level '")
               << kNames[static_cast<size_t>(*last)] << "', not to '"
               << kNames[static_cast<size_t>(wanted)] << "'";
      // Their verifiers answer for their bodies.
      return isa<MapOp, DecodeOp>(op) ? WalkResult::skip()
                                      : WalkResult::advance();
    };
    if (module.getBody()->walk<WalkOrder::PreOrder>(check).wasInterrupted())
      return signalPassFailure();
    markAllAnalysesPreserved();
  }
};
} // namespace
