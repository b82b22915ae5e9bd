// The meanings of the operators that hide a product with a quantized weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "LibraryOperators.h"

using namespace mlir;
using namespace husk;

namespace {

/// An operator that takes `(input, codes, ...)`.
struct OpaqueProduct {
  StringRef schema;
  /// Sets the weight's sizes, and says whether the other arguments fit them.
  bool (*measure)(TorchOp op, Weight &weight);
  /// Null if the codes are a plain matrix, and the next argument is their
  /// scale.
  decltype(Weight::unpack) unpack;
};

} // namespace

static int64_t getBits(husk::TensorType type) {
  Type element = type.getElementType();
  return element.isIntOrFloat() ? element.getIntOrFloatBitWidth() : 0;
}

static bool hasShape(TensorValue tensor, ArrayRef<int64_t> shape) {
  return tensor && getShape(tensor) == shape;
}

/// Sets the sizes from a matrix with `perByte` codes to an element.
static bool measureMatrix(Weight &weight, int64_t perByte) {
  husk::TensorType type = weight.value.getType();
  if (type.getRank() != 2 || getBits(type) != 8)
    return false;
  weight.rows = type.getShape()[0];
  weight.columns = type.getShape()[1] * perByte;
  return true;
}

/// `(input, codes, scale)`, with a scale of `Rank` for each row, or just one.
template <size_t Rank>
static bool measureScaled(TorchOp op, Weight &weight) {
  TensorValue scale = weight.scale = op.getTensor(2);
  return measureMatrix(weight, 1) && scale &&
         (getNumElements(scale) == 1 ||
          hasShape(scale,
                   ArrayRef<int64_t>({weight.rows, 1}).take_front(Rank)));
}

/// `(input, codes, group size, groups by rows by scale and offset)`.
static bool hasPairedPlanes(TorchOp op, const Weight &weight) {
  auto group = static_cast<int64_t>(getNumber(op, 2).value_or(0));
  return group > 0 && weight.columns % group == 0 &&
         hasShape(op.getTensor(3), {weight.columns / group, weight.rows, 2});
}

static bool measureForCPU(TorchOp op, Weight &weight) {
  return measureMatrix(weight, 2) && hasPairedPlanes(op, weight);
}

static bool measureTiles(TorchOp op, Weight &weight) {
  ArrayRef<int64_t> shape = getShape(weight.value);
  if (shape.size() != 4 || shape[2] != 32 ||
      !weight.value.getType().getElementType().isInteger(32))
    return false;
  weight.rows = 8 * shape[0];
  weight.columns = 32 * shape[1] * shape[3];
  return hasPairedPlanes(op, weight);
}

/// `(input, codes, scale, offset)`, the last two being groups by rows.
static bool measureRowwise(TorchOp op, Weight &weight) {
  TensorValue scale = op.getTensor(2);
  int64_t groups = scale && scale.getType().getRank() ? getShape(scale)[0] : 0;
  return measureMatrix(weight, 2) && groups > 0 &&
         weight.columns % groups == 0 &&
         hasShape(scale, {groups, weight.rows}) &&
         hasShape(op.getTensor(3), {groups, weight.rows});
}

/// `(codes - 8) * scale + offset`, with planes of groups by rows.
static WeightForm makeForm(TorchBuilder &builder, const Weight &weight,
                           TensorValue codes, TensorValue scale,
                           TensorValue offset) {
  WeightForm form =
      WeightForm::of(builder.reshape(codes, {weight.rows, weight.columns}));
  int64_t groups = getShape(scale)[0];
  SmallVector<int64_t> shape = {weight.rows, groups, weight.columns / groups};
  auto byRow = [&](TensorValue plane) {
    return builder.reshape(builder.transpose(plane), {weight.rows, groups, 1});
  };
  form.terms[Zero] = {builder.scalar(8), shape};
  form.terms[Scale] = {byRow(scale), shape};
  form.terms[Offset] = {byRow(offset), shape};
  return form;
}

static WeightForm makePairedForm(TorchBuilder &builder, const Weight &weight,
                                 TensorValue codes, TensorValue planes) {
  TensorValue scale = builder.select(planes, 2, 0);
  return makeForm(builder, weight, codes, scale, builder.select(planes, 2, 1));
}

static Type getByte(Builder &builder) {
  return builder.getIntegerType(8, /*isSigned=*/false);
}

/// The nibbles of `packed` in the order of memory, low before high, as bytes.
static TensorValue splitNibbles(TorchBuilder &builder, TensorValue packed) {
  husk::TensorType type = packed.getType();
  int64_t count = type.getNumElements() * getBits(type) / 8;
  TensorValue dense = builder.call(
      aten::Contiguous, {packed},
      type.getDense(type.getShape(), type.getElementType()), /*isView=*/true);
  TensorValue bytes =
      builder.call(aten::ViewDtype,
                   {builder.reshape(dense, {type.getNumElements()}),
                    TypeAttr::get(getByte(builder))},
                   type.getDense(count, getByte(builder)), /*isView=*/true);
  return splitRows(builder, builder.reshape(bytes, {count, 1}),
                   /*isHighFirst=*/false);
}

/// The order of the nibbles depends on the processor, so the runtime has an
/// operator that asks PyTorch.
static WeightForm unpackForCPU(TorchBuilder &builder, TorchOp op,
                               const Weight &weight) {
  TensorValue packed = op.getTensor(1);
  TensorValue codes =
      builder.call(own::kUnpackInt4, {packed},
                   packed.getType().getDense({weight.rows, weight.columns},
                                             getByte(builder)));
  return makePairedForm(builder, weight, codes, op.getTensor(3));
}

/// With `w` words to a lane, the code at (n, k) is in the word
/// [n / 8, k / 32w, n % 8 * 4 + k % 8 / 2, k / 32 % w], and there in the nibble
/// k % 2 * 4 + k % 32 / 8.
static WeightForm unpackTiles(TorchBuilder &builder, TorchOp op,
                              const Weight &weight) {
  ArrayRef<int64_t> shape = getShape(op.getTensor(1));
  TensorValue digits =
      builder.reshape(splitNibbles(builder, op.getTensor(1)),
                      {shape[0], shape[1], 8, 4, shape[3], 2, 4});
  TensorValue codes = builder.call(
      aten::Permute, {digits, builder.getI64ArrayAttr({0, 2, 1, 4, 6, 3, 5})},
      digits.getType().getView({shape[0], 8, shape[1], shape[3], 4, 4, 2}),
      /*isView=*/true);
  return makePairedForm(builder, weight, codes, op.getTensor(3));
}

/// The nibbles are in two's complement, so flipping the sign bit adds 8.
static WeightForm unpackRowwise(TorchBuilder &builder, TorchOp op,
                                const Weight &weight) {
  TensorValue nibbles = splitNibbles(builder, op.getTensor(1));
  TensorValue codes =
      builder.call(aten::BitwiseXor, {nibbles, builder.getI64IntegerAttr(8)},
                   nibbles.getType());
  return makeForm(builder, weight, codes, op.getTensor(2), op.getTensor(3));
}

static constexpr std::array<OpaqueProduct, 5> kOpaqueProducts = {{
    {aten::Int4Mm, measureTiles, unpackTiles},
    {aten::Int4MmForCPU, measureForCPU, unpackForCPU},
    {aten::Int8Mm, measureScaled<1>, nullptr},
    {"mslk::bf16i4bf16_rowwise", measureRowwise, unpackRowwise},
    {"quanto::qbytes_mm", measureScaled<2>, nullptr},
}};

std::optional<Product> Product::matchOpaque(TorchOp op,
                                            const Provenance &provenance) {
  const auto *known = llvm::find_if(kOpaqueProducts, [&](const auto &entry) {
    return entry.schema == op.getSchema();
  });
  if (known == kOpaqueProducts.end() || !op.getTensor(0) || !op.getTensor(1) ||
      op.getNumResults() != 1)
    return std::nullopt;
  Origin origin;
  for (Value operand : op.getOperands().drop_front())
    origin.join(provenance.get(operand));
  if (!origin.isQuantizedWeight(/*allowArgument=*/true) ||
      !provenance.get(op.getTensor(1)).codes)
    return std::nullopt;

  Product product;
  product.input = op.getTensor(0);
  Weight &weight = product.weight;
  weight.user = op;
  weight.value = op.getTensor(1);
  weight.isOpaque = true;
  weight.unpack = known->unpack;
  bool fits = known->measure(op, weight);
  weight.findObstacle(product.input.getType());
  if (!fits ||
      cast<husk::TensorType>(op.getResult(0).getType()).getElementType() !=
          product.input.getType().getElementType())
    weight.obstacle = Cause::UnusualOperator;
  return product;
}
