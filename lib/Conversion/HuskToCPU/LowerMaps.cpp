// Lowers husk.map to a launch of its kernel.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Lowering.h"
#include "Kernels.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"

using namespace mlir;
using namespace husk;

/// The size of a dynamic dimension of the result: the greatest among the views
/// that are broadcast along it.
static Value findSize(TorchBuilder &b, MapOp op, int64_t dim) {
  Value greatest = arith::ConstantIntOp::create(b, 0, 64);
  for (auto [number, input] : llvm::enumerate(op.getInputs())) {
    ArrayRef<int64_t> shape = op.getView(number).getShape();
    int64_t own = dim + std::ssize(shape) - op.getType().getRank();
    if (own < 0 || shape[own] == 1)
      continue;
    Value size = materializeSize(b, shape[own], input, own);
    greatest = b.createOrFold<arith::MaxSIOp>(greatest, size);
  }
  return greatest;
}

/// A tensor with the strides that eager's result has.
static Value allocate(TorchBuilder &b, MapOp op, ArrayRef<int64_t> order) {
  husk::TensorType type = op.getType();
  SmallVector<int64_t> shape, inverse(order.size());
  SmallVector<Value> dynamicSizes;
  for (int64_t dim : order) {
    inverse[dim] = std::ssize(shape);
    shape.push_back(type.getShape()[dim]);
    if (ShapedType::isDynamic(shape.back()))
      dynamicSizes.push_back(findSize(b, op, dim));
  }
  Value dense = AllocOp::create(b, type.getDense(shape, type.getElementType()),
                                dynamicSizes);
  if (type.isContiguous())
    return dense;
  return b.call(aten::Permute, {dense, b.getI64ArrayAttr(inverse)}, type,
                /*isView=*/true);
}

/// Equal for maps that one kernel can serve.
static llvm::hash_code hashKernel(MapOp op) {
  llvm::hash_code hash = llvm::hash_value(op.getType().getRank());
  for (Operation &inner : op.getBody().front())
    hash = llvm::hash_combine(hash,
                              OperationEquivalence::computeHash(
                                  &inner, OperationEquivalence::ignoreHashValue,
                                  OperationEquivalence::ignoreHashValue,
                                  OperationEquivalence::IgnoreLocations));
  return hash;
}

/// Sizes and strides are arguments, but a kernel skips the sizes that are 1.
static bool haveOneKernel(MapOp a, MapOp b) {
  return llvm::equal(
             a.getType().getShape(), b.getType().getShape(),
             [](int64_t x, int64_t y) { return (x == 1) == (y == 1); }) &&
         OperationEquivalence::isRegionEquivalentTo(
             &a.getBody(), &b.getBody(), OperationEquivalence::IgnoreLocations);
}

LogicalResult husk::lowerMaps(ArrayRef<MapOp> maps, ModuleOp kernels,
                              const VectorUnit &unit) {
  DenseMap<llvm::hash_code, SmallVector<std::pair<MapOp, StringAttr>>> known;
  size_t count = 0;
  for (MapOp op : maps) {
    std::optional<SmallVector<int64_t>> order = findDimOrder(op.getType());
    if (!order)
      return op.emitOpError("needs a result without gaps to get a kernel");
    TorchBuilder b(op.getLoc(), op);
    auto &alike = known[hashKernel(op)];
    auto *kernel = llvm::find_if(
        alike, [&](auto &entry) { return haveOneKernel(entry.first, op); });
    if (kernel == alike.end()) {
      kernel =
          &alike.emplace_back(op, b.getStringAttr("map_" + Twine(count++)));
      generateMapKernel(kernels, kernel->second, op, unit);
    }
    Value result = allocate(b, op, *order);
    MapLaunchOp::create(
        b,
        SymbolRefAttr::get(kernels.getSymNameAttr(),
                           FlatSymbolRefAttr::get(kernel->second)),
        op.getInputs(), op.getOffsetsAttr(), op.getViews(), result);
    op.replaceAllUsesWith(result);
  }
  for (MapOp op : maps)
    op.erase();
  return success();
}
