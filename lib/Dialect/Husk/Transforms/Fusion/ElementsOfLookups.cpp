// Follows subscripts through the ops that take them from a tensor.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "ElementFinder.h"
#include "husk/Dialect/Husk/IR/Elements.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace husk;

std::optional<Index> ElementFinder::findPosition(Value tensor,
                                                 ArrayRef<Index> at,
                                                 int64_t size, bool wraps) {
  // Narrower integers are masks.
  Type type = getElementType(tensor);
  Value number =
      type.getIntOrFloatBitWidth() > 8 ? findBroadcast(tensor, at) : Value();
  if (!number || size == 0)
    return std::nullopt;
  if (auto counter = counters.find(number);
      counter != counters.end() && counter->second.getRange().second < size)
    return counter->second;
  number = convertElement(b, number, type, b.getI64Type());
  if (wraps) {
    auto constant = [&](int64_t value) {
      return arith::ConstantIntOp::create(b, value, 64);
    };
    Value isNegative = arith::CmpIOp::create(b, arith::CmpIPredicate::slt,
                                             number, constant(0));
    number = arith::SelectOp::create(
        b, isNegative, arith::AddIOp::create(b, number, constant(size)),
        number);
  }
  return Index(PositionOp::create(b, b.getIndexType(), number, size), size);
}

Value ElementFinder::findInTable(Value table, const Indices &at) {
  llvm::SaveAndRestore inTable(isInTable, true);
  return find(table, at);
}

Value ElementFinder::throughIndex(TorchOp op, const Indices &at) {
  Value table = op.getTensor(0);
  ArrayRef<int64_t> shape = getShape(table);
  SmallVector<OpFoldResult> list = op.getList(1);
  list.resize(shape.size());
  auto isGiven = [](OpFoldResult element) {
    return static_cast<bool>(element);
  };
  size_t given = llvm::count_if(list, isGiven),
         rank = at.size() + given - shape.size();
  // The dimensions of the indices come first, unless those are adjacent.
  size_t first = llvm::find_if(list, isGiven) - list.begin();
  if (!llvm::all_of(ArrayRef(list).slice(first, given), isGiven))
    first = 0;
  if (first + rank > at.size())
    return {};
  Indices others = at, own;
  others.erase(others.begin() + first, others.begin() + first + rank);
  for (const Index *next = others.begin();
       auto [element, size] : llvm::zip(list, shape)) {
    std::optional<Index> index =
        element ? findPosition(cast<Value>(element),
                               ArrayRef(at).slice(first, rank), size,
                               /*wraps=*/true)
                : *next++;
    if (!index)
      return {};
    own.push_back(*index);
  }
  return findInTable(table, own);
}

Value ElementFinder::throughLookup(TorchOp op, Indices at) {
  if (op.getMeaning() == Meaning::Index)
    return throughIndex(op, at);
  Value table = op.getTensor(0), numbers = op.getOperand(1);
  ArrayRef<int64_t> shape = getShape(table);
  std::optional<int64_t> dim = getDim(op, 1, std::ssize(shape));
  std::optional<Index> index;
  if (isOneOf(op, {aten::Take})) {
    index = findPosition(numbers, at, getNumElements(table), /*wraps=*/true);
    at = indices.unflatten(index.value_or(0), shape);
  } else if (op.getMeaning() == Meaning::Embedding) {
    index = findPosition(numbers, ArrayRef(at).drop_back(), shape[0],
                         /*wraps=*/false);
    at = {index.value_or(0), at.back()};
  } else if (dim && (op.getMeaning() == Meaning::Gather ||
                     op.getMeaning() == Meaning::IndexSelect)) {
    index = findPosition(
        numbers,
        op.getMeaning() == Meaning::Gather ? ArrayRef(at) : ArrayRef(at[*dim]),
        shape[*dim], /*wraps=*/false);
    at[*dim] = index.value_or(0);
  }
  return index ? findInTable(table, at) : Value();
}

/// Sums of equally many rows, as `embedding_bag` makes them for a matrix of
/// indices.
Value ElementFinder::throughBag(TorchOp op, const Indices &at) {
  enum Argument : uint8_t { Table, Numbers, Offsets };
  Value table = op.getTensor(Table), numbers = op.getTensor(Numbers);
  int64_t bags = getShape(op.getResult(0))[0],
          count = getNumElements(numbers) / bags;
  auto offsets = op.getTensor(Offsets).getDefiningOp<TorchOp>();
  if (!offsets || offsets.getSchema() != "aten::arange.start_step" ||
      getInteger(offsets, 0) != 0 || getInteger(offsets, 2, 1) != count ||
      getShape(numbers) != ArrayRef(bags * count) || count > kMaxTerms ||
      !sumsRowsPlainly(op))
    return {};
  Type result = getElementType(table), type = getComputeType(result);
  Value sum;
  for (int64_t term = 0; term < count; ++term) {
    std::optional<Index> row = findPosition(
        numbers, at[0] * count + term, getShape(table)[0], /*wraps=*/false);
    Value entry = row ? findInTable(table, {*row, at[1]}) : Value();
    if (!entry)
      return {};
    entry = convertElement(b, entry, result, type);
    sum = sum ? arith::AddFOp::create(b, sum, entry) : entry;
  }
  return convertElement(b, sum, type, result);
}
