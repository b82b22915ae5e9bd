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
static Value findSize(TorchBuilder &b, MapOp op, func::FuncOp body,
                      int64_t dim) {
  Value greatest = arith::ConstantIntOp::create(b, 0, 64);
  for (auto [input, view] : llvm::zip(op.getInputs(), body.getArguments())) {
    int64_t own = dim + std::ssize(getShape(view)) - op.getType().getRank();
    if (own < 0 || getShape(view)[own] == 1)
      continue;
    Value size = materializeSize(b, getShape(view)[own], input, own);
    greatest = b.createOrFold<arith::MaxSIOp>(greatest, size);
  }
  return greatest;
}

/// A tensor with the strides that eager's result has.
static Value allocate(TorchBuilder &b, MapOp op, func::FuncOp body,
                      ArrayRef<int64_t> order) {
  husk::TensorType type = op.getType();
  SmallVector<int64_t> shape, inverse(order.size());
  SmallVector<Value> dynamicSizes;
  for (int64_t dim : order) {
    inverse[dim] = std::ssize(shape);
    shape.push_back(type.getShape()[dim]);
    if (ShapedType::isDynamic(shape.back()))
      dynamicSizes.push_back(findSize(b, op, body, dim));
  }
  Value dense = AllocOp::create(b, type.getDense(shape, type.getElementType()),
                                dynamicSizes);
  if (type.isContiguous())
    return dense;
  return b.call("aten::permute", {dense, b.getI64ArrayAttr(inverse)}, type,
                /*isView=*/true);
}

LogicalResult husk::lowerMaps(ArrayRef<MapOp> maps, ModuleOp kernels,
                              const VectorUnit &unit) {
  SymbolTable symbols(kernels->getParentOp());
  for (MapOp op : maps) {
    auto body = symbols.lookup<func::FuncOp>(op.getBody());
    std::optional<SmallVector<int64_t>> order = findDimOrder(op.getType());
    if (!body || !order)
      return op.emitOpError("needs a func.func that gives a dense result");
    if (!kernels.lookupSymbol(op.getBody()) &&
        failed(generateMapKernel(kernels, op.getBody(), body, unit)))
      return failure();
    TorchBuilder b(op.getLoc(), op);
    Value result = allocate(b, op, body, *order);
    MapLaunchOp::create(
        b, SymbolRefAttr::get(kernels.getSymNameAttr(), op.getBodyAttr()),
        op.getInputs(), op.getOffsetsAttr(),
        b.getTypeArrayAttr(body.getArgumentTypes()), result);
    op.replaceAllUsesWith(result);
    op.erase();
  }
  return success();
}
