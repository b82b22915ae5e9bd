// Spells out the operators that decode a quantized weight out of sight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "LibraryOperators.h"
#include "Patches.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;
using namespace husk;

/// The values of bitsandbytes' two types of 4 bits.
static constexpr std::array<double, 16>
    kNF4 = {-1.0,         -0.696192801, -0.525073051,  -0.394917488,
            -0.284441382, -0.18477343,  -0.0910500363, 0.0,
            0.0795802996, 0.160930201,  0.246112302,   0.337915242,
            0.440709829,  0.562617004,  0.722956836,   1.0},
    kFP4 = {0.0,          0.00520833349, 0.666666687,  1.0,  0.333333343,
            0.5,          0.166666672,   0.25,         0.0,  -0.00520833349,
            -0.666666687, -1.0,          -0.333333343, -0.5, -0.166666672,
            -0.25};

namespace {

/// Each method gives null if an operand is null or does not fit.
struct Speller {
  TensorValue spellScaledProduct();
  TensorValue spellBlocks();
  TensorValue spellNibbles();
  TensorValue spellMatrixProduct();
  TensorValue spellVectorProduct();

  TensorValue makeTable(unsigned position);
  TensorValue lookUp(TensorValue table, TensorValue codes);
  /// `splitRows` of the memory of `packed`, in rows of `width` bytes.
  TensorValue splitBytes(TensorValue packed, int64_t width, bool isHighFirst);
  /// `values` in `shape`, each `block` of them times its own of `scales`.
  TensorValue scale(TensorValue values, TensorValue scales, int64_t block,
                    ArrayRef<int64_t> shape);
  TensorValue multiply(TensorValue input, TensorValue weight, Type element);
  TensorValue combine(StringRef schema, TensorValue lhs, TensorValue rhs) {
    husk::TensorType type = lhs.getType();
    return builder.call(
        schema, {lhs, builder.convert(rhs, type.getElementType())}, type);
  }

  int64_t getSize(unsigned position) {
    return static_cast<int64_t>(getNumber(op, position).value_or(0));
  }
  SmallVector<int64_t> getSizes(unsigned position) {
    return getConstantIntValues(op.getList(position))
        .value_or(SmallVector<int64_t>());
  }

  TorchOp op;
  TorchBuilder builder{op.getLoc(), op};
  husk::TensorType result = cast<husk::TensorType>(op.getResult(0).getType());
};

} // namespace

TensorValue Speller::makeTable(unsigned position) {
  auto is = [&](StringRef name) {
    return op.getArgument(position) ==
           OpFoldResult(builder.getStringAttr(name));
  };
  if (!is("nf4") && !is("fp4"))
    return {};
  SmallVector<Value> entries;
  for (double entry : is("nf4") ? kNF4 : kFP4)
    entries.push_back(builder.scalar(entry, result.getDevice()));
  return builder.callWithList(aten::Stack, entries,
                              builder.getI64IntegerAttr(0),
                              result.getDense(16, builder.getF32Type()));
}

TensorValue Speller::lookUp(TensorValue table, TensorValue codes) {
  if (!table || !codes || table.getType().getRank() != 1)
    return {};
  int64_t count = getNumElements(codes);
  codes = builder.convert(builder.reshape(codes, count), builder.getI32Type());
  return builder.call(aten::IndexSelect,
                      {table, builder.getI64IntegerAttr(0), codes},
                      result.getDense(count, table.getType().getElementType()));
}

TensorValue husk::splitRows(TorchBuilder &builder, TensorValue bytes,
                            bool isHighFirst) {
  husk::TensorType type = bytes.getType();
  int64_t rows = type.getShape()[0], width = type.getShape()[1];
  husk::TensorType half = type.getDense({rows, width}, type.getElementType());
  Value low = builder.call(aten::BitwiseAnd,
                           {bytes, builder.getI64IntegerAttr(15)}, half);
  Value high = builder.call(aten::RightShift,
                            {bytes, builder.getI64IntegerAttr(4)}, half);
  return builder.callWithList(
      aten::Cat, {isHighFirst ? high : low, isHighFirst ? low : high},
      builder.getI64IntegerAttr(1),
      type.getDense({rows, 2 * width}, type.getElementType()));
}

TensorValue Speller::splitBytes(TensorValue packed, int64_t width,
                                bool isHighFirst) {
  Type byte = builder.getIntegerType(8, /*isSigned=*/false);
  int64_t count = getNumElements(packed) *
                  packed.getType().getElementType().getIntOrFloatBitWidth() / 8;
  if (count % width || !packed.getType().isContiguous())
    return {};
  packed = builder.reshape(packed, getNumElements(packed));
  if (packed.getType().getElementType() != byte)
    packed = builder.call(aten::ViewDtype, {packed, TypeAttr::get(byte)},
                          result.getDense(count, byte), /*isView=*/true);
  return splitRows(builder, builder.reshape(packed, {count / width, width}),
                   isHighFirst);
}

TensorValue Speller::scale(TensorValue values, TensorValue scales,
                           int64_t block, ArrayRef<int64_t> shape) {
  int64_t count = llvm::product_of(shape);
  if (!values || !scales || block <= 0 || getNumElements(values) < count ||
      getNumElements(scales) != llvm::divideCeilSigned(count, block))
    return {};
  values = builder.narrow(values, 0, count);
  scales = builder.reshape(scales, {getNumElements(scales), 1});
  if (count % block) {
    scales = builder.expand(scales, {getNumElements(scales), block});
    scales = builder.narrow(builder.reshape(scales, getNumElements(scales)), 0,
                            count);
  } else {
    values = builder.reshape(values, {count / block, block});
  }
  return builder.reshape(builder.arithmetic(aten::Mul, values, scales), shape);
}

TensorValue Speller::multiply(TensorValue input, TensorValue weight,
                              Type element) {
  if (!weight || weight.getType().getRank() != 2 ||
      getWidth(input.getType()) != getShape(weight)[1])
    return {};
  return multiplyRows(builder, builder.convert(input, element),
                      builder.convert(weight, element),
                      /*transposes=*/true);
}

/// _scaled_mm(%a, %b, %sa, %sb)  ->  mm(float(%a), float(%b)) * %sb * %sa
TensorValue Speller::spellScaledProduct() {
  enum Argument : uint8_t {
    Input,
    Codes,
    InputScale,
    Scale,
    Bias,
    ResultScale
  };
  auto isAlong = [&](unsigned position, size_t other) {
    husk::TensorType scale = op.getTensor(position).getType();
    return scale.getElementType().isF32() &&
           (scale.getRank() == 2
                ? scale.getShape()[other] == 1
                : scale.hasStaticShape() && scale.getNumElements() == 1);
  };
  auto isFloat8 = [&](unsigned position) {
    Type element = op.getTensor(position).getType().getElementType();
    return element.isFloat() && element.getIntOrFloatBitWidth() == 8;
  };
  if (op.getArgument(ResultScale) || !isFloat8(Input) || !isFloat8(Codes) ||
      !isAlong(InputScale, 1) || !isAlong(Scale, 0))
    return {};

  // Both types hold every float of 8 bits, and the narrower has tensor cores.
  Type element = result.getElementType().isBF16() && isGPU(result.getDevice())
                     ? result.getElementType()
                     : builder.getF32Type();
  TensorValue input = builder.convert(op.getTensor(Input), element);
  TensorValue product = builder.call(
      aten::Mm, {input, builder.convert(op.getTensor(Codes), element)},
      result.getDense(result.getShape(), element));
  product = builder.convert(product, builder.getF32Type());
  for (unsigned scale : {Scale, InputScale})
    product = combine(aten::Mul, product, op.getTensor(scale));
  return op.getTensor(Bias) ? combine(aten::Add, product, op.getTensor(Bias))
                            : product;
}

TensorValue Speller::spellBlocks() {
  enum Argument : uint8_t { Codes, Scales, Table, Block };
  return scale(lookUp(op.getTensor(Table), op.getTensor(Codes)),
               op.getTensor(Scales), getSize(Block), result.getShape());
}

TensorValue Speller::spellNibbles() {
  enum Argument : uint8_t { Codes, Scales, Block, Kind };
  TensorValue table = makeTable(Kind);
  return scale(
      lookUp(table, splitBytes(op.getTensor(Codes), 1, /*isHighFirst=*/true)),
      op.getTensor(Scales), getSize(Block), result.getShape());
}

TensorValue Speller::spellMatrixProduct() {
  enum Argument : uint8_t {
    Input,
    Codes,
    Shape,
    Scales,
    Block,
    Kind,
    Bias,
    ScaleCodes,
    ScaleTable,
    ScaleOffset
  };
  constexpr int64_t kScalesInBlock = 256;
  TensorValue scales = op.getTensor(Scales), table = makeTable(Kind);
  if (TensorValue codes = op.getTensor(ScaleCodes)) {
    scales = scale(lookUp(op.getTensor(ScaleTable), codes), scales,
                   kScalesInBlock, getNumElements(codes));
    if (!scales || !op.getTensor(ScaleOffset))
      return {};
    scales = builder.arithmetic(aten::Add, scales, op.getTensor(ScaleOffset));
  }
  TensorValue values =
      lookUp(table, splitBytes(op.getTensor(Codes), 1, /*isHighFirst=*/true));
  TensorValue product =
      multiply(op.getTensor(Input),
               scale(values, scales, getSize(Block), getSizes(Shape)),
               result.getElementType());
  return product && op.getTensor(Bias)
             ? combine(aten::Add, product, op.getTensor(Bias))
             : product;
}

/// On the CPU the weight has been rearranged: 32 bytes have two columns of 32
/// rows, and the scales are transposed. That kernel computes in bfloat16.
TensorValue Speller::spellVectorProduct() {
  enum Argument : uint8_t { Input, Codes, Shape, Scales, Table, Block };
  constexpr int64_t kRows = 32;
  SmallVector<int64_t> shape = getSizes(Shape);
  TensorValue scales = op.getTensor(Scales);
  bool isRearranged = result.getDevice() == "cpu";
  TensorValue codes =
      splitBytes(op.getTensor(Codes), isRearranged ? kRows : 1, !isRearranged);
  if (!codes || shape.size() != 2 ||
      getNumElements(codes) != shape[0] * shape[1])
    return {};
  if (isRearranged) {
    if (scales.getType().getRank() != 2 || shape[0] % kRows || shape[1] % 2)
      return {};
    scales = builder.transpose(scales);
    codes = builder.call(
        aten::Permute,
        {builder.reshape(codes, {shape[0] / kRows, shape[1] / 2, kRows, 2}),
         builder.getI64ArrayAttr({0, 2, 1, 3})},
        codes.getType().getView({shape[0] / kRows, kRows, shape[1] / 2, 2}),
        /*isView=*/true);
  }
  return multiply(
      op.getTensor(Input),
      scale(lookUp(op.getTensor(Table), codes), scales, getSize(Block), shape),
      isRearranged ? builder.getBF16Type() : result.getElementType());
}

namespace {
struct LibraryOperator {
  StringRef schema;
  /// The position of the codes. An input comes before them.
  unsigned codes;
  TensorValue (Speller::*spell)();
};
} // namespace

static constexpr std::array<LibraryOperator, 5> kOperators = {{
    {aten::ScaledMm, 1, &Speller::spellScaledProduct},
    {"bitsandbytes::dequantize_blockwise", 0, &Speller::spellBlocks},
    {"bitsandbytes::dequantize_4bit", 0, &Speller::spellNibbles},
    {"bitsandbytes::gemm_4bit", 1, &Speller::spellMatrixProduct},
    {"bitsandbytes::gemv_4bit", 1, &Speller::spellVectorProduct},
}};

TensorValue husk::spellOut(TorchOp op, const Provenance &provenance) {
  const auto *known = llvm::find_if(kOperators, [&](const auto &own) {
    return own.schema == op.getSchema();
  });
  if (known == kOperators.end() || op.getGrad() || op.getRaw() ||
      op.getNumResults() != 1 || !op.getTensor(0) ||
      !op.getTensor(known->codes) ||
      !provenance.get(op.getTensor(known->codes))
           .isQuantizedWeight(/*allowArgument=*/true))
    return {};
  Speller speller{op};
  auto isStatic = [](Type type) {
    auto tensor = dyn_cast<husk::TensorType>(type);
    return tensor && tensor.hasStaticShape();
  };
  if (!isActivationType(speller.result.getElementType()) ||
      (op.getSchema() != aten::ScaledMm &&
       !llvm::all_of(op.getOperands().drop_front(known->codes).getTypes(),
                     isStatic)))
    return {};
  TensorValue spelled = (speller.*known->spell)();
  return spelled
             ? speller.builder.convert(spelled, speller.result.getElementType())
             : spelled;
}
