// The ops that say what is one launch on a GPU.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Verification.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace husk;

bool MapOp::hasReduction() {
  return !getBody().getOps<vector::ReductionOp>().empty();
}

bool MapOp::isElementwise() {
  auto hasCodes = [](Type row) {
    return isCodeType(getElementTypeOrSelf(row));
  };
  return !hasReduction() && !hasCodes(getYielded().getType()) &&
         llvm::none_of(getBody().getArgumentTypes(), hasCodes) &&
         getBody().getOps<vector::InsertStridedSliceOp>().empty();
}

GroupOp GroupOp::enclose(ArrayRef<Operation *> ops) {
  auto isOutside = [&](OpOperand &use) {
    return !llvm::is_contained(ops, use.getOwner());
  };
  SmallVector<Value> seen;
  for (Operation *op : ops)
    for (Value result : op->getResults())
      if (llvm::any_of(result.getUses(), isOutside))
        seen.push_back(result);
  ImplicitLocOpBuilder b(ops.front()->getLoc(), ops.back());
  auto group = GroupOp::create(b, ValueRange(seen).getTypes());
  for (auto [own, result] : llvm::zip(seen, group.getResults()))
    own.replaceUsesWithIf(result, isOutside);
  Block *body = b.createBlock(&group.getBody());
  for (Operation *op : ops)
    op->moveBefore(body, body->end());
  YieldOp::create(b, seen);
  return group;
}

LogicalResult GroupOp::verifyRegions() {
  Block &body = getBody().front();
  if (!isa<YieldOp>(body.back()) || getYielded().getTypes() != getResultTypes())
    return emitOpError("must yield its results");
  auto ops = llvm::make_pointer_range(body.without_terminator());
  auto products = llvm::to_vector(body.getOps<DequantMatmulOp>());
  size_t count = llvm::range_size(ops);
  auto last = count ? dyn_cast<MapOp>(body.back().getPrevNode()) : MapOp();
  bool hasEpilogue = !products.empty() && last && last.isElementwise();
  bool isKnown = llvm::all_of(ops, llvm::IsaPred<MapOp, PutRowsOp>) ||
                 (count == 1 && isa<AttentionOp>(body.front())) ||
                 products.size() + hasEpilogue == count;
  if (count == 0 || !isKnown)
    return emitOpError("must hold maps and writes of rows, or products and "
                       "perhaps an element-wise map, or attention");
  for (DequantMatmulOp product : products)
    if (product.getInput() != products.front().getInput() ||
        product.getTransposed() ||
        (hasEpilogue &&
         (product->use_empty() ||
          llvm::any_of(product->getUsers(),
                       [&](Operation *user) { return user != last; }))))
      return emitOpError(
          "needs products of one input, which only its map may use");
  return success();
}

const char *PutRowsOp::findFault(husk::TensorType view, husk::TensorType target,
                                 husk::TensorType indices, int64_t dim) {
  if (dim < 0 || dim + 1 >= target.getRank() || !target.isContiguous() ||
      target.getNeg() || !isActivationType(target.getElementType()) ||
      getWidth(target) <= 0)
    return "a contiguous target of floats, with rows of a known width, and "
           "another dimension of it";
  if (indices.getRank() != 1 ||
      !indices.getElementType().isSignlessInteger(64) ||
      indices.getDevice() != target.getDevice())
    return "a vector of i64 on the target's device";
  SmallVector<int64_t> shape(target.getShape());
  shape[dim] = indices.getShape()[0];
  if (view.getShape() != ArrayRef(shape) ||
      view.getElementType() != target.getElementType() ||
      view.getDevice() != target.getDevice() || view.getNeg() ||
      (getWidth(view) > 1 && view.computeStrides().back() != 1))
    return "a source like the target, with a row for each index";
  return nullptr;
}

LogicalResult PutRowsOp::verify() {
  if (const char *fault =
          findFault(getView(), getTarget().getType(), getIndices().getType(),
                    getDimAttr().getInt()))
    return emitOpError("needs ") << fault;
  return verifyViews(*this, ValueRange{getSource()}, {getOffset()},
                     ArrayAttr::get(getContext(), {getViewAttr()}));
}
