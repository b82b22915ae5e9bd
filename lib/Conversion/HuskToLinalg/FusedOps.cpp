// Converts Husk's own fused ops, in the plainest way.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Call.h"
#include "husk/Dialect/Husk/IR/Formulas.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Transforms/DialectConversion.h"

using namespace mlir;
using namespace husk;

static Value toFloats(LinalgBuilder &b, Value tensor) {
  return b.convertAll(tensor, getElementTypeOrSelf(tensor), b.getF32Type());
}

static Value convertOp(LinalgBuilder &b, DequantMatmulOp op,
                       DequantMatmulOp::Adaptor own) {
  Type input = op.getInput().getType().getElementType();
  Type result = op.getType().getElementType(), type = getComputeType(result);
  Value weight = b.convertAll(own.getWeight(), b.getF32Type(), type);
  Value lhs = b.convertAll(own.getInput(), input, type);
  Value sums = buildMatmul(
      b, lhs, op.getTransposed() ? weight : b.permute(weight, {1, 0}));
  if (own.getBias())
    sums = b.apply<arith::AddFOp>(sums, toFloats(b, own.getBias()));
  if (std::optional<Activation> activation = op.getActivation())
    sums = b.map(type, sums, [&](ValueRange x) {
      return buildActivation(b, *activation, x[0]);
    });
  return b.convertAll(sums, type, result);
}

/// `weight` has a matrix for each of `ends`, in equally many rows.
static Value multiplyGroups(LinalgBuilder &b, Value input, Value weight,
                            Value ends, int64_t outputs, bool isTransposed) {
  auto getLength = [](Value tensor) {
    return cast<ShapedType>(tensor.getType()).getDimSize(0);
  };
  int64_t matrices = getLength(ends);
  OpFoldResult rows = b.getSizes(input)[0];
  using Subscripts = ArrayRef<ArrayRef<AffineExpr>>;
  AffineExpr row, output, column;
  bindDims(b.getContext(), row, output, column);
  // Going through the groups, a row's own is the first that ends after it.
  Value groups = b.loop(
      ends, b.fill({rows}, b.index(matrices)),
      AffineMap::inferFromExprList(Subscripts{{output}, {row}}, b.getContext()),
      [&](ValueRange x) -> Value {
        SmallVector<Value> at = b.getPositions(2);
        Value isAfter = arith::CmpIOp::create(
            b, arith::CmpIPredicate::sgt,
            arith::IndexCastOp::create(b, b.getIndexType(), x[0]), at[0]);
        return arith::SelectOp::create(
            b, isAfter, arith::MinSIOp::create(b, at[1], x[1]), x[1]);
      });
  return b.loop(
      {toFloats(b, input), groups},
      b.fill({rows, b.getIndexAttr(outputs)}, b.constant(b.getF32Type(), 0)),
      AffineMap::inferFromExprList(
          Subscripts{{row, column}, {row}, {row, output}}, b.getContext()),
      [&](ValueRange x) -> Value {
        SmallVector<Value> at = b.getPositions(3);
        Value group = arith::MinSIOp::create(b, x[1], b.index(matrices - 1));
        Value top = arith::MulIOp::create(
            b, group, b.index(getLength(weight) / matrices));
        Value element = tensor::ExtractOp::create(
            b, weight,
            ValueRange{arith::AddIOp::create(b, top, at[1 + isTransposed]),
                       at[2 - isTransposed]});
        return arith::SelectOp::create(
            b, arith::CmpIOp::create(b, arith::CmpIPredicate::eq, group, x[1]),
            arith::AddFOp::create(b, x[2],
                                  arith::MulFOp::create(b, x[0], element)),
            x[2]);
      });
}

static Value convertOp(LinalgBuilder &b, RoutedMatmulOp op,
                       RoutedMatmulOp::Adaptor own) {
  return b.convertAll(multiplyGroups(b, own.getInput(), own.getWeight(),
                                     own.getEnds(), getWidth(op.getType()),
                                     op.getTransposed()),
                      b.getF32Type(), op.getType().getElementType());
}

static Value convertOp(LinalgBuilder &b, DequantRowsOp op,
                       DequantRowsOp::Adaptor own) {
  return b.convertAll(
      buildLookup(b, own.getWeight(), 0, own.getIndices(), /*wraps=*/true),
      b.getF32Type(), op.getType().getElementType());
}

static Value convertOp(LinalgBuilder &b, DecodeOp op, DecodeOp::Adaptor own) {
  Type f32 = b.getF32Type();
  Sizes sizes = {b.getIndexAttr(op.getNumMatrices() * op.getSize(0)),
                 b.getIndexAttr(op.getSize(1))};
  Value weight = b.generate(sizes, f32, {}, [&](ValueRange) {
    Block &body = op.getBody().front();
    IRMapping scalars;
    scalars.map(body.getArguments(), b.getPositions(2));
    scalars.map(body.getArguments().drop_front(2), own.getTensors());
    for (Operation &inner : body.without_terminator()) {
      if (auto position = dyn_cast<PositionOp>(inner))
        scalars.map(inner.getResult(0),
                    b.checkIndex(scalars.lookup(Value(position.getValue())),
                                 position.getSizeAttr(), /*wraps=*/false));
      else
        b.clone(inner, scalars);
    }
    return scalars.lookup(body.back().getOperand(0));
  });
  Value result =
      op.isLookup()  ? buildLookup(b, weight, 0, own.getInput(), /*wraps=*/true)
      : op.getEnds() ? multiplyGroups(b, own.getInput(), weight, own.getEnds(),
                                      op.getSize(0), /*isTransposed=*/false)
                     : buildMatmul(b, toFloats(b, own.getInput()),
                                   b.permute(weight, {1, 0}));
  return b.convertAll(result, f32, op.getType().getElementType());
}

static Value convertOp(LinalgBuilder &b, AttentionOp op,
                       AttentionOp::Adaptor own) {
  Type result = op.getType().getElementType(), type = getComputeType(result);
  auto read = [&](Value stored, size_t number) {
    stored = b.convertAll(stored, getElementTypeOrSelf(stored), type);
    if (!own.getScales().empty())
      stored = b.apply<arith::MulFOp>(stored, own.getScales()[number]);
    return own.getSlots()
               ? buildLookup(b, stored, 0, own.getSlots(), /*wraps=*/false)
               : stored;
  };
  Attention attention{b.convertAll(own.getQuery(), result, type),
                      read(own.getKeys(), 0),
                      read(own.getValues(), 1),
                      own.getMask(),
                      own.getScale() ? convertFloats(b, own.getScale(), type)
                                     : Value(),
                      op.getCausal()};
  return b.convertAll(attention.build(b), type, result);
}

/// The elements of `input` that `view` shows from `offset` on.
static Value readView(LinalgBuilder &b, Value input, husk::TensorType view,
                      int64_t offset) {
  int64_t count = cast<ShapedType>(input.getType()).getNumElements();
  Value flat = b.reshape(input, {b.getIndexAttr(count)});
  return b.generate(
      getAsIndexOpFoldResult(b.getContext(), view.getShape()),
      view.getElementType(), {}, [&](ValueRange) -> Value {
        Value at = b.index(offset);
        for (auto [position, stride] :
             llvm::zip(b.getPositions(view.getRank()), view.computeStrides()))
          at = arith::AddIOp::create(
              b, at, arith::MulIOp::create(b, position, b.index(stride)));
        return tensor::ExtractOp::create(b, flat, at);
      });
}

/// What an op in the body of a map computes, for all rows at once.
static Value convertRowOp(LinalgBuilder &b, Operation *op, Sizes sizes,
                          ArrayRef<Value> operands) {
  Type type = op->getResult(0).getType(), element = getElementTypeOrSelf(type);
  auto row = dyn_cast<VectorType>(type);
  sizes.back() = b.getIndexAttr(row ? row.getNumElements() : 1);
  if (auto reduction = dyn_cast<vector::ReductionOp>(op))
    return b.reduce(reduction.getKind() == vector::CombiningKind::ADD
                        ? arith::AtomicRMWKind::addf
                        : arith::AtomicRMWKind::maximumf,
                    operands[0], std::ssize(sizes) - 1);
  if (auto insert = dyn_cast<vector::InsertStridedSliceOp>(op)) {
    Sizes offsets(sizes.size(), b.getIndexAttr(0)),
        steps(sizes.size(), b.getIndexAttr(1));
    offsets.back() =
        b.getIndexAttr(cast<IntegerAttr>(insert.getOffsets()[0]).getInt());
    return tensor::InsertSliceOp::create(b, operands[0], operands[1], offsets,
                                         b.getSizes(operands[0]), steps);
  }
  return b.generate(sizes, element, operands, [&](ValueRange x) -> Value {
    if (isa<vector::BroadcastOp>(op))
      return x[0];
    if (auto constant = dyn_cast<arith::ConstantOp>(op); constant && row)
      return arith::ConstantOp::create(
          b, cast<SplatElementsAttr>(constant.getValue())
                 .getSplatValue<TypedAttr>());
    return b
        .create(b.getLoc(), op->getName().getIdentifier(), x.drop_back(),
                element, op->getAttrs())
        ->getResult(0);
  });
}

static Value convertOp(LinalgBuilder &b, MapOp op, MapOp::Adaptor own) {
  SmallVector<Value> views(own.getInputs());
  SmallVector<Sizes> leading = {
      Sizes(op.getType().getRank() - 1, b.getIndexAttr(1))};
  for (auto [number, view] : llvm::enumerate(views)) {
    if (int64_t offset = op.getOffsets()[number]; offset >= 0)
      view = readView(b, view, op.getView(number), offset);
    leading.emplace_back(
        ArrayRef(b.getSizes(view)).drop_back(getRank(view) > 0));
  }
  Sizes sizes = b.broadcast(leading);
  for (auto [size, known] : llvm::zip(sizes, op.getType().getShape()))
    size = ShapedType::isStatic(known) ? b.getIndexAttr(known) : size;

  // Each value of the body becomes a tensor with all of the result's rows.
  IRMapping tensors;
  sizes.emplace_back();
  for (auto [number, view] : llvm::enumerate(views)) {
    sizes.back() = b.getIndexAttr(getWidth(op.getView(number)));
    tensors.map(op.getBody().getArgument(number),
                b.generate(sizes, getElementTypeOrSelf(view), view,
                           [](ValueRange x) { return x[0]; }));
  }
  for (Operation &inner : op.getBody().front().without_terminator())
    tensors.map(
        inner.getResult(0),
        convertRowOp(b, &inner, sizes,
                     llvm::map_to_vector(inner.getOperands(), [&](Value row) {
                       return tensors.lookup(row);
                     })));
  return tensors.lookup(op.getYielded());
}

namespace {

template <typename Op>
struct ConvertFusedOp final : OpConversionPattern<Op> {
  using OpConversionPattern<Op>::OpConversionPattern;
  LogicalResult
  matchAndRewrite(Op op, typename Op::Adaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    LinalgBuilder b(op.getLoc(), rewriter);
    rewriter.replaceOp(
        op, b.castTo(convertOp(b, op, adaptor),
                     this->getTypeConverter()->convertType(op.getType())));
    return success();
  }
};

/// pack @recipe(%q, %s)  ->  (codes - zero) * scale + offset, of call
/// @recipe(%q, %s)
struct ConvertPack final : OpConversionPattern<PackOp> {
  ConvertPack(const TypeConverter &converter, ModuleOp module)
      : OpConversionPattern(converter, module.getContext()) {
    // The types are taken now, while they still have their signedness.
    for (func::FuncOp function : module.getOps<func::FuncOp>())
      recipes[function.getSymNameAttr()] = function.getFunctionType();
  }

  LogicalResult
  matchAndRewrite(PackOp op, OpAdaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    LinalgBuilder b(op.getLoc(), rewriter);
    ArrayRef<Type> types =
        recipes.lookup(op.getRecipeAttr().getAttr()).getResults();
    SmallVector<Type> converted;
    if (failed(getTypeConverter()->convertTypes(types, converted)))
      return rewriter.notifyMatchFailure(op,
                                         "its recipe gives an unknown type");
    auto call = func::CallOp::create(b, op.getRecipe(), converted,
                                     adaptor.getSources());
    auto getTerm = [&](size_t number) {
      Type element = cast<husk::TensorType>(types[number]).getElementType();
      return b.reshape(
          b.convertAll(call.getResult(number), element, b.getF32Type()),
          {b.getIndexAttr(op.getType().getRows()),
           b.getIndexAttr(op.getType().getColumns())});
    };
    auto getPlane = [&](Plane plane) {
      const Attribute *found =
          llvm::find(op.getPlanes(), b.getStringAttr(kPlaneNames[plane]));
      return found == op.getPlanes().end()
                 ? Value()
                 : getTerm(1 + (found - op.getPlanes().begin()));
    };
    Value weight = getTerm(0);
    if (Value zero = getPlane(Zero))
      weight = b.apply<arith::SubFOp>(weight, zero);
    if (Value scale = getPlane(Scale))
      weight = b.apply<arith::MulFOp>(weight, scale);
    if (Value offset = getPlane(Offset))
      weight = b.apply<arith::AddFOp>(weight, offset);
    rewriter.replaceOp(op, weight);
    return success();
  }

  DenseMap<StringAttr, FunctionType> recipes;
};

} // namespace

void husk::populateFusedOpPatterns(const TypeConverter &converter,
                                   ModuleOp module,
                                   RewritePatternSet &patterns) {
  patterns.add<ConvertFusedOp<AttentionOp>, ConvertFusedOp<DecodeOp>,
               ConvertFusedOp<DequantMatmulOp>, ConvertFusedOp<DequantRowsOp>,
               ConvertFusedOp<MapOp>, ConvertFusedOp<RoutedMatmulOp>>(
      converter, module.getContext());
  patterns.add<ConvertPack>(converter, module);
}
