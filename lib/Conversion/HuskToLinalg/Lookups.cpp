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

static Value convertTake(Call &call) {
  LinalgBuilder &b = call.b;
  husk::TensorType table = call.op.getTensor(0).getType();
  if (!table.hasStaticShape())
    return {};
  return buildLookup(
      b, b.reshape(call.getTensor(0), {b.getIndexAttr(table.getNumElements())}),
      0, call.getTensor(1), /*wraps=*/true);
}

/// Plain sums of rows.
static Value convertBags(Call &call) {
  enum Argument : uint8_t { Table, Numbers, Offsets };
  LinalgBuilder &b = call.b;
  if (!sumsRowsPlainly(call.op))
    return {};
  Type result = call.getElement(Table), type = getComputeType(result);
  Value rows = buildLookup(b, call.getTensorAs(Table, type), 0,
                           call.getTensor(Numbers), /*wraps=*/false);
  Value starts = call.getTensorAs(Offsets, b.getI64Type());
  Value count = arith::IndexCastOp::create(b, b.getI64Type(),
                                           b.toIndex(b.getSizes(rows)[0]));
  Value bounds = tensor::ConcatOp::create(
      b, 0, ValueRange{starts, b.fill({b.getIndexAttr(1)}, count)});
  return b.generate(
      {b.getSizes(starts)[0], b.getSizes(rows)[1]}, result, {},
      [&](ValueRange) {
        SmallVector<Value> at = b.getPositions(2);
        Value one = b.index(1), next = arith::AddIOp::create(b, at[0], one);
        Value first =
            b.toIndex(Value(tensor::ExtractOp::create(b, bounds, at[0])));
        Value end =
            b.toIndex(Value(tensor::ExtractOp::create(b, bounds, next)));
        auto add = [&](OpBuilder &, Location, ValueRange row,
                       ValueRange sum) -> scf::ValueVector {
          Value term =
              tensor::ExtractOp::create(b, rows, ValueRange{row[0], at[1]});
          return {arith::AddFOp::create(b, sum[0], term)};
        };
        Value zero = b.constant(type, 0);
        return b.convert(
            scf::buildLoopNest(b, b.getLoc(), first, end, one, zero, add)
                .results[0],
            type, result);
      });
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
  case Meaning::Repeat:
    return convertRepeat(call);
  case Meaning::Tril:
    return convertTriangle(call, arith::CmpIPredicate::sle);
  case Meaning::Triu:
    return convertTriangle(call, arith::CmpIPredicate::sge);
  default:
    if (isOneOf(call.op, {aten::EmbeddingBag, aten::EmbeddingBagForward}))
      return convertBags(call);
    return isOneOf(call.op, {aten::Take}) ? convertTake(call) : Value();
  }
}
