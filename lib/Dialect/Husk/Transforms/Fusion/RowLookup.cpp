// An embedding, or some other choice of a quantized weight's rows.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "RowLookup.h"

using namespace mlir;
using namespace husk;

std::optional<RowLookup> RowLookup::match(TorchOp op,
                                          const Provenance &provenance) {
  TensorValue indices = findRowIndices(op), value = op.getTensor(0);
  if (!indices || !value || value.getType().getRank() != 2 || op.getRaw() ||
      !value.getType().getElementType().isFloat() || !value.getDefiningOp())
    return std::nullopt;
  Type index = indices.getType().getElementType();
  Origin origin = provenance.get(value);
  // A mask is made of integers too, but has no scale and no table.
  bool isMask = !origin.usesFloats && !isOneOf(op, {aten::Embedding});
  if ((!index.isSignlessInteger(64) && !index.isSignlessInteger(32)) ||
      !origin.isQuantizedWeight(/*allowArgument=*/true) || isMask ||
      2 * origin.information < getNumElements(value))
    return std::nullopt;

  RowLookup lookup;
  lookup.indices = indices;
  Weight &weight = lookup.weight;
  weight.user = op;
  weight.value = value;
  weight.rows = getShape(value)[0];
  weight.columns = getShape(value)[1];
  weight.findObstacle(value.getType());
  weight.isLookup = true;
  if (!weight.obstacle && indices.getType().getDevice() != weight.device)
    weight.obstacle = {Cause::IndicesElsewhere, Term::Whole, weight.device};
  // Indexing orders its result as the indices and the weight are ordered.
  if (!weight.obstacle &&
      !cast<husk::TensorType>(op.getResult(0).getType()).isContiguous())
    weight.obstacle = Cause::RowsWithGaps;
  return lookup;
}

void RowLookup::replace(Value packed) const {
  replace([&](TorchBuilder &builder, TensorValue rows,
              husk::TensorType type) -> TensorValue {
    return DequantRowsOp::create(builder, type, rows, packed);
  });
}

void RowLookup::replace(UseBuilder lookUp) const {
  TorchOp op = weight.user;
  TorchBuilder builder(op.getLoc(), op);
  auto type = cast<husk::TensorType>(op.getResult(0).getType());
  Value result =
      lookUp(builder, builder.convert(indices, builder.getI64Type()), type);
  op.getResult(0).replaceAllUsesWith(result);
  keepOnlyCheck(op);
}
