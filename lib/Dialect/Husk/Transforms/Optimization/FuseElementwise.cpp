// Gathers chains of element-wise ops into husk.map ops.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "MapBody.h"
#include "Views.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace husk {
#define GEN_PASS_DEF_FUSEELEMENTWISEPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// PyTorch vectorizes across narrower rows, and a kernel does not.
static constexpr int64_t kMinWidth = 8;
/// These bound the size of a kernel, and the search for its ops.
static constexpr size_t kMaxOps = 32, kMaxPieces = 32, kMaxDistance = 256;

using Chain = SetVector<Operation *>;

static bool isOnGPU(TorchOp op) {
  return isGPU(cast<husk::TensorType>(op.getResult(0).getType()).getDevice());
}

/// Whether a kernel for `root` should also compute `op`. It does so again for
/// each row that `op` is broadcast to. Only on a GPU is that cheaper than a
/// launch.
static bool isWorthJoining(TorchOp op, TorchOp root) {
  ArrayRef<int64_t> own = getShape(op.getResult(0)),
                    shape = getShape(root.getResult(0));
  if (!own.empty() && own.size() == shape.size() &&
      own.drop_back() == shape.drop_back())
    return true;
  return isOnGPU(root) && !isReduction(op) && !own.empty() &&
         llvm::all_of(own.drop_back(), [](int64_t size) { return size == 1; });
}

/// On its own, another op makes one pass over memory already. But on a GPU the
/// product before it could take it in.
static bool isWorthAlone(TorchOp op) {
  return op.getMeaning() == Meaning::Softmax ||
         op.getMeaning() == Meaning::LayerNorm ||
         (isOnGPU(op) && llvm::any_of(op.getOperands(), [](Value operand) {
            return operand.getDefiningOp<DequantMatmulOp>();
          }));
}

namespace {
/// A kernel has a loop for each piece of a row that concatenations tell apart,
/// and nested ones multiply their pieces.
class Pieces {
public:
  /// Takes the ops last first. Fails if `op` would make too many.
  bool add(TorchOp op) {
    size_t own = 1, placed = 0;
    for (Operation *user : op->getUsers())
      if (size_t uses = copies.lookup(user)) {
        own = std::max(own, uses);
        placed += isCat(cast<TorchOp>(user)) ? uses : 0;
      }
    own = std::max(own, placed);
    size_t more = isCat(op) ? own * (op.getNumOperands() - 1) : 0;
    if (more && !copies.empty() && count + more > kMaxPieces)
      return false;
    count += more;
    copies[op] = own;
    return true;
  }

private:
  static bool isCat(TorchOp op) { return op.getMeaning() == Meaning::Cat; }

  size_t count = 1;
  /// At how many places of the row each op's result is used.
  DenseMap<Operation *, size_t> copies;
};
} // namespace

/// `root` and the ops that serve only it, last first.
static Chain findChain(TorchOp root) {
  Chain chain;
  chain.insert(root);
  Pieces pieces;
  pieces.add(root);
  Operation *next = root->getPrevNode();
  for (size_t distance = 0;
       next && distance < kMaxDistance && chain.size() < kMaxOps;
       ++distance, next = next->getPrevNode()) {
    // The chain runs where its root is.
    if (mayChangeTensors(next))
      break;
    auto op = dyn_cast<TorchOp>(next);
    if (!op)
      continue;
    if (!op->use_empty() &&
        llvm::all_of(op->getUsers(),
                     [&](Operation *user) { return chain.contains(user); }) &&
        isRowOp(op) && isWorthJoining(op, root) && pieces.add(op))
      chain.insert(op);
  }
  return chain;
}

/// The scale of a quantized row is one number, but comes from all of the row.
static bool isWide(const Chain &chain) {
  return getWidth(chain.front()->getResult(0)) >= kMinWidth ||
         llvm::any_of(chain, [](Operation *op) {
           Meaning meaning = cast<TorchOp>(op).getMeaning();
           return (meaning == Meaning::Max || meaning == Meaning::Min) &&
                  getWidth(op->getOperand(0)) >= kMinWidth;
         });
}

static void replaceByMap(const Chain &chain) {
  SetVector<Value> views;
  for (Operation *op : llvm::reverse(chain))
    for (Value operand : op->getOperands())
      if (!chain.contains(operand.getDefiningOp()))
        views.insert(operand);

  SmallVector<Value> inputs;
  SmallVector<int64_t> offsets;
  for (Value view : views) {
    ResolvedView resolved = resolveView(cast<TensorValue>(view));
    inputs.push_back(resolved.base);
    offsets.push_back(resolved.depth ? resolved.offset : -1);
  }
  Value result = chain.front()->getResult(0);
  ImplicitLocOpBuilder b(result.getLoc(), chain.front());
  auto map = MapOp::create(
      b, result.getType(), inputs, b.getDenseI64ArrayAttr(offsets),
      b.getTypeArrayAttr(ValueRange(views.getArrayRef()).getTypes()));

  Block *body = b.createBlock(&map.getBody());
  IRMapping rows;
  for (Value view : views)
    rows.map(view, body->addArgument(
                       MapOp::getRowType(cast<TensorValue>(view).getType()),
                       view.getLoc()));
  for (Operation *op : llvm::reverse(chain)) {
    b.setLoc(op->getLoc());
    rows.map(op->getResult(0), buildRow(b, cast<TorchOp>(op), rows));
  }
  YieldOp::create(b, rows.lookup(result));
  result.replaceAllUsesWith(map);
  for (Operation *op : chain)
    op->erase();
}

namespace {
struct FuseElementwisePass final
    : husk::impl::FuseElementwisePassBase<FuseElementwisePass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();
    for (Operation *next = &entry.front().back(); next;
         next = next->getPrevNode()) {
      auto root = dyn_cast<TorchOp>(next);
      if (!root || !isRowOp(root) ||
          !findDimOrder(cast<husk::TensorType>(root.getResult(0).getType())))
        continue;
      Chain chain = findChain(root);
      if (!isWide(chain) || (chain.size() < 2 && !isWorthAlone(root)))
        continue;
      numFused += chain.size();
      next = root->getNextNode();
      replaceByMap(chain);
    }
  }
};
} // namespace
