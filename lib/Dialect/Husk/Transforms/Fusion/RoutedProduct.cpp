// A product in which each group of rows has a quantized matrix of its own.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "RoutedProduct.h"

using namespace mlir;
using namespace husk;

std::optional<RoutedProduct>
RoutedProduct::match(TorchOp op, const Provenance &provenance) {
  if (op.getSchema() != aten::GroupedMm && op.getSchema() != own::kGroupedMm)
    return std::nullopt;
  TensorValue input = op.getTensor(0), value = op.getTensor(1),
              ends = op.getTensor(2);
  if (op.getNumResults() != 1 || !input || !value || !ends ||
      input.getType().getRank() != 2 || value.getType().getRank() != 3 ||
      !provenance.get(value).isQuantizedWeight(/*allowArgument=*/true))
    return std::nullopt;

  RoutedProduct product{{}, input};
  Weight &weight = product.weight;
  weight.user = op;
  weight.ends = ends;
  weight.value = value;
  weight.columns = getShape(value)[1];
  weight.rows = getShape(value)[2];
  weight.isAdjoint = provenance.get(input).usesTangent;
  weight.isTransposed = !weight.isAdjoint;
  for (auto view = value.getDefiningOp<TorchOp>();
       view && findPermutation(view) == SmallVector<int64_t>{0, 2, 1};
       view = weight.value.getDefiningOp<TorchOp>()) {
    weight.value = view.getTensor(0);
    weight.isTransposed = !weight.isTransposed;
  }
  auto result = cast<husk::TensorType>(op.getResult(0).getType());
  if (op.getTensor(3) || getShape(input)[1] != weight.columns ||
      result !=
          input.getType().getDense({result.getShape().front(), weight.rows},
                                   input.getType().getElementType()) ||
      getShape(ends) != getShape(value).take_front() ||
      !ends.getType().getElementType().isSignlessInteger(32) ||
      ends.getType().getDevice() != input.getType().getDevice())
    weight.obstacle = Cause::UnusualOperator;
  if (weight.isAdjoint)
    std::swap(weight.rows, weight.columns);
  weight.findObstacle(input.getType());
  return product;
}

void RoutedProduct::replace(Value packed) const {
  replace([&](TorchBuilder &builder, TensorValue rows,
              husk::TensorType type) -> TensorValue {
    return RoutedMatmulOp::create(builder, type, rows, packed, weight.ends,
                                  weight.isAdjoint);
  });
}

void RoutedProduct::replace(UseBuilder multiply) const {
  TorchOp op = weight.user;
  TorchBuilder builder(op.getLoc(), op);
  op.getResult(0).replaceAllUsesWith(multiply(
      builder, input, cast<husk::TensorType>(op.getResult(0).getType())));
}
