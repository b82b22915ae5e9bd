// Spells out the operators that hide a product with a quantized weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Product.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_EXPANDPRODUCTSPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// The matrix of `rows` by `columns`, in f32.
static TensorValue decode(TorchBuilder &builder, const Weight &weight) {
  if (!weight.unpack)
    return builder.arithmetic(
        kMul, weight.value,
        builder.reshape(weight.scale, {getNumElements(weight.scale), 1}));
  WeightForm form = weight.unpack(builder, weight.user, weight);
  TensorValue values = builder.reshape(form.terms[WeightForm::kCodes].value,
                                       form.terms[Scale].shape);
  for (auto [plane, schema] :
       {std::pair(Zero, kSub), std::pair(Scale, kMul), std::pair(Offset, kAdd)})
    values = builder.arithmetic(schema, values, form.terms[plane].value);
  return builder.reshape(values, {weight.rows, weight.columns});
}

/// Replaces `op` by `lhs @ rhs` in the type `element`.
static void multiply(TorchBuilder &builder, TorchOp op, TensorValue lhs,
                     TensorValue rhs, Type element) {
  auto type = cast<husk::TensorType>(op.getResult(0).getType());
  lhs = builder.convert(lhs, element);
  rhs = builder.convert(rhs, element);
  TensorValue product = builder.call("aten::matmul", {lhs, rhs},
                                     type.getDense(type.getShape(), element));
  op.getResult(0).replaceAllUsesWith(
      builder.convert(product, type.getElementType()));
}

namespace {
struct ExpandProductsPass final
    : husk::impl::ExpandProductsPassBase<ExpandProductsPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.getBody().hasOneBlock())
      return;
    Aliasing aliasing(function.front());
    Provenance provenance(function, aliasing);
    SmallVector<TorchOp> expanded;
    for (TorchOp op : llvm::to_vector(function.getOps<TorchOp>())) {
      TorchBuilder builder(op.getLoc(), op);
      std::optional<Product> product = Product::matchOpaque(op, provenance);
      if (product && product->weight.obstacle.empty())
        multiply(builder, op, product->input,
                 builder.transpose(decode(builder, product->weight)),
                 builder.getF32Type());
      else if (op.getSchema() == "aten::_int_mm" && op.getNumResults() == 1 &&
               op.getTensor(0) && op.getTensor(1) &&
               !isGPU(op.getTensor(0).getType().getDevice()))
        multiply(builder, op, op.getTensor(0), op.getTensor(1),
                 builder.getI32Type());
      else
        continue;
      expanded.push_back(op);
    }
    for (TorchOp op : expanded)
      op.erase();
  }
};
} // namespace
