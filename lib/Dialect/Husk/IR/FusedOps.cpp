// Verifiers of packed weights, of their products and of attention.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Verification.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/FunctionInterfaces.h"

using namespace mlir;
using namespace husk;

void PackOp::getEffects(
    SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  // Like a guard, it can make the program stop.
  if (getObstacle())
    effects.emplace_back(MemoryEffects::Write::get());
}

std::optional<std::pair<Term, Term>> PackOp::parsePlane(StringRef name) {
  auto find = [](StringRef word) {
    for (Plane plane : kPlanes)
      if (word == StringRef(kPlaneNames[plane]))
        return toTerm(plane);
    return Term::Whole;
  };
  auto [first, second] = name.split('.');
  Term outer = find(first),
       inner = second == "codes" ? Term::Codes : find(second);
  if (outer == Term::Whole || (name.contains('.') && inner == Term::Whole))
    return std::nullopt;
  return name.contains('.') ? std::pair(outer, inner)
                            : std::pair(Term::Whole, outer);
}

LogicalResult PackOp::verify() {
  if (getLayout() &&
      getSparse() != (getLayoutAttr().getValue().coding == Coding::Sparse))
    return emitOpError("has a sparse layout exactly if it is sparse");
  if (getObstacle() && (getLayout() || !use_empty()))
    return emitOpError("has an obstacle, so it can have no layout and no use");
  llvm::SmallDenseSet<StringRef> seen;
  for (StringRef name : getPlanes().getAsValueRange<StringAttr>())
    if (!parsePlane(name) || !seen.insert(name).second)
      return emitOpError("may list each of \"scale\", \"zero\" and \"offset\" "
                         "once, but lists ")
             << getPlanes();
  return success();
}

LogicalResult PackOp::verifySymbolUses(SymbolTableCollection &symbols) {
  auto recipe = cast_if_present<FunctionOpInterface>(
      lookupOrComplain<FunctionOpInterface>(*this, symbols, getRecipeAttr(),
                                            "a function"));
  if (!recipe ||
      (getUnfused() && !lookupOrComplain<FunctionOpInterface>(
                           *this, symbols, getUnfusedAttr(), "a function")))
    return failure();
  if (TypeRange(recipe.getArgumentTypes()) != getSources().getTypes())
    return emitOpError("has sources that its recipe does not take");
  if (recipe.getNumResults() != getPlanes().size() + 1)
    return emitOpError("needs a recipe that returns the codes and ")
           << getPlanes().size() << " planes";
  int64_t size = getType().getRows() * getType().getColumns();
  for (Type type : recipe.getResultTypes()) {
    auto tensor = dyn_cast<husk::TensorType>(type);
    if (!tensor || !tensor.hasStaticShape() || tensor.getNumElements() != size)
      return emitOpError("needs tensors of ")
             << size << " elements from its recipe, but gets " << type;
  }
  return success();
}

/// Checks that the result of `op` is contiguous, with this shape and type, and
/// that all is on the weight's device.
static LogicalResult verifyResult(Operation *op, ArrayRef<int64_t> shape,
                                  Type element) {
  auto type = cast<husk::TensorType>(op->getResult(0).getType());
  StringRef device = cast<PackedType>(op->getOperand(1).getType()).getDevice();
  if (failed(verifyCompatibleShape(shape, type.getShape())) ||
      type != husk::TensorType::get(type.getShape(), element, device))
    return op->emitOpError("must give ")
           << husk::TensorType::get(shape, element, device) << ", not " << type;
  for (Type operand : op->getOperandTypes())
    if (auto tensor = dyn_cast<husk::TensorType>(operand);
        tensor && tensor.getDevice() != device)
      return op->emitOpError("has its weight on ")
             << device << ", but an operand on " << tensor.getDevice();
  return success();
}

LogicalResult DequantRowsOp::verify() {
  husk::TensorType indices = getIndices().getType();
  if (auto pack = getWeight().getDefiningOp<PackOp>(); pack && pack.getSparse())
    return emitOpError("takes no sparse weight");
  if (!indices.getElementType().isSignlessInteger(64))
    return emitOpError("takes i64 indices, not ") << indices.getElementType();
  Type element = getType().getElementType();
  if (!isActivationType(element))
    return emitOpError("gives f32, bf16 or f16, not ") << element;
  SmallVector<int64_t> shape(indices.getShape());
  shape.push_back(getWeight().getType().getColumns());
  return verifyResult(*this, shape, element);
}

LogicalResult DequantMatmulOp::verify() {
  husk::TensorType input = getInput().getType();
  PackedType weight = getWeight().getType();
  Type element = input.getElementType();
  if (element.isSignlessInteger(8)) {
    auto pack = getWeight().getDefiningOp<PackOp>();
    if (getBias() || (pack && !pack.getPlanes().empty()))
      return emitOpError("takes neither a bias nor planes with an i8 input");
    element = IntegerType::get(getContext(), 32);
  } else if (!isActivationType(element)) {
    return emitOpError("takes f32, bf16, f16 or i8 activations, not ")
           << element;
  }
  if (auto pack = getWeight().getDefiningOp<PackOp>();
      pack && pack.getSparse() &&
      (getBias() || getActivation() || getTransposed() || element.isInteger()))
    return emitOpError(
        "has a sparse weight, and so takes floats and nothing else");
  int64_t inputs = weight.getColumns(), outputs = weight.getRows();
  if (getTransposed()) {
    if (getBias() || getActivation() || element.isInteger())
      return emitOpError("is transposed, and so takes floats, and neither a "
                         "bias nor an activation");
    std::swap(inputs, outputs);
  }
  if (input.getRank() == 0 ||
      failed(verifyCompatibleDims({input.getShape().back(), inputs})))
    return emitOpError("needs an input whose last size is ")
           << inputs << ", but has " << input;

  SmallVector<int64_t> shape(input.getShape());
  shape.back() = outputs;
  if (failed(verifyResult(*this, shape, element)))
    return failure();
  bool hasEpilogue = input.getDevice() == "cpu" && !element.isInteger();
  if (getActivation() && !hasEpilogue)
    return emitOpError("takes an activation only for floats on the CPU");
  if (TensorValue bias = getBias();
      bias && !(hasEpilogue && bias.getType() == getType()))
    if (bias.getType().getElementType() != element ||
        bias.getType().getShape() != ArrayRef(weight.getRows()))
      return emitOpError("needs a bias of ")
             << weight.getRows() << " x " << element << ", but has "
             << bias.getType();
  return success();
}

LogicalResult husk::verifyRouting(Operation *op, TensorType input,
                                  TensorType ends) {
  if (input.getRank() != 2 || !isActivationType(input.getElementType()))
    return op->emitOpError("routes a matrix of f32, bf16 or f16, not ")
           << input;
  if (ends.getRank() != 1 || ends.getShape()[0] <= 0 ||
      !ends.getElementType().isSignlessInteger(32) ||
      ends.getDevice() != input.getDevice())
    return op->emitOpError("needs a known number of i32 ends on ")
           << input.getDevice() << ", but has " << ends;
  return success();
}

LogicalResult RoutedMatmulOp::verify() {
  husk::TensorType input = getInput().getType();
  PackedType weight = getWeight().getType();
  if (auto pack = getWeight().getDefiningOp<PackOp>(); pack && pack.getSparse())
    return emitOpError("takes no sparse weight");
  if (failed(verifyRouting(*this, input, getEnds().getType())))
    return failure();
  int64_t matrices = getEnds().getType().getShape()[0],
          rows = getType().getRank() ? getMatrixRows() : 0;
  if (rows <= 0 ||
      weight.getRows() != matrices * ceilDiv(rows, kRowMultiple) * kRowMultiple)
    return emitOpError("needs ")
           << matrices
           << " matrices of equally many rows, each padded to a multiple of "
           << kRowMultiple << ", but has " << weight.getRows() << " rows";
  if (!getTransposed() && input.getShape()[1] != weight.getColumns())
    return emitOpError("needs an input whose last size is ")
           << weight.getColumns() << ", but has " << input;
  return verifyResult(
      *this,
      {input.getShape()[0], getTransposed() ? weight.getColumns() : rows},
      input.getElementType());
}

static bool mayBeEqual(int64_t a, int64_t b) {
  return succeeded(verifyCompatibleDims({a, b}));
}

static const char *findFaultOfTypes(husk::TensorType type,
                                    husk::TensorType keys,
                                    husk::TensorType values, Value mask) {
  using enum AttentionOp::Dim;
  auto getType = [](Value tensor) {
    return cast<husk::TensorType>(tensor.getType());
  };
  for (husk::TensorType other : {type, keys, values})
    if (other.getRank() != 4 || !other.getElementType().isFloat() ||
        other.getElementType() != type.getElementType() ||
        other.getDevice() != type.getDevice())
      return "a query, keys and values of rank 4, with one float type and one "
             "device";
  ArrayRef<int64_t> own = type.getShape(), shared = keys.getShape();
  if (!mayBeEqual(own[Batch], shared[Batch]) ||
      !mayBeEqual(own[Width], shared[Width]) ||
      failed(verifyCompatibleShape(shared.drop_back(),
                                   values.getShape().drop_back())))
    return "keys with the query's batch and width, and a value for each";
  if (own[Heads] <= 0 || shared[Heads] <= 0 || own[Heads] % shared[Heads])
    return "a known number of heads, which is a multiple of that of the keys";
  if (!mask)
    return nullptr;
  Type element = getType(mask).getElementType();
  if (!element.isFloat() && !element.isInteger(1))
    return "a mask of floats or of i1";
  std::array scores = {own[Batch], own[Heads], own[Rows], shared[Rows]};
  bool fits = getType(mask).getRank() <= 4;
  for (auto [size, wanted] : llvm::zip(llvm::reverse(getType(mask).getShape()),
                                       llvm::reverse(scores)))
    fits &= size == 1 || mayBeEqual(size, wanted);
  return fits ? nullptr : "a mask that can be broadcast to the scores";
}

const char *AttentionOp::findFault(Value query, Value keys, Value values,
                                   Value mask) {
  return findFaultOfTypes(cast<TensorValue>(query).getType(),
                          cast<TensorValue>(keys).getType(),
                          cast<TensorValue>(values).getType(), mask);
}

bool AttentionOp::suitsCPUKernels(husk::TensorType query,
                                  husk::TensorType result, Value mask) {
  constexpr int64_t kMaxWidth = 256, kMaxLanes = 16;
  int64_t width = getWidth(query);
  auto own = cast_if_present<TensorValue>(mask);
  return query.getDevice() == "cpu" &&
         isActivationType(query.getElementType()) && width > 0 &&
         width <= kMaxWidth && width % kMaxLanes == 0 &&
         getWidth(result) == width && findDimOrder(result) &&
         (!own || (own.getType().getRank() > 0 &&
                   (own.getType().getElementType().isInteger(1) ||
                    own.getType().getElementType() == query.getElementType())));
}

bool AttentionOp::needsKernel() {
  return getCausal() || getSlots() || !getScales().empty() ||
         (getMask() && getMask().getType().getElementType().isInteger(1) &&
          getType().getDevice() == "cpu");
}

/// The type of the keys or the values of `op` as it sees them. Null if they do
/// not go with its slots and their `scales`.
static husk::TensorType findSeenType(AttentionOp op, husk::TensorType stored,
                                     Value scales) {
  if (stored.getRank() != 4)
    return stored;
  SmallVector<int64_t> shape(stored.getShape()), column = shape;
  column.back() = 1;
  Builder b(op);
  auto has = [&](Value tensor, ArrayRef<int64_t> sizes, Type element) {
    auto type = cast<husk::TensorType>(tensor.getType());
    return type.getDense(type.getShape(), type.getElementType()) ==
           stored.getDense(sizes, element);
  };
  if (scales && !(stored.getElementType().isSignlessInteger(8) &&
                  has(scales, column, b.getF32Type())))
    return {};
  if (TensorValue slots = op.getSlots()) {
    if (shape[0] <= 0 ||
        !has(slots, getShape(op.getQuery()).take_front(), b.getI64Type()))
      return {};
    shape[0] = getShape(slots)[0];
  }
  return stored.getDense(shape,
                         (scales ? op.getType() : stored).getElementType());
}

std::optional<double> AttentionOp::findFixedScale() {
  APFloat given(0.0);
  if (!getScale())
    return 1 / std::sqrt(getWidth(getQuery().getType()));
  if (matchPattern(getScale(), m_ConstantFloat(&given)))
    return given.convertToDouble();
  return std::nullopt;
}

LogicalResult AttentionOp::verify() {
  bool hasScales = !getScales().empty();
  if (hasScales && getScales().size() != 2)
    return emitOpError("needs scales for both the keys and the values");
  husk::TensorType keys = findSeenType(*this, getKeys().getType(),
                                       hasScales ? getScales()[0] : Value()),
                   values = findSeenType(*this, getValues().getType(),
                                         hasScales ? getScales()[1] : Value());
  if (!keys || !values ||
      (getSlots() && getShape(getKeys())[0] != getShape(getValues())[0]))
    return emitOpError("needs an i64 slot for each row of the batch, and i8 "
                       "beside its f32 scales");
  if (const char *fault =
          findFaultOfTypes(getQuery().getType(), keys, values, getMask()))
    return emitOpError("needs ") << fault;
  if (needsKernel() &&
      !(findFixedScale() &&
        suitsCPUKernels(getQuery().getType(), getType(), getMask())))
    return emitOpError("has no kernel, and so can't be causal or take slots, "
                       "scales or on the CPU a mask of i1");
  husk::TensorType query = getQuery().getType();
  SmallVector<int64_t> shape(query.getShape());
  shape[Width] = getWidth(getValues().getType());
  if (failed(verifyCompatibleShape(shape, getType().getShape())) ||
      getType().getElementType() != query.getElementType())
    return emitOpError("must give ")
           << query.getDense(shape, query.getElementType()) << ", not "
           << getType();
  return success();
}
