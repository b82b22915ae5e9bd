// Lowers attention with few queries to a launch of its kernel.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Lowering.h"
#include "Kernels.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace husk;

using enum AttentionOp::Dim;

/// The sizes of the mask, for the batch, the heads and the queries.
static SmallVector<int64_t> getMaskRows(TensorValue mask) {
  SmallVector<int64_t> rows(Width, 1);
  if (mask)
    llvm::copy(llvm::reverse(getShape(mask).drop_back()), rows.rbegin());
  return rows;
}

bool husk::hasAttentionKernel(AttentionOp op, const VectorUnit &unit) {
  constexpr int64_t kMaxWidth = 256;
  husk::TensorType type = op.getType(), keys = op.getKeys().getType();
  if (!op.findFixedScale() || !type.hasStaticShape() || !type.isContiguous() ||
      type.getDevice() != "cpu" || !isActivationType(type.getElementType()) ||
      !keys.isContiguous() || op.getValues().getType() != keys ||
      getShape(op.getQuery()) != type.getShape())
    return false;
  ArrayRef<int64_t> queries = type.getShape(), shape = keys.getShape();
  if (TensorValue mask = op.getMask();
      mask && (mask.getType().getRank() < 1 ||
               mask.getType().getElementType() != type.getElementType() ||
               ShapedType::isDynamicShape(getMaskRows(mask))))
    return false;
  return type.getNumElements() > 0 && shape[Batch] == queries[Batch] &&
         shape[Rows] != 0 && shape[Width] == queries[Width] &&
         queries[Heads] / shape[Heads] * queries[Rows] <= kMaxAttentionRows &&
         shape[Width] % unit.lanes == 0 && shape[Width] <= kMaxWidth;
}

void husk::lowerAttention(AttentionOp op, ModuleOp kernels,
                          const VectorUnit &unit) {
  husk::TensorType type = op.getType();
  ArrayRef<int64_t> queries = type.getShape();
  std::string name =
      llvm::formatv("attend_{0}_{1}", type.getElementType(), queries[Width]);
  if (!kernels.lookupSymbol(name))
    generateAttentionKernel(kernels, name, type.getElementType(),
                            queries[Width], unit);

  ImplicitLocOpBuilder b(op.getLoc(), op);
  auto constant = [&](int64_t value) -> Value {
    return arith::ConstantIntOp::create(b, value, 64);
  };
  auto getSize = [&](TensorValue tensor, int64_t dim) {
    return materializeSize(b, getShape(tensor)[dim], tensor, dim);
  };
  TensorValue query = op.getQuery(), keys = op.getKeys(), mask = op.getMask();
  int64_t heads = getShape(keys)[Heads];
  SmallVector<Value> scalars = {
      constant(heads), constant(queries[Heads] / heads),
      constant(queries[Rows]), getSize(keys, Rows),
      mask ? getSize(mask, mask.getType().getRank() - 1) : constant(0)};
  SmallVector<int64_t> rows = getMaskRows(mask);
  for (auto [dim, size] : llvm::enumerate(rows))
    scalars.push_back(constant(
        size == 1
            ? 0
            : llvm::product_of(llvm::drop_begin(rows, dim + 1), int64_t(1))));
  auto factor = static_cast<float>(op.findFixedScale().value_or(1));
  scalars.push_back(constant(llvm::bit_cast<int32_t>(factor)));

  Value result = AllocOp::create(b, type, ValueRange());
  LaunchOp::create(
      b,
      SymbolRefAttr::get(kernels.getSymNameAttr(),
                         FlatSymbolRefAttr::get(b.getContext(), name)),
      constant(queries[Batch] * heads), constant(1), scalars,
      ValueRange{query, keys, op.getValues(), mask ? mask : query}, result);
  op->replaceAllUsesWith(ValueRange(result));
  op.erase();
}
