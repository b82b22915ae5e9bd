// Lowers attention with few queries to a launch of its kernel.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Lowering.h"
#include "Kernels.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace husk;

namespace {
enum Argument : uint8_t { Query, Keys, Values, Mask, Factor };
enum Dim : uint8_t { Batch, Heads, Rows, Width };
} // namespace

/// The sizes of the mask, for the batch, the heads and the queries.
static SmallVector<int64_t> getMaskRows(TensorValue mask) {
  SmallVector<int64_t> rows(Width, 1);
  if (mask)
    llvm::copy(llvm::reverse(getShape(mask).drop_back()), rows.rbegin());
  return rows;
}

bool husk::hasAttentionKernel(TorchOp op, const VectorUnit &unit) {
  constexpr int64_t kMaxWidth = 256;
  if (op.getSchema() != attention::kBoundedSchema || op.getNumResults() != 1 ||
      !getNumber(op, Factor, 1))
    return false;
  auto type = cast<husk::TensorType>(op.getResult(0).getType());
  auto isPlain = [&](TensorValue tensor) {
    return tensor && tensor.getType().getRank() == 4 &&
           tensor.getType().isContiguous() &&
           tensor.getType().getElementType() == type.getElementType();
  };
  TensorValue keys = op.getTensor(Keys), mask = op.getTensor(Mask);
  if (!type.hasStaticShape() || !type.isContiguous() ||
      type.getDevice() != "cpu" || !isActivationType(type.getElementType()) ||
      !isPlain(keys) || !isPlain(op.getTensor(Values)) ||
      getShape(op.getTensor(Values)) != getShape(keys) ||
      !op.getTensor(Query) ||
      getShape(op.getTensor(Query)) != type.getShape() || type.getRank() != 4)
    return false;
  ArrayRef<int64_t> queries = type.getShape(), shape = getShape(keys);
  if (mask &&
      (mask.getType().getRank() < 1 || mask.getType().getRank() > 4 ||
       mask.getType().getElementType() != type.getElementType() ||
       !llvm::all_of(llvm::zip(getMaskRows(mask), queries), [](auto sizes) {
         return std::get<0>(sizes) == 1 ||
                std::get<0>(sizes) == std::get<1>(sizes);
       })))
    return false;
  return type.getNumElements() > 0 && shape[Batch] == queries[Batch] &&
         shape[Heads] > 0 && shape[Rows] != 0 &&
         shape[Width] == queries[Width] && queries[Heads] % shape[Heads] == 0 &&
         queries[Heads] / shape[Heads] * queries[Rows] <= kMaxAttentionRows &&
         shape[Width] % unit.lanes == 0 && shape[Width] <= kMaxWidth;
}

void husk::lowerAttention(TorchOp op, ModuleOp kernels,
                          const VectorUnit &unit) {
  auto type = cast<husk::TensorType>(op.getResult(0).getType());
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
  TensorValue query = op.getTensor(Query), keys = op.getTensor(Keys),
              mask = op.getTensor(Mask);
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
  auto factor =
      static_cast<float>(*getNumber(op, Factor, 1 / std::sqrt(queries[Width])));
  scalars.push_back(constant(llvm::bit_cast<int32_t>(factor)));

  Value result = AllocOp::create(b, type, ValueRange());
  LaunchOp::create(
      b,
      SymbolRefAttr::get(kernels.getSymNameAttr(),
                         FlatSymbolRefAttr::get(b.getContext(), name)),
      constant(queries[Batch] * heads), constant(1), scalars,
      ValueRange{query, keys, op.getTensor(Values), mask ? mask : query},
      result);
  op->replaceAllUsesWith(ValueRange(result));
  op.erase();
}
