// Lets attention on the CPU read a cache and a mask as they are stored.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "AttentionSources.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"

using namespace mlir;
using namespace husk;

namespace {

/// Follows the operands of one op back, over ops whose own operands are still
/// as they read them.
struct Tracker {
  /// The op that gives `tensor`, if it is a call of `schema`.
  TorchOp find(Value tensor, StringRef schema) const;
  TensorValue findScales(TensorValue &tensor) const;
  std::optional<double> findNumber(Value tensor) const;

  void takeInScales();
  void takeInSlots();
  void takeInTruths();

  AttentionOp user;
  const Aliasing &aliasing;
};

} // namespace

TorchOp Tracker::find(Value tensor, StringRef schema) const {
  auto op = tensor ? tensor.getDefiningOp<TorchOp>() : TorchOp();
  if (op && op.getSchema() == aten::Slice && isIdleView(op))
    return find(op.getTensor(0), schema);
  if (!op || op.getSchema() != schema || op.getGrad() || op.getRaw() ||
      op->getBlock() != user->getBlock() ||
      !aliasing.getWriters(tensor).empty())
    return {};
  // Two arguments may be one tensor.
  auto isRead = [&](Value target) {
    return llvm::any_of(op.getOperands(), [&](Value operand) {
      return aliasing.getStorage(operand) == aliasing.getStorage(target) ||
             (aliasing.isExternal(operand) && aliasing.isExternal(target));
    });
  };
  for (Operation *between = op; between != user;
       between = between->getNextNode()) {
    auto call = dyn_cast<TorchOp>(between);
    if (mayChangeTensors(between) &&
        (!call || !call.isKnown() ||
         llvm::any_of(call.getWrites(), [&](int64_t number) {
           return isRead(call.getOperand(number));
         })))
      return {};
  }
  return op;
}

/// If `tensor` is bytes times a column of scales, makes it those bytes.
TensorValue Tracker::findScales(TensorValue &tensor) const {
  TorchOp rounding = find(tensor, aten::ToCopy);
  TorchOp product = find(rounding ? rounding.getTensor(0) : tensor, aten::Mul);
  TorchOp widening =
      product ? find(product.getTensor(0), aten::ToCopy) : TorchOp();
  if (!widening || !product.getTensor(1))
    return {};
  husk::TensorType codes = widening.getTensor(0).getType(),
                   scales = product.getTensor(1).getType();
  if (!codes.getElementType().isSignlessInteger(8) ||
      !scales.getElementType().isF32() ||
      !product.getTensor(0).getType().getElementType().isF32() ||
      codes.getDevice() != "cpu" || scales.getDevice() != "cpu" ||
      codes.getShape() != getShape(tensor) || scales.getRank() != 4 ||
      getWidth(scales) != 1 ||
      scales.getShape().drop_back() != codes.getShape().drop_back())
    return {};
  tensor = widening.getTensor(0);
  return product.getTensor(1);
}

void Tracker::takeInScales() {
  TensorValue keys = user.getKeys(), values = user.getValues();
  std::array<Value, 2> scales = {findScales(keys), findScales(values)};
  if (llvm::is_contained(scales, Value()))
    return;
  user.getKeysMutable().assign(keys);
  user.getValuesMutable().assign(values);
  user.getScalesMutable().assign(scales);
}

void Tracker::takeInSlots() {
  SmallVector<OpOperand *> parts = {&user.getKeysMutable(),
                                    &user.getValuesMutable()};
  llvm::append_range(parts, llvm::make_pointer_range(user.getScalesMutable()));
  SmallVector<TorchOp> choices;
  for (OpOperand *part : parts) {
    TorchOp choice = choices.emplace_back(find(part->get(), aten::IndexSelect));
    if (!choice || !findRowIndices(choice) ||
        findRowIndices(choice) != findRowIndices(choices[0]) ||
        getShape(choice.getTensor(0))[0] !=
            getShape(choices[0].getTensor(0))[0])
      return;
  }
  TensorValue slots = findRowIndices(choices[0]);
  if (!slots.getType().getElementType().isInteger(64) ||
      getShape(choices[0].getTensor(0))[0] <= 0 ||
      getShape(slots)[0] != getShape(user.getQuery())[0])
    return;
  for (auto [part, choice] : llvm::zip(parts, choices))
    part->set(choice.getTensor(0));
  user.getSlotsMutable().assign(slots);
  keepOnlyCheck(cast<TorchOp>(OpBuilder(user).clone(*choices[0])));
}

std::optional<double> Tracker::findNumber(Value tensor) const {
  TorchOp op = find(tensor, aten::ScalarTensor);
  return op ? getNumber(op, 0) : std::nullopt;
}

void Tracker::takeInTruths() {
  auto assign = [&](TensorValue mask) {
    if (mask.getType().getRank() > 0)
      user.getMaskMutable().assign(mask);
  };
  if (TorchOp choice = find(user.getMask(), aten::Where);
      choice && choice.getTensor(0) &&
      choice.getTensor(0).getType().getElementType().isInteger(1) &&
      findNumber(choice.getTensor(1)) == 0 &&
      findNumber(choice.getTensor(2)) ==
          -std::numeric_limits<double>::infinity())
    assign(choice.getTensor(0));
  if (TorchOp expansion = find(user.getMask(), aten::Expand);
      expansion && expansion.getTensor(0).getType().getRank() > 0)
    assign(expansion.getTensor(0));
}

void husk::readInPlace(AttentionOp op, const Aliasing &aliasing) {
  if (!op.findFixedScale() || op.getSlots() || !op.getScales().empty() ||
      !AttentionOp::suitsCPUKernels(op.getQuery().getType(), op.getType(),
                                    op.getMask()))
    return;
  Tracker tracker{op, aliasing};
  tracker.takeInScales();
  tracker.takeInSlots();
  if (op.getSlots() || !op.getScales().empty() ||
      op.getType().getElementType().isF32())
    tracker.takeInTruths();
}
