// Finds the uses of low-bit tensors that are no product that Husk knows.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "UnknownUses.h"

using namespace mlir;
using namespace husk;

/// The bits of an element, or 0 for a mask or an index.
static unsigned getCodeBits(BlockArgument codes) {
  unsigned width = cast<husk::TensorType>(codes.getType())
                       .getElementType()
                       .getIntOrFloatBitWidth();
  return width == 1 || width == 64 ? 0 : width;
}

/// Scales and zero points are vectors.
static bool isMatrix(Value tensor) {
  return llvm::count_if(getShape(tensor),
                        [](int64_t size) { return size > 1; }) > 1;
}

static Weight describe(TorchOp user, BlockArgument codes, Cause obstacle) {
  Weight weight;
  weight.user = user;
  weight.value = cast<TensorValue>(Value(codes));
  weight.obstacle = obstacle;
  weight.columns = getShape(codes).empty() ? 1 : getShape(codes).back();
  weight.rows = getNumElements(codes) / std::max<int64_t>(weight.columns, 1);
  return weight;
}

SmallVector<Weight> husk::findUnknownUses(func::FuncOp entry,
                                          const Provenance &provenance,
                                          const DenseSet<Operation *> &known) {
  SmallVector<Weight> found;
  DenseSet<Value> accounted, unpacked;
  // For each tensor of codes, where it first meets the call's own values.
  llvm::MapVector<Value, TorchOp> meetings;
  for (TorchOp op : listCalls(entry.front())) {
    bool isUnknown = !op.isKnown() && !known.contains(op);
    bool isShift = op.getMeaning() == Meaning::ShiftLeft ||
                   op.getMeaning() == Meaning::ShiftRight;
    Origin weights, all;
    for (Value operand : op.getOperands()) {
      Origin origin = provenance.get(operand);
      all.join(origin);
      if (origin.codes && isShift)
        unpacked.insert(origin.codes);
      if (!origin.isQuantizedWeight(/*allowArgument=*/isUnknown) ||
          !getCodeBits(origin.codes))
        continue;
      weights.join(origin);
      if (isUnknown || known.contains(op))
        accounted.insert(origin.codes);
    }
    if (!weights.codes)
      continue;
    if (isUnknown &&
        (getCodeBits(weights.codes) <= 8 || isMatrix(weights.codes)))
      found.push_back(describe(op, weights.codes, Cause::UnknownOperator));
    else if (TorchOp &met = meetings[weights.codes];
             !met || (!all.isQuantizedWeight(false) &&
                      llvm::all_of(met.getOperands(), [&](Value operand) {
                        Origin origin = provenance.get(operand);
                        return !origin.varies && !origin.usesCallArgument;
                      })))
      met = op;
  }
  for (auto [value, op] : meetings) {
    auto codes = cast<BlockArgument>(value);
    if (!accounted.contains(codes) && isMatrix(codes) &&
        (getCodeBits(codes) <= 8 || unpacked.contains(codes)) &&
        provenance.getAliasing().getWriters(codes).empty())
      found.push_back(describe(op, codes, Cause::UnknownUse));
  }
  return found;
}
