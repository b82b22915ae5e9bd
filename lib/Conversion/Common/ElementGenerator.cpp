// Turns the body of a husk.decode into vector code, for any target.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/ElementGenerator.h"
#include "Common/Functions.h"
#include "Common/Subscripts.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numeric>

using namespace mlir;
using namespace husk;

namespace {

/// Computes one piece. A value that is the same in all lanes has only one.
class PieceGenerator : public SubscriptBuilder {
public:
  PieceGenerator(ExprBuilder &b, DecodeOp op, ElementTarget &target,
                 int64_t width)
      : SubscriptBuilder(b, width), op(op), target(target) {}

  Expr evaluate(Value scalar);
  Expr fill(Expr lanes) {
    return countLanes(lanes) == width ? lanes : b.splat(lanes[0], width);
  }

  DenseMap<Value, Subscript> subscripts;
  /// Null, or the lanes in which a position is out of range.
  Expr isOutside;

private:
  static int64_t countLanes(Value lanes) {
    return cast<VectorType>(lanes.getType()).getNumElements();
  }

  Subscript locate(Value index);
  Subscript check(PositionOp position);

  Expr load(tensor::ExtractOp extract);
  Expr loadWindow(unsigned tensor, Type element, const Subscript &at);
  Expr choose(arith::SelectOp select);
  Expr computeFunction(Operation *inner, const Exprs &operands);
  Expr narrowWords(Expr own, Type element);
  Expr computeInWords(Operation *inner, const Exprs &operands);
  Expr compute(Operation *inner);

  DecodeOp op;
  ElementTarget &target;
  int64_t numBranches = 0;
  DenseMap<Value, Expr> known;
  /// For a part of a word: the same number in 32 bits. LLVM would pack such
  /// parts into a narrow register, only to spread them out again.
  DenseMap<Value, Expr> words;
};

} // namespace

static bool isNarrowFloat(Type type) {
  return type.isFloat() && type.getIntOrFloatBitWidth() < 32;
}

static Type getStoredType(Type type) {
  return isNarrowFloat(type)
             ? IntegerType::get(type.getContext(), type.getIntOrFloatBitWidth())
             : type;
}

Subscript PieceGenerator::check(PositionOp position) {
  Expr numbers = evaluate(position.getValue());
  int64_t size = position.getSizeAttr().getInt();
  Expr isBad = b.emit<arith::CmpIOp>(arith::CmpIPredicate::uge, numbers,
                                     numbers.like(static_cast<double>(size)));
  isOutside = isOutside ? isOutside | fill(isBad) : fill(isBad);
  numbers = numbers.convert(b.getI32Type());
  numbers = b.select(isBad, numbers.like(0.0), numbers);
  return countLanes(numbers) == 1 ? makeUniform(numbers[0])
                                  : makeSpread(numbers, size);
}

Subscript PieceGenerator::locate(Value index) {
  if (auto found = subscripts.find(index); found != subscripts.end())
    return found->second;
  Operation *inner = index.getDefiningOp();
  auto getConstant = [](Value value) {
    APInt number;
    matchPattern(value, m_ConstantInt(&number));
    return number.getSExtValue();
  };
  Subscript own = makeUniform(integer(0), 0);
  if (auto position = dyn_cast<PositionOp>(inner)) {
    own = check(position);
  } else if (isa<arith::ConstantOp>(inner)) {
    own.steps.assign(width, getConstant(index));
  } else {
    own = locate(inner->getOperand(0));
    Value other = inner->getOperand(1);
    own = isa<arith::AddIOp>(inner) ? add(own, locate(other))
          : isa<arith::MulIOp>(inner)
              ? multiply(own, getConstant(other))
              : divide(own, getConstant(other), isa<arith::RemUIOp>(inner));
  }
  return subscripts[index] = own;
}

/// Loads all the elements between those of the lanes. Null if they are too
/// many.
Expr PieceGenerator::loadWindow(unsigned tensor, Type element,
                                const Subscript &at) {
  constexpr int64_t kMaxBitsForLane = 128;
  int64_t bits = element.getIntOrFloatBitWidth();
  auto [least, greatest] = std::ranges::minmax(at.steps);
  int64_t pitch = (greatest - least) / std::max<int64_t>(width - 1, 1);
  // Lanes that each have a part of a word share one load with the other parts.
  int64_t size =
      getMemorySize(cast<husk::TensorType>(op.getTensors()[tensor].getType()));
  bool hasWords =
      pitch > 1 && pitch * bits <= 64 && llvm::isPowerOf2_64(pitch) &&
      std::gcd(at.multiple, size) % pitch == 0 &&
      llvm::all_of(llvm::seq(width),
                   [&](int64_t lane) {
                     return at.steps[lane] == at.steps[0] + lane * at.steps[1] -
                                                  lane * at.steps[0];
                   }) &&
      at.steps[0] == least;
  int64_t first =
      hasWords ? llvm::divideFloorSigned(least, pitch) * pitch : least;
  int64_t count = hasWords ? pitch * width : greatest - least + 1;
  if (count * bits > width * kMaxBitsForLane)
    return {};
  Expr window = target.load(tensor, element, at.base + first, count,
                            std::gcd(at.multiple, first));
  if (hasWords && pitch * bits == 32 && element.isInteger())
    return narrowWords(
        window.bitcast(b.getI32Type()).shiftDown((least - first) * bits) &
            ((1 << bits) - 1),
        element);
  if (hasWords)
    return window.bitcast(b.getIntegerType(pitch * bits))
        .shiftDown((least - first) * bits)
        .convert(b.getIntegerType(bits))
        .bitcast(element);
  return count == 1
             ? window
             : window.shuffle(window,
                              llvm::map_to_vector(at.steps, [&](int64_t step) {
                                return step - first;
                              }));
}

Expr PieceGenerator::load(tensor::ExtractOp extract) {
  unsigned tensor = cast<BlockArgument>(extract.getTensor()).getArgNumber() - 2;
  Subscript at = makeUniform(integer(0), 0);
  for (auto [index, stride] :
       llvm::zip(extract.getIndices(), getMemoryStrides(cast<husk::TensorType>(
                                           op.getTensors()[tensor].getType()))))
    at = add(at, multiply(locate(index), stride));

  bool isTruth = extract.getType().isInteger(1);
  Type element = isTruth ? b.getI8Type() : getStoredType(extract.getType());
  Expr values = at.spread ? Expr() : loadWindow(tensor, element, at);
  if (!values && at.spread && at.end && llvm::all_equal(at.steps))
    values = target.gather(tensor, element, at.base + at.steps[0], at.spread,
                           at.end);
  if (!values)
    values = target.gather(tensor, element, integer(0), toLanes(at), 0);
  return isTruth ? b.emit<arith::CmpIOp>(arith::CmpIPredicate::ne, values,
                                         values.like(0.0))
                 : values;
}

/// Whether `truth` follows from the subscripts alone, as in a concatenation.
static bool isPositional(Value truth) {
  Operation *source = truth.getDefiningOp();
  if (isa<arith::CmpIOp>(source))
    return source->getOperand(0).getType().isIndex();
  return isa<arith::ConstantOp, arith::AndIOp, arith::XOrIOp>(source) &&
         llvm::all_of(source->getOperands(), isPositional);
}

Expr PieceGenerator::choose(arith::SelectOp select) {
  // What both sides share is computed on each, so nested branches multiply.
  constexpr int64_t kMaxBranches = 256;
  Expr condition = evaluate(select.getCondition());
  if (matchPattern(condition, m_Zero()))
    return evaluate(select.getFalseValue());
  if (matchPattern(condition, m_One()))
    return evaluate(select.getTrueValue());
  if (countLanes(condition) > 1 || !isPositional(select.getCondition()) ||
      ++numBranches > kMaxBranches)
    return compute(select);

  auto take = [&](Value side) {
    auto before = std::tuple(known, subscripts, isOutside);
    Exprs results = {fill(evaluate(side))};
    results.push_back(
        isOutside ? isOutside
                  : b.constant(VectorType::get(width, b.getI1Type()), 0));
    std::tie(known, subscripts, isOutside) = before;
    return results;
  };
  Exprs results = b.branch(
      condition[0], [&] { return take(select.getTrueValue()); },
      [&] { return take(select.getFalseValue()); });
  isOutside = results[1];
  return results[0];
}

/// Null for an op that takes vectors as it is.
Expr PieceGenerator::computeFunction(Operation *inner, const Exprs &operands) {
  Expr x = operands[0];
  return llvm::TypeSwitch<Operation *, Expr>(inner)
      .Case([&](math::AbsIOp) { return x.max(x.like(0.0) - x); })
      .Case([&](math::AbsFOp) { return copySign(b, x, x.like(0.0)); })
      .Case([&](math::CopySignOp) { return copySign(b, x, operands[1]); })
      .Case([&](math::FmaOp) { return b.fma(x, operands[1], operands[2]); })
      .Case([&](math::SqrtOp) { return computeSqrt(b, x); })
      .Case([&](math::ExpOp) { return computeExp(b, x); })
      .Case([&](math::Exp2Op) { return computeExp2(b, x); })
      .Case([&](math::TanhOp) { return computeTanh(b, x); })
      .Case([&](math::ErfcOp) { return computeErfc(b, x); })
      .Case([&](math::RoundEvenOp) { return computeRound(b, x); })
      .Case([&](math::FloorOp) { return computeFloor(b, x); })
      .Default(Expr());
}

Expr PieceGenerator::narrowWords(Expr own, Type element) {
  Expr parts = own.convert(element);
  words[parts] = own;
  return parts;
}

/// Null unless the first operand is a part of a word, and `inner` needs no
/// sign.
Expr PieceGenerator::computeInWords(Operation *inner, const Exprs &operands) {
  using namespace arith;
  Expr first = words.lookup(operands[0]);
  Type wanted = inner->getResult(0).getType();
  if (first &&
      (isa<ExtUIOp>(inner) || (isa<UIToFPOp>(inner) && wanted.isF32())))
    return first.convert(wanted);
  if (!first || !isa<AndIOp, OrIOp, XOrIOp, ShRUIOp>(inner))
    return {};
  Value second = b.createOrFold<ExtUIOp>(first.getType(), operands[1]);
  Operation *own = b.create(b.getLoc(), inner->getName().getIdentifier(),
                            {first, second}, first.getType());
  return narrowWords(b.wrap(own->getResult(0)), wanted);
}

Expr PieceGenerator::compute(Operation *inner) {
  bool movesBits = isa<arith::SelectOp, arith::BitcastOp>(inner);
  Exprs operands;
  for (Value operand : inner->getOperands()) {
    Expr own = evaluate(operand);
    if (Type type = operand.getType(); isNarrowFloat(type) && !movesBits)
      own = type.getIntOrFloatBitWidth() == 8
                ? widenFloat8(b, own, cast<FloatType>(type))
                : target.widen(own, type);
    operands.push_back(own);
  }
  if (llvm::any_of(operands, [](Expr own) { return countLanes(own) > 1; }))
    llvm::transform(operands, operands.begin(),
                    [&](Expr own) { return fill(own); });

  if (Expr result = computeInWords(inner, operands))
    return result;
  Type wanted = inner->getResult(0).getType();
  bool rounds = isNarrowFloat(wanted) && !movesBits;
  Type element = rounds ? b.getF32Type() : getStoredType(wanted);
  Expr result = computeFunction(inner, operands);
  if (isa<arith::ExtFOp, arith::TruncFOp, arith::IndexCastUIOp>(inner))
    result = operands[0].convert(element);
  if (!result) {
    SmallVector<Value> results;
    Operation *copy = b.clone(*inner);
    copy->setOperands(llvm::to_vector_of<Value>(operands));
    copy->getResult(0).setType(
        VectorType::get(countLanes(operands[0]), element));
    if (succeeded(b.tryFold(copy, results)) && !results.empty())
      copy->erase();
    else
      results = {copy->getResult(0)};
    result = b.wrap(results[0]);
  }
  return rounds ? target.narrow(result, wanted) : result;
}

Expr PieceGenerator::evaluate(Value scalar) {
  if (scalar.getType().isIndex())
    return toLanes(locate(scalar));
  if (Expr earlier = known.lookup(scalar))
    return earlier;
  Expr values = llvm::TypeSwitch<Operation *, Expr>(scalar.getDefiningOp())
                    .Case([&](tensor::ExtractOp own) { return load(own); })
                    .Case([&](arith::SelectOp own) { return choose(own); })
                    .Case([&](arith::ConstantOp own) {
                      TypedAttr value = own.getValue();
                      if (isNarrowFloat(own.getType()))
                        value = b.getIntegerAttr(
                            getStoredType(own.getType()),
                            cast<FloatAttr>(value).getValue().bitcastToAPInt());
                      return b.splat(b.emit<arith::ConstantOp>(value), 1);
                    })
                    .Default([&](Operation *inner) { return compute(inner); });
  return known[scalar] = values;
}

Exprs husk::generateChunk(ExprBuilder &b, DecodeOp op, ElementTarget &target,
                          const Sweep &sweep, Expr first, Expr other) {
  Block &body = op.getBody().front();
  Expr isOutside;
  auto generatePiece = [&](int64_t vector, int64_t firstLane) {
    PieceGenerator generator(b, op, target, sweep.width);
    Subscript along = generator.makeUniform(first, sweep.getChunk());
    for (int64_t lane = firstLane; int64_t &step : along.steps)
      step = lane++ * sweep.stride + vector;
    Expr isInside;
    if (sweep.isRagged) {
      Expr places = generator.toLanes(along);
      isInside = places < op.getSize(sweep.axis);
      along =
          generator.makeSpread(b.select(isInside, places, places.like(0.0)), 0);
    }
    generator.subscripts[body.getArgument(sweep.axis)] = along;
    generator.subscripts[body.getArgument(1 - sweep.axis)] =
        generator.makeUniform(other);
    Expr floats = generator.fill(generator.evaluate(body.back().getOperand(0)));
    if (generator.isOutside)
      isOutside =
          isOutside ? isOutside | generator.isOutside : generator.isOutside;
    return isInside ? b.select(isInside, floats, floats.like(0.0)) : floats;
  };
  auto generateLanes = [&](auto &self, int64_t vector, int64_t firstLane,
                           int64_t count) -> Expr {
    if (count == sweep.width)
      return generatePiece(vector, firstLane);
    Expr low = self(self, vector, firstLane, count / 2);
    return low.shuffle(self(self, vector, firstLane + count / 2, count / 2),
                       llvm::to_vector(llvm::seq(count)));
  };
  Exprs vectors;
  for (int64_t vector = 0; vector < sweep.stride; ++vector)
    vectors.push_back(generateLanes(generateLanes, vector, 0, sweep.lanes));
  if (isOutside)
    target.refuseIf(isOutside);
  return vectors;
}
