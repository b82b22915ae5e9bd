// Builds loops over builtin tensors, as PyTorch broadcasts and reduces.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "LinalgBuilder.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace husk;
using arith::CmpIPredicate;

static RankedTensorType getTensorType(Value tensor) {
  return cast<RankedTensorType>(tensor.getType());
}

Sizes LinalgBuilder::getSizes(Value tensor) {
  return tensor::getMixedSizes(*this, getLoc(), tensor);
}

Sizes LinalgBuilder::broadcast(ArrayRef<Sizes> shapes) {
  Sizes sizes;
  for (const Sizes &own : shapes) {
    if (own.size() > sizes.size())
      sizes.insert(sizes.begin(), own.size() - sizes.size(), getIndexAttr(1));
    for (auto [size, other] :
         llvm::zip(llvm::reverse(sizes), llvm::reverse(own)))
      if (!isOneInteger(other) && (isOneInteger(size) || isa<Attribute>(other)))
        size = other;
  }
  return sizes;
}

Value LinalgBuilder::toIndex(OpFoldResult number) {
  if (std::optional<int64_t> known = getConstantIntValue(number))
    return arith::ConstantIndexOp::create(*this, *known);
  return getValueOrCreateCastToIndexLike(*this, getLoc(), getIndexType(),
                                         cast<Value>(number));
}

SmallVector<Value> LinalgBuilder::getPositions(int64_t count) {
  return llvm::map_to_vector(llvm::seq(count), [&](int64_t dim) -> Value {
    return linalg::IndexOp::create(*this, dim);
  });
}

Value LinalgBuilder::checkIndex(Value position, OpFoldResult size, bool wraps) {
  Value own = toIndex(position), limit = toIndex(size);
  if (wraps) {
    Value isNegative =
        arith::CmpIOp::create(*this, CmpIPredicate::slt, own, index(0));
    Value fromEnd = arith::AddIOp::create(*this, own, limit);
    own = arith::SelectOp::create(*this, isNegative, fromEnd, own);
  }
  cf::AssertOp::create(
      *this, arith::CmpIOp::create(*this, CmpIPredicate::ult, own, limit),
      "an index is out of range");
  return own;
}

Value LinalgBuilder::fill(const Sizes &sizes, Value element) {
  Value empty = tensor::EmptyOp::create(*this, sizes, element.getType());
  return linalg::FillOp::create(*this, element, empty).getResult(0);
}

Value LinalgBuilder::loop(ValueRange inputs, Value output,
                          ArrayRef<AffineMap> maps, Body body) {
  auto kinds = llvm::map_to_vector(
      llvm::seq(maps.back().getNumDims()), [&](unsigned dim) {
        return maps.back().isFunctionOfDim(dim)
                   ? utils::IteratorType::parallel
                   : utils::IteratorType::reduction;
      });
  auto op = linalg::GenericOp::create(*this, output.getType(), inputs, output,
                                      maps, kinds);
  InsertionGuard guard(*this);
  Block *block = createBlock(&op.getRegion());
  for (Value operand : op.getOperands())
    block->addArgument(getTensorType(operand).getElementType(), getLoc());
  linalg::YieldOp::create(*this, body(block->getArguments()));
  return op.getResult(0);
}

SmallVector<AffineExpr> LinalgBuilder::align(ArrayRef<int64_t> shape,
                                             int64_t loops) {
  SmallVector<AffineExpr> subscripts;
  int64_t dim = loops - std::ssize(shape);
  for (int64_t size : shape) {
    subscripts.push_back(size == 1 ? getAffineConstantExpr(0)
                                   : getAffineDimExpr(dim));
    ++dim;
  }
  return subscripts;
}

Value LinalgBuilder::generate(const Sizes &sizes, Type element,
                              ValueRange inputs, Body body) {
  SmallVector<AffineMap> maps;
  for (Value input : inputs)
    maps.push_back(AffineMap::get(
        sizes.size(), 0,
        align(getTensorType(input).getShape(), std::ssize(sizes)),
        getContext()));
  maps.push_back(getMultiDimIdentityMap(sizes.size()));
  return loop(inputs,
              tensor::EmptyOp::create(*this, sizes, makeSignless(element)),
              maps, body);
}

Value LinalgBuilder::convertAll(Value tensor, Type from, Type to) {
  if (from == to)
    return tensor;
  return map(to, tensor, [&](ValueRange x) { return convert(x[0], from, to); });
}

Value LinalgBuilder::reduce(arith::AtomicRMWKind kind, Value tensor,
                            ArrayRef<int64_t> dims) {
  Sizes sizes = getSizes(tensor), kept;
  AffineMap all = getMultiDimIdentityMap(sizes.size());
  for (auto [dim, size] : llvm::enumerate(sizes)) {
    if (llvm::is_contained(dims, dim))
      size = getIndexAttr(1);
    else
      kept.push_back(size);
  }
  Value neutral = arith::getIdentityValue(
      kind, getTensorType(tensor).getElementType(), *this, getLoc());
  Value result =
      loop(tensor, fill(kept, neutral), {all, all.dropResults(dims)},
           [&](ValueRange x) {
             return arith::getReductionOp(kind, *this, getLoc(), x[0], x[1]);
           });
  return reshape(result, sizes);
}

Value LinalgBuilder::castTo(Value tensor, Type type) {
  return tensor.getType() == type ? tensor
                                  : tensor::CastOp::create(*this, type, tensor);
}

Value LinalgBuilder::reshape(Value tensor, const Sizes &sizes) {
  RankedTensorType from = getTensorType(tensor),
                   to = from.clone(decomposeMixedValues(sizes).first);
  auto regroup = [&](Value source, RankedTensorType type,
                     ArrayRef<ReassociationIndices> groups) -> Value {
    if (type.getRank() == getRank(source))
      return castTo(source, type);
    if (type.getRank() < getRank(source))
      return tensor::CollapseShapeOp::create(*this, type, source, groups);
    return tensor::ExpandShapeOp::create(*this, type, source, groups, sizes);
  };
  if (from.hasStaticShape() && to.hasStaticShape()) {
    if (from == to)
      return tensor;
    if (auto groups = getReassociationIndicesForReshape(from, to))
      return regroup(tensor, to, *groups);
  }

  // Otherwise the way leads through a vector.
  auto getVector = [&](RankedTensorType type) {
    return type.clone(type.hasStaticShape() ? type.getNumElements()
                                            : ShapedType::kDynamic);
  };
  auto groupAll = [](RankedTensorType type) {
    return SmallVector<ReassociationIndices>(
        type.getRank() > 0, llvm::to_vector<2>(llvm::seq(type.getRank())));
  };
  Value flat = from.getRank() > 0
                   ? regroup(tensor, getVector(from), groupAll(from))
                   : reshape(tensor, {getIndexAttr(1)});
  return regroup(castTo(flat, getVector(to)), to, groupAll(to));
}

Value LinalgBuilder::permute(Value tensor, ArrayRef<int64_t> order) {
  if (llvm::is_sorted(order))
    return tensor;
  Sizes own = getSizes(tensor);
  Value empty = tensor::EmptyOp::create(
      *this, llvm::map_to_vector(order, [&](int64_t dim) { return own[dim]; }),
      getTensorType(tensor).getElementType());
  return linalg::TransposeOp::create(*this, tensor, empty, order)->getResult(0);
}
