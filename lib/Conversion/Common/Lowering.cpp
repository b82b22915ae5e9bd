// What the lowerings for the CPU and for CUDA have in common.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Lowering.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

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
    if (!isa<DequantMatmulOp, RoutedMatmulOp, DequantRowsOp>(op))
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

static int64_t getSpan(ArrayRef<int64_t> shape, ArrayRef<int64_t> strides) {
  int64_t span = 1;
  for (auto [size, stride] : llvm::zip(shape, strides))
    span += size > 1 ? (size - 1) * stride : 0;
  return span;
}

/// A launch copies any other tensor.
static bool isReadInPlace(husk::TensorType tensor) {
  SmallVector<int64_t> strides = tensor.computeStrides();
  for (auto [size, stride] : llvm::zip(tensor.getShape(), strides))
    if (size > 1 && stride < 0)
      return false;
  return !tensor.isContiguous() &&
         getSpan(tensor.getShape(), strides) <= DecodeOp::kMaxElements;
}

SmallVector<int64_t> husk::getMemoryStrides(husk::TensorType tensor) {
  SmallVector<int64_t> strides = isReadInPlace(tensor)
                                     ? tensor.computeStrides()
                                     : computeSuffixProduct(tensor.getShape());
  for (auto [size, stride] : llvm::zip(tensor.getShape(), strides))
    stride = size > 1 ? stride : 0;
  return strides;
}

int64_t husk::getMemorySize(husk::TensorType tensor) {
  return getSpan(tensor.getShape(), getMemoryStrides(tensor));
}

TensorValue husk::getMemory(TorchBuilder &b, TensorValue tensor) {
  husk::TensorType type = tensor.getType();
  if (!isReadInPlace(type))
    return tensor;
  int64_t size = getMemorySize(type);
  return b.call(aten::AsStrided,
                {tensor, b.getI64ArrayAttr(size), b.getI64ArrayAttr(1)},
                type.getDense(size, type.getElementType()), /*isView=*/true);
}

SmallVector<DecodeOp> husk::findDecodings(ModuleOp module, bool isOnGPU) {
  SmallVector<DecodeOp> found;
  module.walk([&](DecodeOp op) {
    if (isGPU(op.getType().getDevice()) == isOnGPU)
      found.push_back(op);
  });
  return found;
}

std::string husk::describeKernel(DecodeOp op) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  stream << op.isLookup() << bool(op.getEnds()) << op.getType().getElementType()
         << op.getRows() << 'x' << op.getColumns();
  llvm::interleaveComma(op.getTensors().getTypes(), stream);
  DenseMap<Value, size_t> numbers;
  for (Value argument : op.getBody().getArguments())
    numbers.try_emplace(argument, numbers.size());
  for (Operation &inner : op.getBody().front()) {
    stream << inner.getName() << inner.getPropertiesAsAttribute();
    for (Value operand : inner.getOperands())
      stream << ' ' << numbers.at(operand);
    for (Value result : inner.getResults()) {
      numbers.try_emplace(result, numbers.size());
      stream << result.getType();
    }
  }
  return text;
}

void husk::reportKernel(DecodeOp op, StringAttr kernel) {
  auto entry = op->getParentOfType<func::FuncOp>();
  auto list = entry->getAttrOfType<ArrayAttr>(kProductsAttr);
  uint64_t number = op.getUse().value_or(UINT64_MAX);
  if (!list || number >= list.size())
    return;
  SmallVector<Attribute> uses(list.getValue());
  auto use = cast<UseAttr>(uses[number]);
  uses[number] = UseAttr::get(op.getContext(), use.getRows(), use.getColumns(),
                              use.getLookup(), use.getLine(), use.getSource(),
                              use.getObstacle(), use.getOp(), use.getOpLine(),
                              use.getBits(), kernel, use.getCorrected(),
                              use.getRotated(), nullptr, nullptr);
  entry->setAttr(kProductsAttr, ArrayAttr::get(op.getContext(), uses));
}

std::string husk::getCodesName(const PackedLayout &layout) {
  std::string name(layout.coding == Coding::Integer ? "int"
                                                    : getName(layout.coding));
  return layout.coding >= Coding::E4M3 ? name
                                       : name + std::to_string(layout.bits);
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
  for (Plane plane : kPlanes) {
    const CodedPlane &own = layout.coded[plane];
    if (!own)
      continue;
    stream << '_' << kPlaneNames[plane] << '_'
           << getCodesName({.bits = own.bits, .coding = own.coding});
    if (own.scale != PlaneType::Absent)
      stream << "_times_" << getName(own.scale);
    if (own.offset != PlaneType::Absent)
      stream << "_plus_" << getName(own.offset);
  }
  if (layout.run)
    stream << "_r" << layout.run;
  if (const Book &book = layout.book)
    stream << "_book" << book.columns << 'x' << book.bits << 's' << book.signs
           << 'm' << book.mirror;
  stream << (layout.hasOrder ? "_order" : "")
         << (layout.hasFactors ? "_factors" : "");
  return name;
}
