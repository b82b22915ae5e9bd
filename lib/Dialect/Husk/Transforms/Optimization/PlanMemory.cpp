// Gives temporaries that are never in use at once the same buffer.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/IR/Matchers.h"

namespace husk {
#define GEN_PASS_DEF_PLANMEMORYPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// The type of `op` with all its sizes, if they are constant.
static husk::TensorType findStaticType(AllocOp op) {
  SmallVector<int64_t> shape(op.getType().getShape());
  auto next = op.getDynamicSizes().begin();
  for (int64_t &size : llvm::make_filter_range(shape, ShapedType::isDynamic)) {
    APInt known;
    if (!matchPattern(*next++, m_ConstantInt(&known)))
      return {};
    size = known.getSExtValue();
  }
  return op.getType().getDense(shape, op.getType().getElementType());
}

static Operation *findLastUse(AllocOp op, const Aliasing &aliasing) {
  Operation *last = op;
  for (Value alias : aliasing.getAliases(op))
    for (Operation *user : alias.getUsers())
      if (comesBefore(last, user))
        last = last->getBlock()->findAncestorOpInBlock(*user);
  return last;
}

namespace {
struct PlanMemoryPass final : husk::impl::PlanMemoryPassBase<PlanMemoryPass> {
  void runOnOperation() override {
    // A larger tensor takes far longer to fill than to allocate, and keeping it
    // would add to the memory of every program.
    constexpr int64_t kMaxElements = 1 << 18;
    struct Buffer {
      int64_t number;
      Operation *lastUse;
    };
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    Aliasing aliasing(entry.front());
    DenseMap<Type, SmallVector<Buffer>> buffers;
    int64_t count = 0;
    for (AllocOp op : entry.getOps<AllocOp>()) {
      husk::TensorType type = findStaticType(op);
      if (!type || type.getDevice() != "cpu" ||
          type.getNumElements() > kMaxElements || !aliasing.isPrivate(op))
        continue;
      SmallVector<Buffer> &alike = buffers[type];
      Buffer *free = llvm::find_if(alike, [&](Buffer buffer) {
        return buffer.lastUse->isBeforeInBlock(op);
      });
      if (free == alike.end())
        free = &alike.emplace_back(Buffer{count++, op});
      free->lastUse = findLastUse(op, aliasing);
      op.setBuffer(free->number);
    }
    numBuffers += count;
  }
};
} // namespace
