// Gives each matrix in a batch of quantized weights its own product.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Product.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_SPLITBATCHESPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// bmm(%a, %b)  ->  stack([mm(%a[0], %b[0]), mm(%a[1], %b[1]), ...])
static void split(const Product &product, int64_t batch) {
  TorchOp op = product.weight.user;
  TorchBuilder builder(op.getLoc(), op);
  auto type = cast<husk::TensorType>(op.getResult(0).getType());
  auto pieceType =
      type.getDense(type.getShape().drop_front(), type.getElementType());
  unsigned first = product.addend || product.bias ? 1 : 0;
  SmallVector<Value> pieces;
  for (int64_t index = 0; index < batch; ++index) {
    TensorValue lhs = builder.select(op.getTensor(first), 0, index);
    TensorValue rhs = builder.select(op.getTensor(first + 1), 0, index);
    pieces.push_back(builder.call(aten::Mm, {lhs, rhs}, pieceType));
  }
  Value stacked = builder.callWithList(aten::Stack, pieces, {}, type);
  op.getResult(0).replaceAllUsesWith(product.finish(
      builder, stacked, first ? op.getTensor(0) : TensorValue()));
  op.erase();
}

namespace {
struct SplitBatchesPass final
    : husk::impl::SplitBatchesPassBase<SplitBatchesPass> {
  using Base::Base;

  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.getBody().hasOneBlock())
      return;
    Aliasing aliasing(function.front());
    Provenance provenance(function, aliasing);
    SmallVector<Product, 0> batches;
    for (TorchOp op : function.getOps<TorchOp>()) {
      std::optional<Product> product = Product::match(op, provenance);
      if (product && product->weight.obstacle == Cause::LargeBatch &&
          getShape(product->weight.value)[0] <= maxBatch &&
          !provenance.get(product->weight.value).usesCallArgument)
        batches.push_back(*product);
    }
    for (const Product &product : llvm::reverse(batches))
      split(product, getShape(product.weight.value)[0]);
  }
};
} // namespace
