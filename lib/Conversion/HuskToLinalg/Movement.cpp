// Converts views, and the operators that join tensors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Call.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace husk;

Sizes Call::getSizes(unsigned position,
                     function_ref<OpFoldResult(const Sizes &, size_t)> infer) {
  Sizes sizes;
  for (auto [size, given] :
       llvm::zip(getType().getShape(), op.getList(position)))
    sizes.push_back(ShapedType::isStatic(size)      ? b.getIndexAttr(size)
                    : isConstantIntValue(given, -1) ? OpFoldResult()
                                                    : getIndex(given));
  for (auto [dim, size] : llvm::enumerate(sizes))
    size = size ? size : infer(sizes, dim);
  return sizes;
}

/// The product of those of `sizes` that are not null.
static Value multiply(LinalgBuilder &b, const Sizes &sizes) {
  Value product = b.index(1);
  for (OpFoldResult size : sizes)
    if (size)
      product = b.createOrFold<arith::MulIOp>(product, b.toIndex(size));
  return product;
}

namespace {

/// A part of a tensor that is narrowed along one dimension.
struct Window {
  Window(LinalgBuilder &b, Value tensor, int64_t dim)
      : b(b), tensor(tensor), dim(dim), sizes(b.getSizes(tensor)),
        offsets(sizes.size(), b.getIndexAttr(0)),
        steps(sizes.size(), b.getIndexAttr(1)) {}

  /// By the start, the end and the step from `position` of the schema on.
  void slice(Call &call, unsigned position);
  void select(Call &call, unsigned position) {
    Value at = call.getIndex(call.op.getArgument(position));
    std::optional<int64_t> known = getConstantIntValue(at),
                           size = getConstantIntValue(sizes[dim]);
    offsets[dim] = known && size && *size > 0
                       ? OpFoldResult(b.getIndexAttr((*known + *size) % *size))
                       : b.checkIndex(at, sizes[dim], /*wraps=*/true);
    sizes[dim] = b.getIndexAttr(1);
    isDropped = true;
  }
  // A slice that dropped the dimension itself would leave it to MLIR to guess
  // which of several sizes of one is meant.
  Value read() const {
    Value part =
        tensor::ExtractSliceOp::create(b, tensor, offsets, sizes, steps);
    Sizes kept = sizes;
    kept.erase(kept.begin() + dim);
    return isDropped ? b.reshape(part, kept) : part;
  }
  Value write(Value part) const {
    part = isDropped
               ? b.reshape(part, sizes)
               : b.castTo(part, cast<RankedTensorType>(part.getType())
                                    .clone(decomposeMixedValues(sizes).first));
    return tensor::InsertSliceOp::create(b, part, tensor, offsets, sizes,
                                         steps);
  }

  LinalgBuilder &b;
  Value tensor;
  int64_t dim;
  Sizes sizes, offsets, steps;
  bool isDropped = false;
};

} // namespace

void Window::slice(Call &call, unsigned position) {
  using arith::AddIOp, arith::SubIOp;
  Value size = b.toIndex(sizes[dim]), zero = b.index(0);
  auto get = [&](unsigned offset, Value absent) {
    OpFoldResult given = call.op.getArgument(position + offset);
    return given ? call.getIndex(given) : absent;
  };
  // As in Python, an end may count from the back, and may lie outside.
  auto clamp = [&](Value end, Value least) {
    Value isNegative =
        b.createOrFold<arith::CmpIOp>(arith::CmpIPredicate::slt, end, zero);
    end = b.createOrFold<arith::SelectOp>(
        isNegative, b.createOrFold<AddIOp>(end, size), end);
    return b.createOrFold<arith::MinSIOp>(
        b.createOrFold<arith::MaxSIOp>(end, least), size);
  };
  Value start = clamp(get(0, zero), zero), end = clamp(get(1, size), start);
  Value step = get(2, b.index(1));
  offsets[dim] = getAsOpFoldResult(start);
  steps[dim] = getAsOpFoldResult(step);
  sizes[dim] = getAsOpFoldResult(b.createOrFold<arith::CeilDivUIOp>(
      b.createOrFold<SubIOp>(end, start), step));
}

SmallVector<Value> husk::convertSplit(Call &call) {
  bool drops = isOneOf(call.op, {aten::Unbind});
  std::optional<int64_t> dim =
      getDim(call.op, drops ? 1 : 2, getRank(call.getTensor(0)));
  SmallVector<Value> parts;
  int64_t offset = 0;
  for (Value result : call.op.getResults()) {
    int64_t size = !dim    ? ShapedType::kDynamic
                   : drops ? 1
                           : getShape(result)[*dim];
    if (!dim || ShapedType::isDynamic(size))
      return {};
    Window window(call.b, call.getTensor(0), *dim);
    window.offsets[*dim] = call.b.getIndexAttr(offset);
    window.sizes[*dim] = call.b.getIndexAttr(size);
    window.isDropped = drops;
    parts.push_back(window.read());
    offset += size;
  }
  return parts;
}

static Value convertWindow(Call &call, bool writes, bool selects) {
  unsigned position = writes ? 2 : 1;
  std::optional<int64_t> dim =
      getDim(call.op, position, getRank(call.getTensor(0)));
  if (!dim)
    return {};
  Window window(call.b, call.getTensor(0), *dim);
  selects ? window.select(call, position + 1)
          : window.slice(call, position + 1);
  return writes ? window.write(call.getTensorAs(1, call.getElement(0)))
                : window.read();
}

/// Sizes of one come and go, and the others keep their order.
static Value convertSqueeze(Call &call) {
  LinalgBuilder &b = call.b;
  Value x = call.getTensor(0);
  if (getRank(x) == call.getType().getRank())
    return x;
  Sizes others =
            llvm::filter_to_vector(b.getSizes(x), std::not_fn(isOneInteger)),
        sizes;
  const OpFoldResult *next = others.begin();
  if (others.size() + llvm::count(call.getType().getShape(), 1) !=
      call.getType().getShape().size())
    return {};
  for (int64_t size : call.getType().getShape())
    sizes.push_back(size == 1 ? b.getIndexAttr(1) : *next++);
  return b.reshape(x, sizes);
}

static Value convertPermutation(Call &call) {
  int64_t rank = call.getType().getRank();
  auto order = llvm::to_vector(llvm::seq(rank));
  if (call.op.getMeaning() == Meaning::Permute) {
    std::optional<SmallVector<int64_t>> given =
        getConstantIntValues(call.op.getList(1));
    if (!given)
      return {};
    order = llvm::map_to_vector(
        *given, [&](int64_t dim) { return (dim + rank) % rank; });
  } else if (rank > 1) {
    std::optional<int64_t> first = getDim(call.op, 1, rank, 0),
                           second = getDim(call.op, 2, rank, 1);
    if (!first || !second)
      return {};
    std::swap(order[*first], order[*second]);
  }
  return call.b.permute(call.getTensor(0), order);
}

static Value convertJoin(Call &call) {
  LinalgBuilder &b = call.b;
  husk::TensorType type = call.getType();
  std::optional<int64_t> dim = getDim(call.op, 1, type.getRank());
  if (!dim)
    return {};
  SmallVector<Value> parts;
  for (OpFoldResult element : call.op.getList(0)) {
    auto own = cast<TensorValue>(cast<Value>(element));
    Value part = b.convertAll(call.lookup(own), own.getType().getElementType(),
                              type.getElementType());
    if (call.op.getMeaning() == Meaning::Stack) {
      Sizes sizes = b.getSizes(part);
      sizes.insert(sizes.begin() + *dim, b.getIndexAttr(1));
      part = b.reshape(part, sizes);
    }
    // An empty vector may stand beside tensors of any rank.
    if (getRank(part) == type.getRank())
      parts.push_back(part);
  }
  return tensor::ConcatOp::create(b, *dim, parts);
}

/// The widths must not be negative.
static Value convertPadding(Call &call) {
  LinalgBuilder &b = call.b;
  husk::TensorType type = call.getType();
  std::optional<SmallVector<int64_t>> widths =
      getConstantIntValues(call.op.getList(1));
  if (!widths || !type.hasStaticShape() ||
      llvm::any_of(*widths, [](int64_t own) { return own < 0; }))
    return {};
  OpFoldResult filler =
      call.op.getArgument(2) ? call.op.getArgument(2) : b.getI64IntegerAttr(0);
  Window window(b,
                b.fill(getAsIndexOpFoldResult(b.getContext(), type.getShape()),
                       call.getScalar(filler, type.getElementType())),
                0);
  window.sizes = b.getSizes(call.getTensor(0));
  for (size_t pair = 0; 2 * pair < widths->size(); ++pair)
    window.offsets[window.offsets.size() - 1 - pair] =
        b.getIndexAttr((*widths)[2 * pair]);
  return window.write(call.getTensor(0));
}

Value husk::convertMovement(Call &call) {
  using enum Meaning;
  LinalgBuilder &b = call.b;
  Value x = call.getTensor(0);
  switch (call.op.getMeaning()) {
  case Reshape:
    return b.reshape(
        x, call.getSizes(1, [&](const Sizes &others, size_t) -> OpFoldResult {
          Value total = multiply(b, b.getSizes(x));
          return arith::DivUIOp::create(b, total, multiply(b, others))
              .getResult();
        }));
  case ReshapeAs:
    return b.reshape(x, b.getSizes(call.getTensor(1)));
  case Squeeze:
    return convertSqueeze(call);
  case Transpose:
  case Permute:
    return convertPermutation(call);
  case Expand: {
    Sizes sizes = call.getSizes(1, [&](const Sizes &all, size_t dim) {
      return b.getSizes(x)[dim + getRank(x) - all.size()];
    });
    return b.generate(sizes, getElementTypeOrSelf(x), x,
                      [](ValueRange own) { return own[0]; });
  }
  case Slice:
  case Select:
    return convertWindow(call, /*writes=*/false,
                         call.op.getMeaning() == Select);
  case SliceScatter:
  case SelectScatter:
    return convertWindow(call, /*writes=*/true,
                         call.op.getMeaning() == SelectScatter);
  case Cat:
  case Stack:
    return convertJoin(call);
  default:
    return isOneOf(call.op, {aten::Pad}) ? convertPadding(call) : Value();
  }
}
