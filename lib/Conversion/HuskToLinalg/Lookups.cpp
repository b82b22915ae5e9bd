// Converts the operators that compute where each element comes from.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Call.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace husk;

Value husk::buildLookup(LinalgBuilder &b, Value table, int64_t first,
                        ValueRange indices, bool wraps) {
  Sizes own = b.getSizes(table), chosen = b.getCommonSizes(indices), sizes;
  int64_t after = std::ssize(own) - first - std::ssize(indices);
  llvm::append_range(
      sizes, llvm::concat<const OpFoldResult>(ArrayRef(own).take_front(first),
                                              ArrayRef(chosen),
                                              ArrayRef(own).take_back(after)));
  int64_t loops = std::ssize(sizes);
  SmallVector<AffineMap> maps;
  for (Value index : indices)
    maps.push_back(AffineMap::get(
        loops, 0,
        b.align(cast<ShapedType>(index.getType()).getShape(), loops - after),
        b.getContext()));
  maps.push_back(b.getMultiDimIdentityMap(loops));
  Value empty = tensor::EmptyOp::create(b, sizes, getElementTypeOrSelf(table));
  return b.loop(indices, empty, maps, [&](ValueRange elements) -> Value {
    SmallVector<Value> all = b.getPositions(loops),
                       at(ArrayRef(all).take_front(first));
    for (Value index : elements.drop_back())
      at.push_back(b.checkIndex(index, own[at.size()], wraps));
    llvm::append_range(at, ArrayRef(all).take_back(after));
    return tensor::ExtractOp::create(b, table, at);
  });
}

/// The indices must be integers, for adjacent dimensions.
static Value convertIndex(Call &call) {
  SmallVector<OpFoldResult> list = call.op.getList(1);
  auto isAbsent = [](OpFoldResult element) { return !element; };
  ArrayRef<OpFoldResult> rest = ArrayRef(list).drop_while(isAbsent);
  SmallVector<Value> indices;
  for (OpFoldResult element : rest.take_until(isAbsent))
    indices.push_back(call.lookup(cast<Value>(element)));
  if (!llvm::all_of(rest.drop_front(indices.size()), isAbsent) ||
      llvm::any_of(indices, [](Value index) {
        return getElementTypeOrSelf(index).getIntOrFloatBitWidth() <= 8;
      }))
    return {};
  return buildLookup(call.b, call.getTensor(0),
                     std::ssize(list) - std::ssize(rest), indices,
                     /*wraps=*/true);
}

static Value convertGather(Call &call, int64_t dim) {
  LinalgBuilder &b = call.b;
  Value x = call.getTensor(0);
  OpFoldResult size = b.getSizes(x)[dim];
  return b.map(getElementTypeOrSelf(x), call.getTensor(2),
               [&](ValueRange index) -> Value {
                 SmallVector<Value> at = b.getPositions(getRank(x));
                 at[dim] = b.checkIndex(index[0], size, /*wraps=*/false);
                 return tensor::ExtractOp::create(b, x, at);
               });
}

static Value convertRepeat(Call &call) {
  LinalgBuilder &b = call.b;
  Value x = call.getTensor(0);
  Sizes own = b.getSizes(x), sizes;
  for (OpFoldResult count : call.op.getList(1))
    sizes.push_back(getAsOpFoldResult(call.getIndex(count)));
  for (auto [size, inner] :
       llvm::zip(llvm::reverse(sizes), llvm::reverse(own))) {
    Value count = b.toIndex(size);
    size = getAsOpFoldResult(
        b.createOrFold<arith::MulIOp>(count, b.toIndex(inner)));
  }
  return b.generate(
      sizes, getElementTypeOrSelf(x), {}, [&](ValueRange) -> Value {
        SmallVector<Value> at = b.getPositions(std::ssize(sizes));
        at.erase(at.begin(), at.end() - getRank(x));
        for (auto [position, size] : llvm::zip(at, own))
          position = arith::RemUIOp::create(b, position, b.toIndex(size));
        return tensor::ExtractOp::create(b, x, at);
      });
}

/// A loop that inserts one slice after the other.
static Value convertIndexCopy(Call &call, int64_t dim) {
  LinalgBuilder &b = call.b;
  Value indices = call.getTensor(2), source = call.getTensor(3);
  if (getRank(indices) != 1)
    return {};
  Sizes sizes = b.getSizes(source);
  OpFoldResult limit = b.getSizes(call.getTensor(0))[dim];
  Value count = b.toIndex(std::exchange(sizes[dim], b.getIndexAttr(1)));
  Value zero = b.index(0), one = b.index(1);
  auto loop = scf::ForOp::create(b, zero, count, one, call.getTensor(0));
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(loop.getBody());
  Sizes offsets(sizes.size(), b.getIndexAttr(0)),
      steps(sizes.size(), b.getIndexAttr(1));
  offsets[dim] = loop.getInductionVar();
  Value slice =
      tensor::ExtractSliceOp::create(b, source, offsets, sizes, steps);
  offsets[dim] = b.checkIndex(
      tensor::ExtractOp::create(b, indices, loop.getInductionVar()), limit,
      /*wraps=*/false);
  scf::YieldOp::create(
      b, tensor::InsertSliceOp::create(b, slice, loop.getRegionIterArg(0),
                                       offsets, sizes, steps)
             .getResult());
  return loop.getResult(0);
}

static Value convertTriangle(Call &call, arith::CmpIPredicate keeps) {
  LinalgBuilder &b = call.b;
  Value x = call.getTensor(0);
  Type type = getElementTypeOrSelf(x);
  Value diagonal = call.op.getArgument(1)
                       ? call.getIndex(call.op.getArgument(1))
                       : b.index(0);
  return b.map(type, x, [&](ValueRange own) -> Value {
    SmallVector<Value> at = b.getPositions(getRank(x));
    Value isKept = arith::CmpIOp::create(
        b, keeps, arith::SubIOp::create(b, at.end()[-1], at.end()[-2]),
        diagonal);
    return arith::SelectOp::create(b, isKept, own[0], b.constant(type, 0));
  });
}

Value husk::convertLookup(Call &call) {
  Value x = call.getTensor(0);
  std::optional<int64_t> dim =
      x ? getDim(call.op, 1, getRank(x)) : std::nullopt;
  switch (call.op.getMeaning()) {
  case Meaning::Embedding:
    return buildLookup(call.b, x, 0, call.getTensor(1), /*wraps=*/false);
  case Meaning::Index:
    return convertIndex(call);
  case Meaning::IndexSelect:
    return dim && getRank(call.getTensor(2)) == 1
               ? buildLookup(call.b, x, *dim, call.getTensor(2),
                             /*wraps=*/false)
               : Value();
  case Meaning::Gather:
    return dim ? convertGather(call, *dim) : Value();
  case Meaning::IndexCopy:
    return dim ? convertIndexCopy(call, *dim) : Value();
  case Meaning::Repeat:
    return convertRepeat(call);
  case Meaning::Tril:
    return convertTriangle(call, arith::CmpIPredicate::sle);
  case Meaning::Triu:
    return convertTriangle(call, arith::CmpIPredicate::sge);
  default:
    return {};
  }
}
