// Finds where in memory a view lies, at compile time.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Views.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"

using namespace mlir;
using namespace husk;

static bool isStatic(Value tensor) {
  auto type = cast<husk::TensorType>(tensor.getType());
  return type.hasStaticShape() && type.getNumElements() > 0 &&
         ShapedType::isStaticShape(type.getStrides()) && !type.getConj() &&
         !type.getNeg();
}

/// How far into its operand the result of `op` starts, if `op` is a known view.
static std::optional<int64_t> findOffset(TorchOp op) {
  TensorValue source = op.getTensor(0);
  if (!source || op.getNumOperands() != 1 || op.getGrad() || op.getRaw() ||
      op.getOrdered() || !isStatic(source) ||
      !llvm::all_of(op.getResults(), isStatic))
    return std::nullopt;
  if (op.is(Operator::KeepsStart))
    return 0;
  husk::TensorType type = source.getType();
  std::optional<int64_t> dim = getDim(op, 1, type.getRank());
  std::optional<double> start = getNumber(op, 2, 0);
  if (!isOneOf(op, {aten::Slice, aten::Select}) || !dim || !start)
    return std::nullopt;
  auto size = static_cast<double>(type.getShape()[*dim]);
  double first = std::clamp(*start < 0 ? *start + size : *start, 0.0, size);
  return static_cast<int64_t>(first) * type.computeStrides()[*dim];
}

ResolvedView husk::resolveView(TensorValue view) {
  ResolvedView found{view}, current{view};
  while (auto op = current.base.getDefiningOp<TorchOp>()) {
    std::optional<int64_t> offset = findOffset(op);
    if (!offset)
      break;
    current = {op.getTensor(0), current.offset + *offset, current.depth + 1};
    if (current.base.getType().isContiguous())
      found = current;
  }
  return found;
}
