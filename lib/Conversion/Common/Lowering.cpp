// What the lowerings for the CPU and for CUDA have in common.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Lowering.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;
using namespace husk;

Type WeightUse::getActivation() const {
  return (isa<DequantMatmulOp>(op) ? getInput().getType() : getType())
      .getElementType();
}

SmallVector<Value>
WeightUse::getLeadingSizes(ImplicitLocOpBuilder &builder) const {
  SmallVector<Value> sizes;
  for (auto [dim, size] : llvm::enumerate(getType().getShape().drop_back()))
    sizes.push_back(
        materializeSize(builder, size, getInput(), static_cast<int64_t>(dim)));
  return sizes;
}

SmallVector<WeightUse> husk::findWeightUses(ModuleOp module, bool isOnGPU) {
  SmallVector<WeightUse> uses;
  module.walk([&](Operation *op) {
    if (!isa<DequantMatmulOp, DequantRowsOp>(op))
      return;
    auto pack = op->getOperand(1).getDefiningOp<PackOp>();
    if (pack && pack.getLayout() &&
        isGPU(pack.getType().getDevice()) == isOnGPU)
      uses.push_back({op, pack});
  });
  return uses;
}

void husk::replaceByCall(AttentionOp op, StringRef schema) {
  auto orNone = [](Value value) { return value ? value : OpFoldResult(); };
  op.replaceAllUsesWith(
      Value(TorchBuilder(op.getLoc(), op)
                .call(schema,
                      {op.getQuery(), op.getKeys(), op.getValues(),
                       orNone(op.getMask()), orNone(op.getScale())},
                      op.getType())));
  op.erase();
}

Value husk::materializeSize(ImplicitLocOpBuilder &builder, int64_t size,
                            Value tensor, int64_t dim) {
  if (ShapedType::isDynamic(size))
    return ExtentOp::create(builder, builder.getI64Type(), tensor, dim);
  return arith::ConstantIntOp::create(builder, size, 64);
}

Allocation husk::allocate(TorchBuilder &b, husk::TensorType type,
                          function_ref<Value(int64_t)> getSize) {
  SmallVector<int64_t> shape, inverse(type.getRank());
  SmallVector<Value> dynamicSizes;
  for (int64_t dim : findDimOrder(type).value_or(SmallVector<int64_t>())) {
    inverse[dim] = std::ssize(shape);
    shape.push_back(type.getShape()[dim]);
    if (ShapedType::isDynamic(shape.back()))
      dynamicSizes.push_back(getSize(dim));
  }
  TensorValue dense = AllocOp::create(
      b, type.getDense(shape, type.getElementType()), dynamicSizes);
  if (type.isContiguous())
    return {dense, dense};
  return {b.call(aten::Permute, {dense, b.getI64ArrayAttr(inverse)}, type,
                 /*isView=*/true),
          dense};
}

Allocation husk::allocateResult(TorchBuilder &b, MapOp op, ValueRange inputs) {
  // The greatest among the views that are broadcast along the dimension.
  return allocate(b, op.getType(), [&](int64_t dim) {
    Value greatest = arith::ConstantIntOp::create(b, 0, 64);
    for (auto [number, input] : llvm::enumerate(inputs)) {
      ArrayRef<int64_t> shape = op.getView(number).getShape();
      int64_t own = dim + std::ssize(shape) - op.getType().getRank();
      if (own >= 0 && shape[own] != 1)
        greatest = b.createOrFold<arith::MaxSIOp>(
            greatest, materializeSize(b, shape[own], input, own));
    }
    return greatest;
  });
}

Value husk::multiplySizes(ImplicitLocOpBuilder &builder, ValueRange sizes) {
  Value product = arith::ConstantIntOp::create(builder, 1, 64);
  for (Value size : sizes)
    product = builder.createOrFold<arith::MulIOp>(product, size);
  return product;
}

std::string husk::getCodesName(const PackedLayout &layout) {
  std::string name(layout.coding == Coding::Integer ? "int"
                                                    : getName(layout.coding));
  return layout.isFloat8() ? name : name + std::to_string(layout.bits);
}

std::string husk::getKernelName(const PackedLayout &layout, Type activation) {
  std::string name;
  llvm::raw_string_ostream stream(name);
  stream << activation << '_' << getCodesName(layout);
  if (layout.spacing != 1)
    stream << 'x' << layout.spacing;
  if (layout.base)
    stream << (layout.base < 0 ? "m" : "p") << std::abs(layout.base);
  if (layout.group)
    stream << "_g" << layout.group;
  for (Plane plane : kPlanes)
    if (layout.planes[plane] != PlaneType::Absent)
      stream << '_' << kPlaneNames[plane] << '_'
             << getName(layout.planes[plane]);
  stream << (layout.hasOrder ? "_order" : "")
         << (layout.hasFactors ? "_factors" : "");
  return name;
}
