// Computes once what is the same within a call, or in every call.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_SHAREVALUESPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// Keeping a larger tensor around would cost more than it saves.
static constexpr int64_t kMaxElements = 1 << 20;

static bool isShareable(TorchOp op, const Aliasing &aliasing) {
  if (!op.isKnown() || op.getOrdered() || op.getGrad() || op.getRaw() ||
      !op.getWrites().empty() || op.getNumResults() != 1)
    return false;
  auto type = cast<husk::TensorType>(op.getResult(0).getType());
  int64_t known = 1;
  for (int64_t size : type.getShape())
    known *= std::max<int64_t>(size, 1);
  return known <= kMaxElements && aliasing.isPrivate(op.getResult(0));
}

namespace {
struct SameCall : DenseMapInfo<Operation *> {
  static unsigned getHashValue(Operation *op) {
    return OperationEquivalence::computeHash(
        op, OperationEquivalence::directHashValue,
        OperationEquivalence::ignoreHashValue,
        OperationEquivalence::IgnoreLocations);
  }
  static bool isEqual(Operation *a, Operation *b) {
    auto isReal = [](Operation *op) {
      return op != getEmptyKey() && op != getTombstoneKey();
    };
    return a == b || (isReal(a) && isReal(b) &&
                      OperationEquivalence::isEquivalentTo(
                          a, b, OperationEquivalence::IgnoreLocations));
  }
};

struct ShareValuesPass final
    : husk::impl::ShareValuesPassBase<ShareValuesPass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    Aliasing aliasing(entry.front());
    auto canChange = [&](Value value) {
      return isa<husk::TensorType>(value.getType()) &&
             !aliasing.isPrivate(value);
    };
    auto isConstant = [](Value value) {
      auto op = value.getDefiningOp<TorchOp>();
      return op && op.getConstant();
    };

    // Arguments may share their storage, so any write outdates all of `recent`.
    DenseSet<Operation *, SameCall> lasting, recent;
    SmallVector<Operation *> repeated;
    for (Operation &next : entry.front()) {
      if (mayChangeTensors(&next))
        recent.clear();
      auto op = dyn_cast<TorchOp>(next);
      if (!op || !isShareable(op, aliasing))
        continue;
      // Another stream might use a GPU's constant before it is ready.
      op.setConstant(
          llvm::all_of(op.getOperands(), isConstant) &&
          cast<husk::TensorType>(op.getResult(0).getType()).getDevice() ==
              "cpu");
      numConstant += op.getConstant();
      auto &known =
          llvm::any_of(op.getOperands(), canChange) ? recent : lasting;
      if (auto [earlier, isNew] = known.insert(op); !isNew) {
        op->replaceAllUsesWith(*earlier);
        repeated.push_back(op);
      }
    }
    numShared += repeated.size();
    for (Operation *op : repeated)
      op->erase();
  }
};
} // namespace
