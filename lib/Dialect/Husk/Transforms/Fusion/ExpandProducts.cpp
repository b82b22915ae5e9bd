// Spells out the operators that hide a product with a quantized weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Product.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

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
        aten::Mul, weight.value,
        builder.reshape(weight.scale, {getNumElements(weight.scale), 1}));
  WeightForm form = weight.unpack(builder, weight.user, weight);
  TensorValue values = builder.reshape(form.terms[WeightForm::kCodes].value,
                                       form.terms[Scale].shape);
  for (auto [plane, schema] :
       {std::pair(Zero, aten::Sub), std::pair(Scale, aten::Mul),
        std::pair(Offset, aten::Add)})
    values = builder.arithmetic(schema, values, form.terms[plane].value);
  return builder.reshape(values, {weight.rows, weight.columns});
}

/// Replaces `op` by `lhs @ rhs` in the type `element`.
static void multiply(PatternRewriter &rewriter, TorchOp op, TensorValue lhs,
                     TensorValue rhs, Type element) {
  TorchBuilder builder(op.getLoc(), rewriter);
  auto type = cast<husk::TensorType>(op.getResult(0).getType());
  lhs = builder.convert(lhs, element);
  rhs = builder.convert(rhs, element);
  TensorValue product = builder.call(aten::Matmul, {lhs, rhs},
                                     type.getDense(type.getShape(), element));
  rewriter.replaceOp(op, builder.convert(product, type.getElementType()));
}

namespace {

/// _weight_int8pack_mm(%x, %q, %s)  ->  matmul(%x, t(%q * %s))
struct ExpandOpaqueProduct final : OpRewritePattern<TorchOp> {
  ExpandOpaqueProduct(MLIRContext *context, const Provenance &provenance)
      : Base(context), provenance(provenance) {}

  LogicalResult matchAndRewrite(TorchOp op,
                                PatternRewriter &rewriter) const override {
    std::optional<Product> product = Product::matchOpaque(op, provenance);
    if (!product || product->weight.obstacle)
      return rewriter.notifyMatchFailure(op, "it hides no known product");
    TorchBuilder builder(op.getLoc(), rewriter);
    multiply(rewriter, op, product->input,
             builder.transpose(decode(builder, product->weight)),
             builder.getF32Type());
    return success();
  }

  const Provenance &provenance;
};

/// _int_mm(%x, %q)  ->  matmul(int32(%x), int32(%q))
struct ExpandIntegerProduct final : OpRewritePattern<TorchOp> {
  using Base::Base;
  LogicalResult matchAndRewrite(TorchOp op,
                                PatternRewriter &rewriter) const override {
    if (op.getSchema() != aten::IntMm || op.getNumResults() != 1 ||
        !op.getTensor(0) || !op.getTensor(1) ||
        isGPU(op.getTensor(0).getType().getDevice()))
      return rewriter.notifyMatchFailure(op, "it is no _int_mm on the CPU");
    multiply(rewriter, op, op.getTensor(0), op.getTensor(1),
             rewriter.getI32Type());
    return success();
  }
};

struct ExpandProductsPass final
    : husk::impl::ExpandProductsPassBase<ExpandProductsPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.getBody().hasOneBlock())
      return;
    Aliasing aliasing(function.front());
    Provenance provenance(function, aliasing);
    RewritePatternSet patterns(&getContext());
    patterns.add<ExpandOpaqueProduct>(&getContext(), provenance);
    patterns.add<ExpandIntegerProduct>(&getContext());
    walkAndApplyPatterns(function, std::move(patterns));
  }
};

} // namespace
