// Makes grouped products of the other ways to multiply by chosen experts.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Gathers.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_ROUTEPRODUCTSPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

static constexpr int64_t kAny = ShapedType::kDynamic;

namespace {

/// A dimension of a gathered tensor, which views may move and merge with
/// others.
struct Axis {
  int64_t number, size;
};
using Axes = SmallVector<Axis>;

/// `bmm(input, weights[indices])` or such a `baddbmm`, in which a row of
/// `input` may meet several matrices.
struct ChosenProduct {
  static std::optional<ChosenProduct> match(TorchOp op, bool isOnLeft,
                                            Gathers &gathers);
  void replace(Gathers &gathers) const;

  TorchOp op;
  bool isOnLeft;
  /// It has the sizes of the indices, and then those of a matrix.
  TensorValue chosen;
  /// Whether the product sums over that matrix's rows.
  bool sumsRows;
  /// How many matrices lie side by side in one of the batch, and how many above
  /// each other, whose products are summed. One of the two is 1.
  int64_t copies, terms;
};

} // namespace

/// For each size of `shape`, the `axes` that make it up. Nothing if one is cut.
static std::optional<SmallVector<Axes>> divide(ArrayRef<Axis> axes,
                                               ArrayRef<int64_t> shape) {
  SmallVector<Axes> groups(shape.size());
  auto fill = [&](size_t dim, bool isFromBack) {
    for (int64_t left = shape[dim]; left != 1;) {
      Axis next = axes.empty() ? Axis{0, kAny}
                  : isFromBack ? axes.back()
                               : axes.front();
      if (next.size <= 0 || left <= 0 || left % next.size)
        return false;
      left /= next.size;
      groups[dim].insert(isFromBack ? groups[dim].begin() : groups[dim].end(),
                         next);
      axes = isFromBack ? axes.drop_back() : axes.drop_front();
    }
    return true;
  };
  size_t open = llvm::find(shape, kAny) - shape.begin();
  for (size_t dim = 0; dim < open; ++dim)
    if (!fill(dim, /*isFromBack=*/false))
      return std::nullopt;
  for (size_t dim = shape.size(); dim > open + 1; --dim)
    if (!fill(dim - 1, /*isFromBack=*/true))
      return std::nullopt;
  if (open < shape.size())
    groups[open].assign(axes);
  return groups;
}

/// The axes of `source` that each dimension has after `views`.
static std::optional<SmallVector<Axes>> follow(TensorValue source,
                                               ArrayRef<TorchOp> views) {
  Axes axes;
  for (auto [number, size] : llvm::enumerate(getShape(source)))
    if (size != 1)
      axes.push_back({static_cast<int64_t>(number), size});
  for (TorchOp view : views) {
    if (std::optional<SmallVector<int64_t>> order = findPermutation(view)) {
      std::optional<SmallVector<Axes>> groups = divide(axes, getShape(source));
      if (!groups)
        return std::nullopt;
      axes.clear();
      for (int64_t dim : *order)
        axes.append((*groups)[dim]);
    }
    source = cast<TensorValue>(view.getResult(0));
  }
  return divide(axes, getShape(source));
}

static TensorValue getFactor(TorchOp op, bool isLeft) {
  return op.getTensor((op.getSchema() == aten::Baddbmm) + !isLeft);
}

std::optional<ChosenProduct> ChosenProduct::match(TorchOp op, bool isOnLeft,
                                                  Gathers &gathers) {
  TensorValue chosen = getFactor(op, isOnLeft),
              input = getFactor(op, !isOnLeft);
  if (!chosen || !input ||
      ShapedType::isDynamicShape(getShape(input).drop_front()))
    return std::nullopt;
  auto isChoice = [&](TensorValue tensor) {
    Gather own = gathers.find(tensor);
    return own && own.share == 1 && getShape(tensor).size() > 2 &&
           own.leading == own.indices.getType().getRank() &&
           getShape(tensor).drop_back(2) == getShape(own.indices);
  };
  SmallVector<TorchOp> views;
  while (!isChoice(chosen)) {
    auto view = chosen.getDefiningOp<TorchOp>();
    if (!view ||
        !(keepsElementOrder(view) || isIdleView(view) ||
          findPermutation(view)) ||
        isWrittenBetween(view, op))
      return std::nullopt;
    views.insert(views.begin(), view);
    chosen = view.getTensor(0);
  }
  Gather gather = gathers.find(chosen);
  std::optional<SmallVector<Axes>> groups = follow(chosen, views);
  if (!groups || !gather.origin.isQuantizedWeight(/*allowArgument=*/true) ||
      gather.choices == 0 || isWrittenBetween(gather.op, op))
    return std::nullopt;

  // The indices, in their order, must make up the batch, and then start either
  // the sum or the outputs.
  Axes order = (*groups)[0], &summed = (*groups)[isOnLeft ? 2 : 1],
       &outputs = (*groups)[isOnLeft ? 1 : 2];
  if (summed.empty() || summed.back().number < gather.leading ||
      outputs.empty() || outputs.back().number < gather.leading ||
      (summed.size() > 1 && outputs.size() > 1))
    return std::nullopt;
  order.append(summed.begin(), summed.end() - 1);
  order.append(outputs);
  if (!std::ranges::is_sorted(order, {}, &Axis::number) ||
      ShapedType::isDynamicShape(getShape(op.getResult(0)).drop_front()))
    return std::nullopt;
  return ChosenProduct{op,
                       isOnLeft,
                       chosen,
                       summed.back().number == gather.leading,
                       getShape(op.getResult(0))[isOnLeft ? 1 : 2] /
                           outputs.back().size,
                       getShape(input)[isOnLeft ? 1 : 2] / summed.back().size};
}

void ChosenProduct::replace(Gathers &gathers) const {
  TorchOp product = op;
  Gather gather = gathers.find(chosen);
  TorchBuilder b(product.getLoc(), product);
  ArrayRef<int64_t> matrix = getShape(chosen).take_back(2);
  TensorValue whole = gathers.buildWhole(b, chosen);
  b.setLoc(product.getLoc());
  whole = b.reshape(whole, {gather.choices, matrix[0], matrix[1]});
  TensorValue weights = sumsRows ? whole : b.transpose(whole);
  TensorValue input = getFactor(product, !isOnLeft);
  input = isOnLeft ? b.transpose(input) : input;
  husk::TensorType type = input.getType();
  int64_t rows = getShape(input)[1], inputs = getShape(weights)[1],
          outputs = getShape(weights)[2], batch = getShape(input)[0],
          count = batch == kAny ? kAny : batch * copies * terms;
  auto number = [&](int64_t value) { return b.getI64IntegerAttr(value); };
  auto pick = [&](TensorValue source, TensorValue places) {
    SmallVector<int64_t> shape(getShape(source));
    shape[0] = count;
    return b.call(aten::IndexSelect, {source, number(0), places},
                  type.getDense(shape, source.getType().getElementType()));
  };
  // Swaps the middle two of the four dimensions of `shape`.
  auto swap = [&](TensorValue source, std::array<int64_t, 4> shape) {
    source = b.reshape(source, shape);
    std::swap(shape[1], shape[2]);
    return b.call(aten::Permute, {source, b.getI64ArrayAttr({0, 2, 1, 3})},
                  type.getView(shape), /*isView=*/true);
  };
  if (terms != 1)
    input = b.reshape(swap(input, {batch, rows, terms, inputs}),
                      {count, rows, inputs});

  keepOnlyCheck(cast<TorchOp>(b.clone(*gather.op)));
  husk::TensorType list = type.getDense(count, b.getI64Type()),
                   all = type.getDense(gather.choices, b.getI32Type());
  TensorValue indices =
      b.call(aten::Remainder,
             {b.convert(b.reshape(gather.indices, count), b.getI64Type()),
              number(gather.choices)},
             list);
  TensorValue order = b.call(aten::Argsort, {indices}, list);
  TensorValue choices = b.call(
      aten::Arange,
      {number(gather.choices), TypeAttr::get(b.getI64Type()), OpFoldResult(),
       b.getAttr<DeviceAttr>(b.getStringAttr(type.getDevice()))},
      type.getDense(gather.choices, b.getI64Type()));
  TensorValue ends =
      b.call(aten::SearchSorted,
             {pick(indices, order), choices, /*out_int32=*/b.getBoolAttr(true),
              /*right=*/b.getBoolAttr(true)},
             all);
  if (rows != 1)
    ends = b.call(aten::Mul, {ends, number(rows)}, all);
  input = pick(input, copies == 1 ? order
                                  : b.call(aten::FloorDivide,
                                           {order, number(copies)}, list));

  int64_t total = count == kAny ? kAny : count * rows;
  TensorValue result = b.call(
      own::kGroupedMm, {b.reshape(input, {total, inputs}), weights, ends},
      type.getDense({total, outputs}, type.getElementType()));
  result = pick(b.reshape(result, {count, rows, outputs}),
                b.call(aten::Argsort, {order}, list));
  result = terms == 1
               ? b.reshape(swap(result, {batch, copies, rows, outputs}),
                           {batch, rows, copies * outputs})
               : b.call(aten::Sum,
                        {b.reshape(result, {batch, terms, rows, outputs}),
                         b.getI64ArrayAttr(1)},
                        type.getDense({batch, rows, outputs},
                                      type.getElementType()));
  auto resultType = cast<husk::TensorType>(product.getResult(0).getType());
  result = b.call(aten::Contiguous, {isOnLeft ? b.transpose(result) : result},
                  resultType, /*isView=*/true);
  if (product.getSchema() == aten::Baddbmm)
    result = b.call(aten::Add, {result, product.getTensor(0)}, resultType);
  product.getResult(0).replaceAllUsesWith(result);
}

/// transformers has these for the types that PyTorch can't trace its own
/// operator with.
static bool replaceStandIn(TorchOp op) {
  bool isBackward =
      op.getSchema() == "transformers::grouped_mm_fallback_backward";
  if (isBackward ? op.getNumResults() != 2 || !op.getResult(1).use_empty() ||
                       !op.getTensor(3)
                 : op.getSchema() != "transformers::grouped_mm_fallback" ||
                       op.getNumResults() != 1)
    return false;
  auto type = cast<husk::TensorType>(op.getResult(0).getType());
  if (!op.getTensor(0) || !op.getTensor(1) || !op.getTensor(2) ||
      !type.isContiguous())
    return false;
  TorchBuilder b(op.getLoc(), op);
  op.getResult(0).replaceAllUsesWith(
      b.call(own::kGroupedMm,
             {op.getTensor(isBackward ? 3 : 0),
              isBackward ? b.transpose(op.getTensor(1)) : op.getTensor(1),
              op.getTensor(2)},
             type));
  return true;
}

namespace {
struct RouteProductsPass final
    : husk::impl::RouteProductsPassBase<RouteProductsPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    if (!function.getBody().hasOneBlock())
      return;
    Aliasing aliasing(function.front());
    Provenance provenance(function, aliasing);
    Gathers gathers(provenance);
    SmallVector<ChosenProduct> products;
    SmallVector<TorchOp> replaced, ops = listCalls(function.front());
    llvm::erase_if(ops, [](TorchOp op) { return op.getGrad() || op.getRaw(); });
    for (TorchOp op : ops) {
      bool isPlainSum = op.getSchema() == aten::Baddbmm && op.getTensor(0) &&
                        getNumber(op, 3, 1) == 1 && getNumber(op, 4, 1) == 1;
      if ((op.getSchema() != aten::Bmm && !isPlainSum) ||
          op.getNumResults() != 1)
        continue;
      std::optional<ChosenProduct> product =
          ChosenProduct::match(op, false, gathers);
      if (!product)
        product = ChosenProduct::match(op, true, gathers);
      if (product)
        products.push_back(*product);
    }
    for (const ChosenProduct &product : products) {
      product.replace(gathers);
      replaced.push_back(product.op);
    }
    llvm::copy_if(ops, std::back_inserter(replaced), replaceStandIn);
    for (TorchOp op : replaced)
      op.erase();
  }
};
} // namespace
