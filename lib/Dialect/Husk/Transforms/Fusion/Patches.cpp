// Separates a weight from the few elements that have been written into it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Patches.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace husk;

TensorValue husk::multiplyRows(TorchBuilder &builder, TensorValue input,
                               TensorValue matrix, bool transposes,
                               ArrayRef<NamedAttribute> marks) {
  matrix = transposes ? builder.transpose(matrix) : matrix;
  husk::TensorType type = input.getType();
  int64_t depth = getShape(matrix)[0], width = getShape(matrix)[1];
  int64_t rows = type.hasStaticShape() ? type.getNumElements() / depth
                                       : ShapedType::kDynamic;
  TensorValue flat =
      builder.call(aten::Reshape, {input, builder.getI64ArrayAttr({-1, depth})},
                   type.getView({rows, depth}), /*isView=*/true);
  TensorValue product =
      builder.call(aten::Mm, {flat, matrix},
                   type.getDense({rows, width}, type.getElementType()));
  for (NamedAttribute mark : marks)
    product.getDefiningOp()->setAttr(mark.getName(), mark.getValue());

  // The last size of the input may be a multiple of the depth.
  SmallVector<int64_t> shape(type.getShape());
  shape.back() = ShapedType::isDynamic(shape.back())
                     ? width
                     : shape.back() / depth * width;
  SmallVector<Value> sizes;
  for (auto [dim, size] : llvm::enumerate(shape))
    sizes.push_back(
        ShapedType::isDynamic(size)
            ? Value(ExtentOp::create(builder, builder.getI64Type(), input, dim))
            : arith::ConstantIntOp::create(builder, size, 64));
  type = type.getDense(shape, type.getElementType());
  return type.hasStaticShape()
             ? builder.call(aten::View,
                            {product, builder.getI64ArrayAttr(shape)}, type,
                            /*isView=*/true)
             : builder.callWithSizes(aten::View, product, sizes, type);
}

/// How many elements `op` changes at most.
static int64_t countPatched(TorchOp op) {
  int64_t count = getNumElements(op.getOperands().back());
  if (!isOneOf(op, {aten::IndexPut, aten::IndexPutTo}))
    return count;
  // Its values are broadcast, and so are its indices.
  SmallVector<OpFoldResult> list = op.getList(1);
  int64_t others = getNumElements(op.getTensor(0)), picked = 1, dim = 0;
  for (OpFoldResult element : list) {
    auto index =
        cast_if_present<TensorValue>(dyn_cast_if_present<Value>(element));
    if (index && index.getType().getElementType().getIntOrFloatBitWidth() <= 8)
      return count > 1 ? count : getNumElements(op.getTensor(0));
    others /= index ? std::max<int64_t>(getShape(op.getTensor(0))[dim], 1) : 1;
    picked = std::max(picked, index ? getNumElements(index) : 1);
    ++dim;
  }
  return std::max(count, others * picked);
}

bool husk::separatePatches(const Product &product,
                           const Provenance &provenance) {
  // Beyond this share, a list takes more bits than the weight's codes.
  constexpr int64_t kMinSparseness = 8;
  const Weight &weight = product.weight;
  Slice slice = Slice::of(weight, provenance.getAliasing());
  int64_t size = weight.rows * weight.columns, entries = 0;
  auto isPatch = [&](Operation *op) {
    auto call = cast<TorchOp>(op);
    return call.is(Operator::Patches) && call.getTensor(0) &&
           call.getTensor(0).getType().getElementType().isFloat() &&
           getNumElements(call.getTensor(0)) == size;
  };
  if (slice.obstacle)
    return false;
  for (Operation *op : llvm::make_filter_range(slice.ops, isPatch))
    entries += countPatched(cast<TorchOp>(op));
  if (entries == 0 || entries * kMinSparseness > size)
    return false;

  product.replace([&](TorchBuilder &builder, TensorValue input,
                      husk::TensorType type) {
    IRMapping copies;
    for (Operation *op : slice.ops) {
      if (!isPatch(op)) {
        builder.clone(*op, copies);
      } else if (op->getNumResults()) {
        Value result = op->getResult(0);
        copies.map(result,
                   builder.call(aten::Clone,
                                {copies.lookupOrDefault(op->getOperand(0))},
                                cast<husk::TensorType>(result.getType())));
      }
    }
    ArrayRef<int64_t> shape = getShape(weight.value).take_back(2);
    TensorValue base = builder.reshape(
        cast<TensorValue>(copies.lookup(Value(weight.value))), shape);
    TensorValue patches =
        builder.call(aten::Sub, {builder.reshape(weight.value, shape), base},
                     base.getType().getView(shape));
    bool transposes = weight.isTransposed == weight.isAdjoint;
    NamedAttrList marks(weight.user->getDiscardableAttrDictionary());
    marks.set(kCorrectedAttr, builder.getUnitAttr());
    NamedAttribute isSparse(kSparseAttr, builder.getI64IntegerAttr(entries));
    TensorValue most = multiplyRows(builder, input, base, transposes, marks);
    return builder.call(
        aten::Add,
        {most, multiplyRows(builder, input, patches, transposes, isSparse)},
        type);
  });
  return true;
}
