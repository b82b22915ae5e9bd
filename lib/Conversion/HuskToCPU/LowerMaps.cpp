// Lowers husk.map to a launch of its kernel.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Lowering.h"
#include "Kernels.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"

using namespace mlir;
using namespace husk;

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
    if (!findDimOrder(op.getType()))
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
    Value result = allocateResult(b, op, op.getInputs()).view;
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
