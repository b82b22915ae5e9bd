// Writes the scalar ops that compute one element of a tensor.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "ElementFinder.h"
#include "husk/Dialect/Husk/IR/Elements.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

using namespace mlir;
using namespace husk;

using enum Meaning;

/// This bounds the size of a kernel, and the time to find it.
static constexpr size_t kMaxSteps = 8192;

bool ElementFinder::isSmall(Value tensor, int64_t share) const {
  return getNumElements(tensor) * share <= weight.getNumElements();
}

Value ElementFinder::load(Value tensor, const Indices &at) {
  auto type = cast<husk::TensorType>(tensor.getType());
  Value original = originals.lookup(tensor);
  if (!original || !DecodeOp::getBodyType(type) ||
      type.getDevice() != weight.getDevice())
    return {};
  Block &body = *b.getBlock();
  if (tensors.insert(original))
    body.addArgument(DecodeOp::getBodyType(type), original.getLoc());
  Value argument = body.getArguments().take_back(
      tensors.size())[llvm::find(tensors, original) - tensors.begin()];
  return tensor::ExtractOp::create(
      b, argument, llvm::map_to_vector(at, [&](const Index &index) {
        return indices.build(index);
      }));
}

unsigned ElementFinder::getFlaws(Value scalar) {
  using namespace math;
  Operation *op = scalar.getDefiningOp();
  if (!op || flaws.contains(scalar))
    return flaws.lookup(scalar);
  unsigned all = DecodeOp::takes(op) ? 0 : Refused;
  if (isa<MathDialect>(op->getDialect()) &&
      !isa<AbsFOp, AbsIOp, CopySignOp, SqrtOp, RoundEvenOp, CeilOp, TruncOp,
           FloorOp>(op))
    all |= Inexact;
  for (Value operand : op->getOperands())
    all |= getFlaws(operand);
  return flaws[scalar] = all;
}

Value ElementFinder::find(Value tensor, const Indices &at) {
  SmallVector<void *> key = {tensor.getAsOpaquePointer()};
  for (const Index &index : at)
    key.push_back(indices.build(index).getAsOpaquePointer());
  if (auto known = elements.find(key); known != elements.end())
    return known->second;

  auto op = tensor.getDefiningOp<TorchOp>();
  Value element;
  // A table has far fewer entries than there are lookups.
  if (!op || (isInTable && op.getAliases().empty() && isSmall(tensor, 8)))
    element = load(tensor, at);
  if (op && !element) {
    Culprit earlier = std::exchange(culprit, {});
    Location outer = b.getLoc();
    b.setLoc(op.getLoc());
    element = elements.size() < kMaxSteps ? compute(op, tensor, at) : Value();
    b.setLoc(outer);
    // PyTorch computes what a kernel can't, if that is far less than the
    // weight.
    if (!element || getFlaws(element) & Refused)
      element = isSmall(tensor, 4) ? load(tensor, at) : Value();
    culprit = element || earlier.schema ? earlier
              : culprit.schema          ? culprit
                                        : Culprit::of(op);
  }
  return elements[key] = element;
}

Value ElementFinder::findAs(Value tensor, const Indices &at, Type element) {
  Value own = find(tensor, at);
  return own ? convertElement(b, own, getElementType(tensor), element) : own;
}

Value ElementFinder::findBroadcast(Value tensor, ArrayRef<Index> at) {
  Indices own(at.take_back(getShape(tensor).size()));
  for (auto [index, size] : llvm::zip(own, getShape(tensor)))
    index = size == 1 ? Index() : index;
  return find(tensor, own);
}

Value ElementFinder::toInteger(const Index &index) {
  Value integer =
      arith::IndexCastUIOp::create(b, b.getI64Type(), indices.build(index));
  counters[integer] = index;
  return integer;
}

/// What `op` gives, if it is arithmetic on a counter that leaves one.
std::optional<husk::Index>
ElementFinder::foldIndex(TorchOp op, function_ref<Value(Value)> get) {
  constexpr int64_t kMax = DecodeOp::kMaxElements;
  auto counter =
      op.getTensor(0) ? counters.find(get(op.getTensor(0))) : counters.end();
  int64_t number = getInteger(op, 1).value_or(0);
  if (counter == counters.end() || number <= 0 || number > kMax ||
      !getElementType(op.getResult(0)).isSignlessInteger(64))
    return std::nullopt;
  Index index = counter->second;
  if (roundsDown(op))
    return indices.divide(index, number);
  if (op.getMeaning() == Remainder)
    return indices.wrap(index, number);
  if (op.getMeaning() == Meaning::Mul &&
      index.getRange().second * number <= kMax)
    return index * number;
  return std::nullopt;
}

/// Whether a last bit of an operand of `op` can decide all of its result.
static bool hasJumps(TorchOp op) {
  Meaning meaning = op.getMeaning();
  return !getElementType(op.getResult(0)).isFloat() || dividesWholly(op) ||
         (meaning >= Round && meaning <= Floor) || meaning == Sign ||
         meaning == Bitcast;
}

Value ElementFinder::throughArithmetic(TorchOp op, const Indices &at) {
  llvm::SmallDenseMap<Value, Value> operands;
  for (Value operand : op.getOperands()) {
    // What a copy overwrites does not count.
    if (op.getMeaning() == Assign && operand != op.getTensor(1))
      continue;
    Value element = operands[operand] = findBroadcast(operand, at);
    if (!element || (hasJumps(op) && getFlaws(element) & Inexact))
      return {};
  }
  auto get = [&](Value operand) { return operands.lookup(operand); };
  if (std::optional<Index> index = foldIndex(op, get))
    return toInteger(*index);

  Type type = getElementType(op.getResult(0));
  if (!dividesWholly(op) || type.isFloat())
    return buildElement(b, op, get);
  if (!op.getTensor(1)) {
    std::optional<int64_t> divisor = getInteger(op, 1);
    bool isZero = !divisor || APInt(64, *divisor, /*isSigned=*/true)
                                  .trunc(type.getIntOrFloatBitWidth())
                                  .isZero();
    return isZero ? Value() : buildElement(b, op, get);
  }
  // Division by zero raises an error, which a position does too.
  Value &divisor = operands[op.getTensor(1)];
  Value isZero = arith::CmpIOp::create(b, arith::CmpIPredicate::eq, divisor,
                                       buildConstant(b, divisor.getType(), 0));
  Value none = PositionOp::create(
      b, b.getIndexType(),
      convertElement(b, isZero, b.getI1Type(), b.getI64Type()), 1);
  Value one = arith::OrIOp::create(
      b, arith::IndexCastUIOp::create(b, divisor.getType(), none),
      buildConstant(b, divisor.getType(), 1));
  divisor = arith::SelectOp::create(b, isZero, one, divisor);
  return buildElement(b, op, get);
}

/// Between types of different widths, whose low bytes come first.
Value ElementFinder::throughBitcast(TorchOp op, Indices at) {
  Value source = op.getTensor(0);
  Type from = getElementType(source),
       to = makeSignless(getElementType(op.getResult(0)));
  int64_t own = from.getIntOrFloatBitWidth(),
          wanted = to.getIntOrFloatBitWidth();
  if (own == 1 || wanted == 1)
    return {};
  Type wide = b.getIntegerType(std::max(own, wanted));
  auto findBits = [&](const Index &last) -> Value {
    at.back() = last;
    Value element = find(source, at);
    return element && !(getFlaws(element) & Inexact)
               ? b.createOrFold<arith::BitcastOp>(b.getIntegerType(own),
                                                  element)
               : Value();
  };
  Index last = at.back();
  Value bits;
  if (own > wanted) {
    bits = findBits(indices.divide(last, own / wanted));
    if (!bits)
      return {};
    Value shift = indices.build(indices.wrap(last, own / wanted) * wanted);
    bits = arith::ShRUIOp::create(b, bits,
                                  arith::IndexCastUIOp::create(b, wide, shift));
    bits = arith::TruncIOp::create(b, b.getIntegerType(wanted), bits);
  }
  for (int64_t part = 0; part < wanted / own; ++part) {
    Value piece = findBits(last * (wanted / own) + part);
    if (!piece)
      return {};
    piece = arith::ShLIOp::create(
        b, arith::ExtUIOp::create(b, wide, piece),
        buildConstant(b, wide, static_cast<double>(part * own)));
    bits = bits ? arith::OrIOp::create(b, bits, piece) : piece;
  }
  return b.createOrFold<arith::BitcastOp>(to, bits);
}

Value ElementFinder::throughCreation(TorchOp op, const Indices &at) {
  Type type = getElementType(op.getResult(0)), i64 = b.getI64Type();
  if (op.getMeaning() == Full) {
    // The value comes after a tensor to imitate, and after a list of sizes.
    unsigned position = op.getTensor(0) ? 1 : 0;
    position += isa<ArrayAttr>(op.getArguments()[position]);
    auto value = dyn_cast<TypedAttr>(op.getArguments()[position]);
    return value ? convertElement(b, arith::ConstantOp::create(b, value),
                                  value.getType(), type)
                 : Value();
  }
  if (op.getMeaning() != Arange)
    return buildConstant(b, type, op.getMeaning() == Ones);

  StringRef overload = op.getSchema().split('.').second;
  int64_t start = overload.empty() ? 0 : getInteger(op, 0).value_or(-1);
  int64_t step =
      overload == "start_step" ? getInteger(op, 2, 1).value_or(0) : 1;
  if (start < 0 || step == 0 ||
      std::max(start, std::abs(step)) > DecodeOp::kMaxElements)
    return {};
  Index index = at[0] * step + start;
  auto [least, greatest] = index.getRange();
  return least >= 0 && greatest <= DecodeOp::kMaxElements
             ? convertElement(b, toInteger(index), i64, type)
             : Value();
}

Value ElementFinder::throughSum(TorchOp op, const Indices &at) {
  Value source = op.getTensor(0);
  ArrayRef<int64_t> shape = getShape(source);
  SmallVector<int64_t> dims =
      op.getSchema() == aten::Sum && op.getArgument(1)
          ? getConstantIntValues(op.getList(1)).value_or(SmallVector<int64_t>())
          : SmallVector<int64_t>();
  if (dims.empty() || shape.empty())
    return {};
  for (int64_t &dim : dims)
    dim = (dim + std::ssize(shape)) % std::ssize(shape);
  llvm::sort(dims);
  auto sizes =
      llvm::map_to_vector(dims, [&](int64_t dim) { return shape[dim]; });
  int64_t count = llvm::product_of(sizes);
  if (count > kMaxTerms)
    return {};

  Type result = getElementType(op.getResult(0)), type = getComputeType(result);
  Value sum;
  for (int64_t number = 0; number < count; ++number) {
    Indices own = at;
    for (auto [dim, index] : llvm::zip(dims, indices.unflatten(number, sizes)))
      *(at.size() == shape.size() ? &own[dim]
                                  : own.insert(own.begin() + dim, 0)) = index;
    Value term = findAs(source, own, result);
    if (!term)
      return {};
    term = convertElement(b, term, result, type);
    sum = !sum             ? term
          : type.isFloat() ? Value(arith::AddFOp::create(b, sum, term))
                           : arith::AddIOp::create(b, sum, term);
  }
  return sum ? convertElement(b, sum, type, result) : sum;
}

Value ElementFinder::compute(TorchOp op, Value result, const Indices &at) {
  auto isPlain = [](Type type) {
    auto tensor = dyn_cast<husk::TensorType>(type);
    return tensor && tensor.hasStaticShape() && !tensor.getNeg() &&
           tensor.getElementType().isIntOrFloat();
  };
  if (op.getRaw() || !isPlain(result.getType()) ||
      !llvm::all_of(op.getOperandTypes(), isPlain))
    return {};
  Meaning meaning = op.getMeaning();
  if (meaning == Bitcast &&
      getElementType(result).getIntOrFloatBitWidth() !=
          getElementType(op.getTensor(0)).getIntOrFloatBitWidth())
    return throughBitcast(op, at);
  if (meaning >= Add && meaning <= Bitcast)
    return throughArithmetic(op, at);
  if (meaning >= Arange && meaning <= Zeros)
    return throughCreation(op, at);
  if (meaning == Sum)
    return throughSum(op, at);
  if (meaning == Cat || meaning == Stack)
    return throughJoin(op, at);
  if (meaning == SliceScatter || meaning == SelectScatter)
    return throughScatter(op, at);
  if (isOneOf(op, {aten::Pad}))
    return throughPadding(op, at);
  if (isOneOf(op, {aten::EmbeddingBag, aten::EmbeddingBagForward}))
    return result == op.getResult(0) ? throughBag(op, at) : Value();
  if (!op.getTensor(0))
    return {};
  return op.getNumOperands() > 1 && op.is(Operator::Picks)
             ? throughLookup(op, at)
             : throughView(op, result, at);
}
