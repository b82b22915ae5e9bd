// Lowers attention to a launch of one of its kernels.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "AttentionOperands.h"
#include "Common/Lowering.h"
#include "Kernels.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace husk;

using enum AttentionOp::Dim;

static bool hasFewRows(AttentionOp op) {
  ArrayRef<int64_t> query = getShape(op.getQuery());
  return query[Rows] >= 0 &&
         query[Heads] / getShape(op.getKeys())[Heads] * query[Rows] <=
             AttentionSpec::kFewRows;
}

bool husk::hasAttentionKernel(AttentionOp op) {
  // A launch would copy keys that have gaps. With 16-bit floats, PyTorch may
  // have a faster instruction for many rows.
  return op.needsKernel() ||
         (op.findFixedScale() &&
          AttentionOp::suitsCPUKernels(op.getQuery().getType(), op.getType(),
                                       op.getMask()) &&
          (hasFewRows(op) ? findDimOrder(op.getKeys().getType()) &&
                                findDimOrder(op.getValues().getType())
                          : op.getType().getElementType().isF32()));
}

namespace {

struct Launcher {
  Value constant(int64_t value) {
    return arith::ConstantIntOp::create(b, value, 64);
  }
  Value getSize(TensorValue tensor, int64_t dim) {
    return materializeSize(b, getShape(tensor)[dim], tensor, dim);
  }
  /// Adds the strides that `tensor` has without gaps, and gives the order of
  /// its dimensions.
  SmallVector<int64_t> addStrides(TensorValue tensor);
  /// The same, and gives it as the launch takes it.
  Value describe(TensorValue tensor);

  TorchBuilder b;
  SmallVector<Value> scalars = {};
};

} // namespace

SmallVector<int64_t> Launcher::addStrides(TensorValue tensor) {
  husk::TensorType type = tensor.getType();
  SmallVector<int64_t> order =
      findDimOrder(type).value_or(llvm::to_vector(llvm::seq(type.getRank())));
  SmallVector<Value> strides(Width + 1, constant(0));
  Value stride = constant(1);
  for (int64_t dim : llvm::reverse(order)) {
    // A size of 1 is broadcast.
    Value size = getSize(tensor, dim),
          isOne = b.createOrFold<arith::CmpIOp>(arith::CmpIPredicate::eq, size,
                                                constant(1));
    strides[dim + std::ssize(strides) - type.getRank()] =
        b.createOrFold<arith::SelectOp>(isOne, constant(0), stride);
    stride = b.createOrFold<arith::MulIOp>(stride, size);
  }
  llvm::append_range(scalars, ArrayRef(strides).drop_back());
  return order;
}

Value Launcher::describe(TensorValue tensor) {
  husk::TensorType type = tensor.getType();
  SmallVector<int64_t> order = addStrides(tensor);
  // Without the sizes of 1, dimensions in their order need no view.
  if (llvm::is_sorted(llvm::filter_to_vector(
          order, [&](int64_t dim) { return type.getShape()[dim] != 1; })))
    return tensor;
  return b.call(aten::Permute, {tensor, b.getI64ArrayAttr(order)},
                type.getView(llvm::map_to_vector(
                    order, [&](int64_t dim) { return type.getShape()[dim]; })),
                /*isView=*/true);
}

void husk::lowerAttention(AttentionOp op, ModuleOp kernels,
                          const VectorUnit &unit) {
  husk::TensorType type = op.getType();
  TensorValue query = op.getQuery(), keys = op.getKeys(), mask = op.getMask();
  AttentionSpec spec{type.getElementType(),
                     getWidth(type),
                     unit,
                     !op.getScales().empty(),
                     bool(op.getSlots()),
                     mask && mask.getType().getElementType().isInteger(1)};
  bool isFew = hasFewRows(op);
  SymbolRefAttr kernel = getKernel(
      kernels,
      llvm::formatv("attend_{0}{1}_{2}{3}{4}{5}", isFew ? "" : "tiles_",
                    spec.element, spec.width, spec.hasScales ? "_int8" : "",
                    spec.hasSlots ? "_slots" : "",
                    spec.hasTruths ? "_truths" : ""),
      [&](StringRef name) {
        (isFew ? generateAttentionKernel : generateAttentionTiles)(kernels,
                                                                   name, spec);
      });

  Launcher own{TorchBuilder(op.getLoc(), op)};
  TorchBuilder &b = own.b;
  Value heads = own.getSize(keys, Heads), queries = own.getSize(query, Rows),
        group = own.constant(getShape(query)[Heads] / getShape(keys)[Heads]);
  own.scalars = {heads,
                 group,
                 queries,
                 own.getSize(keys, Rows),
                 own.getSize(keys, Batch),
                 mask ? own.getSize(mask, mask.getType().getRank() - 1)
                      : own.constant(0),
                 own.constant(op.getCausal()),
                 own.constant(llvm::bit_cast<int32_t>(
                     static_cast<float>(op.findFixedScale().value_or(1))))};
  SmallVector<Value> inputs = {own.describe(query), own.describe(keys),
                               own.describe(op.getValues())};
  inputs.push_back(mask ? own.describe(mask) : inputs[0]);
  own.scalars.append(mask ? 0 : Width, own.constant(0));
  for (size_t number : {0, 1})
    inputs.push_back(spec.hasScales ? op.getScales()[number] : inputs[0]);
  inputs.push_back(spec.hasSlots ? op.getSlots() : inputs[0]);
  Allocation result =
      allocate(b, type, [&](int64_t dim) { return own.getSize(query, dim); });
  own.addStrides(result.view);

  Value tiles = own.constant(getShape(query)[Rows] != 0);
  if (!isFew)
    tiles = b.createOrFold<arith::FloorDivSIOp>(
        b.createOrFold<arith::AddIOp>(multiplySizes(b, {group, queries}),
                                      own.constant(spec.getTileRows() - 1)),
        own.constant(spec.getTileRows()));
  LaunchOp::create(b, kernel,
                   multiplySizes(b, {own.getSize(query, Batch), heads, tiles}),
                   own.constant(1), own.scalars, inputs, result.storage);
  op.replaceAllUsesWith(Value(result.view));
  op.erase();
}
