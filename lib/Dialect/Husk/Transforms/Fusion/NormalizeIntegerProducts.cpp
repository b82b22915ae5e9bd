// Leaves an integer weight no use but products with signed activations.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Provenance.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_NORMALIZEINTEGERPRODUCTSPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// The difference between an unsigned byte and its signed counterpart.
static constexpr int64_t kShift = 128;
/// A sum of this many signed bytes fits in an i32.
static constexpr int64_t kMaxTerms = 1 << 24;

/// A matrix that is no transpose of another, and one of its dimensions.
using Axis = std::pair<Value, int64_t>;

static Axis findAxis(Value matrix, int64_t dim) {
  for (auto view = matrix.getDefiningOp<TorchOp>(); view && isTranspose(view);
       view = matrix.getDefiningOp<TorchOp>()) {
    matrix = view.getTensor(0);
    dim = 1 - dim;
  }
  return {matrix, dim};
}

/// The dimension of a matrix along which `op` makes sums that are exact in an
/// i32, if it does.
static std::optional<int64_t> getSummedDim(TorchOp op) {
  if (!op || op.getSchema() != aten::Sum || op.getRaw() || !op.getTensor(0))
    return std::nullopt;
  auto dims = dyn_cast_if_present<ArrayAttr>(
      dyn_cast_if_present<Attribute>(op.getArgument(1)));
  Type element = cast<TensorValue>(op.getResult(0)).getType().getElementType();
  if (!dims || dims.size() != 1 || !isa<IntegerAttr>(dims[0]) ||
      getShape(op.getTensor(0)).size() != 2 ||
      !(element.isSignlessInteger(32) || element.isSignlessInteger(64)))
    return std::nullopt;
  int64_t dim = cast<IntegerAttr>(dims[0]).getInt() & 1;
  if (getShape(op.getTensor(0))[dim] > kMaxTerms)
    return std::nullopt;
  return dim;
}

/// The first user of `product`, if it subtracts `kShift` times the sums of the
/// weight's columns, and nothing sees the product as it was before.
static TorchOp findCompensation(TorchOp product) {
  Value result = product.getResult(0);
  if (result.use_empty() || result.isUsedOutsideOfBlock(product->getBlock()))
    return {};
  auto sub = dyn_cast<TorchOp>(
      *llvm::min_element(result.getUsers(), [](Operation *a, Operation *b) {
        return a->isBeforeInBlock(b);
      }));
  if (!sub || sub.getRaw() || sub.getTensor(0) != result || !sub.getTensor(1) ||
      getNumber(sub, 2, 1) != 1 ||
      !(sub.getSchema() == aten::SubFrom ||
        (sub.getSchema() == aten::Sub && result.hasOneUse() &&
         sub.getResult(0).getType() == result.getType())))
    return {};

  auto mul = sub.getTensor(1).getDefiningOp<TorchOp>();
  if (!mul || mul.getSchema() != aten::Mul || mul.getRaw() ||
      !mul.getTensor(0) || getNumber(mul, 1) != kShift ||
      !sub.getTensor(1).getType().getElementType().isSignlessInteger(32))
    return {};
  auto sum = mul.getTensor(0).getDefiningOp<TorchOp>();
  std::optional<int64_t> dim = getSummedDim(sum);
  if (!dim ||
      findAxis(sum.getTensor(0), *dim) != findAxis(product.getTensor(1), 0) ||
      getShape(sum.getResult(0)).back() != getShape(result).back() ||
      isWrittenBetween(sum->isBeforeInBlock(product) ? sum : product, sub))
    return {};
  return sub;
}

/// The `%x` of `uint8(int32(%x) + 128)`, if that is the input of `product` and
/// `%x` is int8.
static TensorValue findUnshifted(TorchOp product) {
  TensorValue value = product.getTensor(0);
  for (StringRef schema : {aten::ToCopy, aten::Add, aten::ToCopy}) {
    auto op = value.getDefiningOp<TorchOp>();
    if (!op || op.getSchema() != schema || op.getRaw() || !op.getTensor(0) ||
        !value.getType().getElementType().isInteger() ||
        value.getType().getElementType().isInteger(1) ||
        isWrittenBetween(op, product) ||
        (schema == aten::Add &&
         (getNumber(op, 1) != kShift || getNumber(op, 2, 1) != 1)))
      return {};
    value = op.getTensor(0);
  }
  husk::TensorType type = value.getType();
  return type.getElementType().isSignlessInteger(8) &&
                 type.getDevice() == product.getTensor(0).getType().getDevice()
             ? value
             : TensorValue();
}

/// _int_mm(%u, %w)  ->  _int_mm(%u - 128, %w) + 128 * sum(%w, 0)
static void makeSigned(TorchOp product) {
  TorchBuilder builder(product.getLoc(), product);
  Attribute shift = builder.getI64IntegerAttr(kShift);
  TensorValue input = product.getTensor(0), weight = product.getTensor(1);
  TensorValue unshifted = findUnshifted(product);
  input = unshifted ? unshifted
                    : builder.call(aten::BitwiseXor, {input, shift},
                                   input.getType().getView(getShape(input)));
  product->setOperand(0, builder.convert(input, builder.getI8Type()));

  auto result = cast<TensorValue>(product.getResult(0));
  if (TorchOp sub = findCompensation(product)) {
    for (Value difference : sub.getResults())
      difference.replaceAllUsesWith(result);
    // The sum must not be left behind, or it would become a product.
    Operation *mul = sub.getTensor(1).getDefiningOp();
    Operation *sum = mul->getOperand(0).getDefiningOp();
    for (Operation *op : {sub.getOperation(), mul, sum})
      if (op->use_empty())
        op->erase();
    return;
  }
  builder.setInsertionPointAfter(product);
  Type i32 = builder.getI32Type();
  Value sums =
      builder.call(aten::Sum,
                   {weight, builder.getI64ArrayAttr(0),
                    builder.getBoolAttr(false), TypeAttr::get(i32)},
                   result.getType().getDense(getShape(weight).back(), i32));
  Value total =
      builder.call(aten::Add, {result, sums, shift}, result.getType());
  result.replaceAllUsesExcept(total, total.getDefiningOp());
}

/// sum(%w, 0)  ->  _int_mm(ones, %w)
static void replaceByProduct(TorchOp sum, int64_t dim) {
  TorchBuilder builder(sum.getLoc(), sum);
  TensorValue weight = sum.getTensor(0);
  if (dim == 1)
    weight = builder.transpose(weight);
  auto type = cast<husk::TensorType>(sum.getResult(0).getType());
  Type i8 = builder.getI8Type();
  SmallVector<int64_t> row = {1, getShape(weight)[0]};
  Value ones = builder.call(aten::Ones,
                            {builder.getI64ArrayAttr(row), TypeAttr::get(i8)},
                            type.getDense(row, i8));
  TensorValue sums = builder.call(
      aten::IntMm, {ones, weight},
      type.getDense({1, getShape(weight)[1]}, builder.getI32Type()));
  sums = builder.reshape(builder.convert(sums, type.getElementType()),
                         type.getShape());
  sums.setType(type);
  sum.getResult(0).replaceAllUsesWith(sums);
  sum.erase();
}

namespace {
struct NormalizeIntegerProductsPass final
    : husk::impl::NormalizeIntegerProductsPassBase<
          NormalizeIntegerProductsPass> {
  void runOnOperation() override {
    func::FuncOp function = getOperation();
    auto isProduct = [](TorchOp op) {
      return op.getSchema() == aten::IntMm && !op.getRaw() && op.getTensor(0) &&
             op.getTensor(1) && op.getNumResults() == 1;
    };
    SmallVector<TorchOp> products = llvm::filter_to_vector(
        llvm::to_vector(function.getOps<TorchOp>()), isProduct);
    if (products.empty() || !function.getBody().hasOneBlock())
      return markAllAnalysesPreserved();
    Aliasing aliasing(function.front());
    Provenance provenance(function, aliasing);
    llvm::erase_if(products, [&](TorchOp op) {
      TensorValue weight = op.getTensor(1);
      return !provenance.get(weight).isQuantizedWeight(
                 /*allowArgument=*/true) ||
             !aliasing.getWriters(weight).empty();
    });

    DenseSet<Axis> multiplied;
    for (TorchOp op : products) {
      husk::TensorType input = op.getTensor(0).getType();
      if (input.getElementType().isUnsignedInteger(8))
        makeSigned(op);
      // A GPU's own `_int_mm` refuses a single row.
      if (input.getDevice() == "cpu")
        multiplied.insert(findAxis(op.getTensor(1), 0));
    }
    for (TorchOp op : llvm::make_early_inc_range(function.getOps<TorchOp>())) {
      std::optional<int64_t> dim = getSummedDim(op);
      if (dim && multiplied.contains(findAxis(op.getTensor(0), *dim)))
        replaceByProduct(op, *dim);
    }
  }
};
} // namespace
