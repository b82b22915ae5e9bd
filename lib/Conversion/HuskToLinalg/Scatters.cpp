// Converts the operators that compute where each element goes.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Call.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace husk;

using Positions = SmallVector<Value>;

/// Puts the elements of `values` within `sizes` into `target`, one after the
/// other. `place` turns where each is into where it goes.
static Value scatter(LinalgBuilder &b, Value target, Value values,
                     const Sizes &sizes, bool adds,
                     function_ref<Positions(Positions)> place) {
  Positions ends = llvm::map_to_vector(
      sizes, [&](OpFoldResult size) { return b.toIndex(size); });
  Positions zeros(ends.size(), b.index(0)), ones(ends.size(), b.index(1));
  return scf::buildLoopNest(
             b, b.getLoc(), zeros, ends, ones, target,
             [&](OpBuilder &, Location, ValueRange at,
                 ValueRange whole) -> scf::ValueVector {
               Value value = tensor::ExtractOp::create(b, values, at);
               Positions to = place(at);
               if (adds) {
                 Value old = tensor::ExtractOp::create(b, whole[0], to);
                 value = value.getType().isFloat()
                             ? Value(arith::AddFOp::create(b, old, value))
                             : arith::AddIOp::create(b, old, value);
               }
               return {tensor::InsertOp::create(b, value, whole[0], to)};
             })
      .results[0];
}

/// The indices must be integers, for the first dimensions.
static Value convertIndexPut(Call &call) {
  LinalgBuilder &b = call.b;
  SmallVector<Value> indices;
  for (OpFoldResult element : call.op.getList(1)) {
    Value index = element ? call.lookup(cast<Value>(element)) : Value();
    if (!index || getElementTypeOrSelf(index).getIntOrFloatBitWidth() <= 8)
      return {};
    indices.push_back(index);
  }
  auto expand = [&](Value tensor, const Sizes &sizes) {
    return b.generate(sizes, getElementTypeOrSelf(tensor), tensor,
                      [](ValueRange own) { return own[0]; });
  };
  Sizes limits = b.getSizes(call.getTensor(0)),
        chosen = b.getCommonSizes(indices), sizes = chosen;
  llvm::append_range(sizes, ArrayRef(limits).drop_front(indices.size()));
  for (Value &index : indices)
    index = expand(index, chosen);
  return scatter(b, call.getTensor(0), expand(call.getTensor(2), sizes), sizes,
                 getNumber(call.op, 3, 0) != 0, [&](const Positions &at) {
                   Positions to;
                   for (auto [index, limit] : llvm::zip(indices, limits))
                     to.push_back(b.checkIndex(
                         tensor::ExtractOp::create(
                             b, index, ArrayRef(at).take_front(chosen.size())),
                         limit, /*wraps=*/true));
                   llvm::append_range(to,
                                      ArrayRef(at).drop_front(chosen.size()));
                   return to;
                 });
}

Value husk::convertScatter(Call &call) {
  enum Argument : uint8_t { Target, Dim, Index, Source, Alpha };
  LinalgBuilder &b = call.b;
  TorchOp op = call.op;
  if (!op.is(Operator::Patches) || call.getElement(Target).isInteger(1))
    return {};
  if (op.getSchema() == aten::IndexPut)
    return convertIndexPut(call);
  bool takesSlices =
      op.getSchema() == aten::IndexAdd || op.getSchema() == aten::IndexCopy;
  Value target = call.getTensor(Target), index = call.getTensor(Index);
  std::optional<int64_t> dim = getDim(op, Dim, getRank(target));
  if (!isOneOf(op, {aten::IndexAdd, aten::IndexCopy, aten::Scatter,
                    aten::ScatterAdd}) ||
      !dim || getRank(index) != (takesSlices ? 1 : getRank(target)) ||
      getNumber(op, Alpha, 1) != 1)
    return {};
  Value source = call.getTensor(Source);
  OpFoldResult limit = b.getSizes(target)[*dim];
  return scatter(
      b, target, source, b.getSizes(takesSlices ? source : index),
      isOneOf(op, {aten::IndexAdd, aten::ScatterAdd}), [&](Positions at) {
        Value number = tensor::ExtractOp::create(
            b, index, takesSlices ? ArrayRef(at[*dim]) : ArrayRef(at));
        at[*dim] = b.checkIndex(number, limit, /*wraps=*/false);
        return at;
      });
}
