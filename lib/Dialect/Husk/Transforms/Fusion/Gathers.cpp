// Finds the tensors that are a choice among the matrices of a weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Gathers.h"

using namespace mlir;
using namespace husk;

static bool onlyReshapes(TorchOp op) {
  return keepsElementOrder(op) || isIdleView(op);
}

/// Where the schema has the one dimension that `op` works along.
static std::optional<unsigned> findDimArgument(TorchOp op) {
  using enum Meaning;
  if (llvm::is_contained({Slice, Select, Cat, Stack, Meaning::Gather},
                         op.getMeaning()))
    return 1;
  return op.getMeaning() == Split ? std::optional(2) : std::nullopt;
}

bool Gathers::isFixed(Value value) const {
  Origin origin = provenance.get(value);
  return !origin.varies && !origin.usesActivation &&
         provenance.getAliasing().getWriters(value).empty();
}

Gather Gathers::start(TorchOp op) const {
  TensorValue indices = findRowIndices(op);
  if (!indices || !op.getTensor(0) || !isFixed(op.getTensor(0)) ||
      indices.getType().getElementType().getIntOrFloatBitWidth() < 32 ||
      indices.getType().getRank() == 0 ||
      llvm::count_if(getShape(indices), ShapedType::isDynamic) > 1 ||
      indices.getType().getDevice() != op.getTensor(0).getType().getDevice())
    return {};
  Origin origin = provenance.get(indices);
  if (!origin.varies && !origin.usesCallArgument && !origin.usesActivation)
    return {};
  return {op,
          indices,
          getShape(op.getTensor(0))[0],
          indices.getType().getRank(),
          1,
          provenance.get(op.getTensor(0))};
}

/// `source`, after a reshape of a tensor with `before` to one with `after`.
static Gather reshape(Gather source, ArrayRef<int64_t> before,
                      ArrayRef<int64_t> after) {
  int64_t elements =
      source.share * llvm::product_of(before.drop_front(source.leading));
  ArrayRef<int64_t> indices = getShape(source.indices);
  bool isApart = after.take_front(indices.size()) == indices;
  source.leading = isApart ? std::ssize(indices) : 1;
  if (after.empty() ||
      ShapedType::isDynamicShape(after.drop_front(source.leading)))
    return {};
  int64_t width = llvm::product_of(after.drop_front(source.leading));
  if (width == 0 || elements % width)
    return {};
  source.share = elements / width;
  return source;
}

Gather Gathers::follow(TorchOp op, TensorValue result) {
  if (onlyReshapes(op)) {
    Gather source = find(op.getTensor(0));
    return source ? reshape(source, getShape(op.getTensor(0)), getShape(result))
                  : source;
  }
  int64_t rank = result.getType().getRank();
  // Indices that have more than one number for each of the router's are codes.
  if (TensorValue codes = findRowIndices(op)) {
    Gather own = find(codes);
    if (!own || !isFixed(op.getTensor(0)) ||
        own.share * llvm::product_of(getShape(codes).drop_front(own.leading)) ==
            1)
      return start(op);
    own.origin.join(provenance.get(op.getTensor(0)));
    return own;
  }

  bool isElementwise =
      op.getMeaning() >= Meaning::Add && op.getMeaning() <= Meaning::Bitcast;
  bool expands = op.getSchema() == aten::Expand;
  std::optional<unsigned> along = findDimArgument(op);
  std::optional<SmallVector<int64_t>> order = findPermutation(op);
  if (!isElementwise && !expands && !along && !order)
    return {};
  Gather joined;
  Origin origin;
  int64_t fixedRank = 0;
  for (Value operand :
       op.getOperands().take_front(expands ? 1 : op.getNumOperands())) {
    Gather own = find(operand);
    if (!own &&
        !(isElementwise && isa<TensorValue>(operand) && isFixed(operand)))
      return {};
    origin.join(own ? own.origin : provenance.get(operand));
    ArrayRef<int64_t> shape = getShape(operand);
    if (!own) {
      fixedRank = std::max(
          fixedRank,
          std::ssize(shape.drop_while([](int64_t size) { return size == 1; })));
      continue;
    }
    if ((!along && std::ssize(shape) != rank) ||
        shape.take_front(own.leading) !=
            getShape(result).take_front(own.leading) ||
        (joined && std::tie(own.indices, own.choices, own.leading, own.share) !=
                       std::tie(joined.indices, joined.choices, joined.leading,
                                joined.share)))
      return {};
    joined = own;
  }
  if (!joined || fixedRank > rank - joined.leading ||
      ShapedType::isDynamicShape(getShape(result).drop_front(joined.leading)))
    return {};
  if (along && getDim(op, *along,
                      op.getMeaning() == Meaning::Stack
                          ? rank
                          : getShape(op.getOperand(0)).size()) < joined.leading)
    return {};
  if (order && !llvm::equal(ArrayRef(*order).take_front(joined.leading),
                            llvm::seq(joined.leading)))
    return {};
  if (op.getMeaning() == Meaning::Bitcast && rank == joined.leading)
    return {};
  joined.origin = origin;
  return joined;
}

Gather Gathers::find(Value tensor) {
  if (auto known = found.find(tensor); known != found.end())
    return known->second;
  auto op = tensor.getDefiningOp<TorchOp>();
  Gather own;
  if (op && !op.getGrad() && !op.getRaw() && !op->hasAttr(kTrainedAttr) &&
      provenance.getAliasing().getWriters(tensor).empty())
    own = follow(op, cast<TensorValue>(tensor));
  return found[tensor] = own;
}

TensorValue Gathers::buildWhole(TorchBuilder &builder, TensorValue tensor) {
  if (TensorValue known = wholes.lookup(tensor))
    return known;
  Gather own = find(tensor);
  auto getWholeShape = [&](Value value) {
    SmallVector<int64_t> shape(getShape(value));
    std::fill_n(shape.begin(), own.leading, 1);
    shape[0] = own.choices * own.share;
    return shape;
  };
  auto op = tensor.getDefiningOp<TorchOp>();
  // Right after the op, so that every later user may have it.
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointAfter(op);
  builder.setLoc(op.getLoc());
  if (findRowIndices(op) == own.indices)
    return wholes[tensor] =
               builder.reshape(op.getTensor(0), getWholeShape(tensor));
  if (onlyReshapes(op) || op.getSchema() == aten::Expand) {
    TensorValue source = buildWhole(builder, op.getTensor(0));
    return wholes[tensor] = onlyReshapes(op)
                                ? builder.reshape(source, getWholeShape(tensor))
                                : builder.expand(source, getWholeShape(tensor));
  }
  SmallVector<Value> operands(op.getOperands());
  for (Value &operand : operands) {
    if (!find(operand))
      continue;
    TensorValue whole = buildWhole(builder, cast<TensorValue>(operand));
    // A view with another element type relies on the strides.
    operand = op.getMeaning() == Meaning::Bitcast
                  ? builder.call(
                        aten::Contiguous, {whole},
                        whole.getType().getDense(
                            getShape(whole), whole.getType().getElementType()),
                        /*isView=*/true)
                  : whole;
  }
  Operation *copy = builder.clone(*op);
  copy->setOperands(operands);
  for (auto [result, original] :
       llvm::zip(copy->getResults(), op.getResults())) {
    result.setType(cast<husk::TensorType>(result.getType())
                       .getView(getWholeShape(result)));
    wholes[original] = cast<TensorValue>(Value(result));
  }
  return wholes[tensor];
}
