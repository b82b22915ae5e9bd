// Generates the inner loops of a dequant-matmul: one block of a tile.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "BlockProduct.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace husk;

static constexpr int64_t kStepColumns = PackedLayout::kStepColumns;

static Type getElementType(Builder &b, Operand operand) {
  if (operand == Operand::Floats)
    return b.getF32Type();
  return b.getIntegerType(32 / getColumnsPerLane(operand));
}

/// A register of them.
Expr BlockProduct::zeros(Type element) {
  int64_t count = lanes * 32 / element.getIntOrFloatBitWidth();
  return b.constant(VectorType::get(count, element), 0);
}

Expr BlockProduct::getStagedPosition(Operand operand, size_t strip, Expr step,
                                     int64_t column) const {
  int64_t words = spec.getBandRows() / getColumnsPerLane(operand);
  return step * (kStepColumns * words) +
         (column * words + static_cast<int64_t>(strip) * lanes);
}

Expr BlockProduct::getSumPosition(const TileBlock &at, size_t strip,
                                  int64_t row) const {
  return at.sums + static_cast<int64_t>(row * at.strips.size() + strip) * lanes;
}

Expr BlockProduct::getTermPosition(Operand operand, size_t strip,
                                   size_t term) const {
  return b.index(getWeightWords(operand) +
                 static_cast<int64_t>(term) * spec.getBandRows() +
                 static_cast<int64_t>(strip) * lanes);
}

BlockProduct::Terms
BlockProduct::decodeTerms(Operand operand, const Strip &strip, bool isStaged) {
  Terms terms;
  // Words in the stage have room for the base.
  if (layout.coding == Coding::Integer &&
      (!isStaged || operand != Operand::Words))
    terms[Base] = decoder.loadBase(strip);
  if (spec.isIntegerProduct())
    return terms;
  Expr scale = terms[Factor] = decoder.loadPlane(strip, Scale);
  Expr &offset = terms[Addend] = decoder.loadPlane(strip, Offset);
  if (Expr zero =
          layout.hasIntegerZero() ? Expr() : decoder.loadPlane(strip, Zero))
    offset = (offset ? offset : zero.like(0.0)) - (scale ? zero * scale : zero);
  return terms;
}

/// Where it reads the stage, it decodes only to learn which terms there are,
/// and that code is dead.
BlockProduct::Terms BlockProduct::loadTerms(const TileBlock &at, size_t strip) {
  Terms terms = decodeTerms(at.operand, at.strips[strip], bool(at.staged));
  for (auto [number, term] : llvm::enumerate(terms))
    if (at.staged && term && (number != Base || layout.hasIntegerZero()))
      term =
          b.load(stage, at.staged + getTermPosition(at.operand, strip, number),
                 lanes)
              .bitcast(getElementTypeOrSelf(term.getType()));
  return terms;
}

void BlockProduct::decode(Operand operand, ArrayRef<Strip> strips,
                          Expr staged) {
  int64_t numSteps = layout.getBlockColumns() / kStepColumns;
  b.loop(b.index(0), b.index(numSteps), 1, [&](Expr step) {
    // All loads come before the first store, which might overwrite them for all
    // that CSE knows.
    SmallVector<std::pair<Expr, Expr>> decoded;
    for (int64_t column = 0; column < kStepColumns;
         column += getColumnsPerLane(operand)) {
      for (auto [number, strip] : llvm::enumerate(strips)) {
        Expr weights = decoder.load(operand, strip, step, column);
        // Words have room for the base, which spares each row a correction.
        if (operand == Operand::Words) {
          Expr base = decoder.loadBase(strip);
          weights = weights * layout.spacing +
                    ((base & 0xFFFF) | base << 16).bitcast(b.getI16Type());
        }
        decoded.emplace_back(weights,
                             getStagedPosition(operand, number, step, column));
      }
    }
    for (auto [weights, position] : decoded)
      b.store(weights.bitcast(b.getI32Type()), stage, staged + position);
  });
  if (operand == Operand::Floats)
    return;
  for (auto [place, strip] : llvm::enumerate(strips)) {
    Terms terms = decodeTerms(operand, strip, /*isStaged=*/true);
    for (auto [number, term] : llvm::enumerate(terms))
      if (term)
        b.store(term.bitcast(b.getI32Type()), stage,
                staged + getTermPosition(operand, place, number));
  }
}

bool BlockProduct::isScaledLate(const TileBlock &at) const {
  return !at.staged && spec.getHeadroom() > 1 && layout.has(Scale) &&
         !layout.has(Zero) && !layout.has(Offset);
}

Expr BlockProduct::loadWeights(const TileBlock &at, size_t strip, Expr step,
                               int64_t column) {
  if (isScaledLate(at))
    return decoder.loadValues(at.strips[strip], step, column);
  if (!at.staged)
    return decoder.load(at.operand, at.strips[strip], step, column);
  Expr position = getStagedPosition(at.operand, strip, step, column);
  return b.load(stage, at.staged + position, lanes)
      .bitcast(getElementType(b, at.operand));
}

Expr BlockProduct::loadActivations(const TileBlock &at, int64_t row,
                                   int64_t digit, Expr step, int64_t column) {
  int64_t columnsPerWord = getColumnsPerLane(at.operand);
  if (at.floats)
    return b.splat(b.load(at.floats, step * kStepColumns + column), lanes)
        .bitcast(b.getF32Type());
  bool isFloat = at.operand == Operand::Floats;
  Expr first = isFloat ? scratch.getFloats(at.record)
                       : scratch.getIntegers(at.record, at.pass);
  int64_t start = isFloat ? row * layout.getBlockColumns()
                          : scratch.getDigitsStart(row, digit);
  Expr word = first + step * (kStepColumns / columnsPerWord) +
              (start + column / columnsPerWord);
  return b.splat(b.load(scratch.buffer, word), lanes)
      .bitcast(getElementType(b, at.operand));
}

Expr BlockProduct::loadField(const TileBlock &at, int64_t row,
                             Scratch::Field field) {
  return b.load(scratch.buffer, scratch.getHeader(at.record, at.pass) +
                                    (row * Scratch::NumFields + field));
}

/// Adds to each lane of `sum` the products of the narrower lanes that it spans.
Expr BlockProduct::dot(const DotInstruction &instruction, Expr sum, Expr codes,
                       Expr activations) {
  Type type = sum.getType(), wide = cast<VectorType>(type).getElementType();
  if (!instruction) {
    Expr factor = codes.convert(wide);
    auto products =
        vector::DeinterleaveOp::create(b, factor * activations.convert(wide));
    return sum + (b.wrap(products.getRes1()) + b.wrap(products.getRes2()));
  }
  if (instruction.accumulates)
    return b.callIntrinsic(instruction.intrinsic, type,
                           {sum, codes, activations});
  return sum +
         b.callIntrinsic(instruction.intrinsic, type, {codes, activations});
}

Expr BlockProduct::multiplyAdd(Operand operand, Expr sum, Expr weights,
                               Expr activations) {
  if (operand == Operand::Floats)
    return b.fma(weights, activations, sum);
  if (operand == Operand::Bytes)
    return dot(spec.unit.byteDot, sum, weights, activations);
  if (!spec.needsFineTable())
    return dot(spec.unit.wordDot, sum, weights, activations);
  Expr pair =
      dot(spec.unit.wordDot, zeros(b.getI32Type()), weights, activations);
  return sum + pair.convert(b.getF32Type());
}

/// Carries `initial`, a sum for each row and digit of `count` strips from
/// `first` on, through the steps of a block. They stay a loop: unrolled, LLVM
/// finishes one strip after the other and spills the activations. If `initial`
/// has several such sets, the columns take turns with them.
Exprs BlockProduct::sumProducts(const TileBlock &at, size_t first, size_t count,
                                const Exprs &initial) {
  // Step by step, since a whole block of wide codes is more lines than a core
  // can have on their way.
  auto prefetch = [&](Expr start, int64_t bytes) {
    for (const Strip &strip : ArrayRef(at.strips).slice(first, count))
      if (!at.staged && strip.firstRow == 0)
        decoder.prefetch(strip.codes + start + kPrefetchDistance, bytes);
  };
  if (layout.group)
    prefetch(b.index(-layout.getCodesStart()), layout.getCodesStart());
  auto addStep = [&](Expr step, Exprs parts) {
    prefetch(step * layout.getStepBytes(), layout.getStepBytes());
    Expr *part = parts.end();
    for (int64_t column = 0; column < kStepColumns;
         column += getColumnsPerLane(at.operand)) {
      part = part == parts.end() ? parts.begin() : part;
      for (size_t strip : llvm::seq(first, first + count)) {
        Expr weights = loadWeights(at, strip, step, column);
        for (int64_t row = 0; row < at.rows; ++row)
          for (int64_t digit = 0; digit < spec.getDigits(at.operand);
               ++digit, ++part)
            *part = multiplyAdd(at.operand, *part, weights,
                                loadActivations(at, row, digit, step, column));
      }
    }
    return parts;
  };
  int64_t numSteps = layout.getBlockColumns() / kStepColumns;
  return b.loop(b.index(0), b.index(numSteps), 1, initial, addStep);
}

void BlockProduct::addFloats(const TileBlock &at) {
  // With fewer sums, each product would wait for the one before.
  constexpr size_t kMinSums = 4;
  Type f32 = b.getF32Type();
  Exprs positions, totals;
  for (size_t strip = 0; strip < at.strips.size(); ++strip) {
    for (int64_t row = 0; row < at.rows; ++row) {
      positions.push_back(getSumPosition(at, strip, row));
      totals.push_back(b.load(sums, positions.back(), lanes).bitcast(f32));
    }
  }
  size_t count = totals.size();
  Exprs parts = at.staged ? totals : Exprs();
  parts.resize(llvm::alignTo(kMinSums, count), zeros(f32));
  parts = sumProducts(at, 0, at.strips.size(), parts);
  for (size_t own = 0; own < count; ++own) {
    Expr sum = parts[own];
    for (size_t other = own + count; other < parts.size(); other += count)
      sum = sum + parts[other];
    if (!at.staged) {
      Expr factor = sum.like(spec.getHeadroom());
      if (isScaledLate(at))
        factor = factor * decoder.loadPlane(at.strips[own], Scale);
      sum = b.fma(sum, factor, totals[own]);
    }
    b.store(sum.bitcast(b.getI32Type()), sums, positions[own]);
  }
}

/// The sum in 32-bit lanes of `parts`, which are those of each digit.
Expr BlockProduct::joinDigits(ArrayRef<Expr> parts) {
  if (cast<VectorType>(parts[0].getType()).getNumElements() == lanes)
    return parts.size() == 1 ? parts[0] : parts[0] + (parts[1] << 8);
  Expr sum = zeros(b.getI32Type());
  for (auto [digit, part] : llvm::enumerate(parts))
    sum = dot(spec.unit.wordDot, sum, part, part.like(digit ? 256.0 : 1.0));
  return sum;
}

/// Adds `base` times the sum of the row's integers to `products`. In integers,
/// a large activation that meets a weight of zero cancels fully.
Expr BlockProduct::multiplyBase(const TileBlock &at, Expr base, int64_t row,
                                Expr products) {
  Expr total = loadField(at, row, Scratch::Sum);
  if (!layout.hasIntegerZero())
    return products + b.splat(total * layout.base, lanes);
  // The sum of a block of single bytes fits in a word.
  if (spec.hasOneDigit() && spec.unit.wordDot)
    return dot(spec.unit.wordDot, products,
               (base & 0xFFFF).bitcast(b.getI16Type()),
               b.splat(total, lanes).bitcast(b.getI16Type()));
  return products + base * b.splat(total, lanes);
}

/// Adds to `sum`, which is as it is stored, what `products` are worth.
Expr BlockProduct::rescale(const TileBlock &at, const Terms &terms, int64_t row,
                           Expr products, Expr sum) {
  Type f32 = b.getF32Type();
  auto broadcast = [&](Scratch::Field field) {
    return b.splat(loadField(at, row, field).bitcast(f32), lanes);
  };
  if (terms[Base])
    products = multiplyBase(at, terms[Base], row, products * layout.spacing);
  if (spec.isIntegerProduct())
    return sum + products;

  Expr unit = broadcast(Scratch::Unit);
  if (Expr tableUnit = decoder.getTableUnit())
    unit = unit * b.splat(tableUnit, lanes);
  sum = b.fma(products.convert(f32),
              terms[Factor] ? unit * terms[Factor] : unit, sum.bitcast(f32));
  if (terms[Addend])
    sum = b.fma(terms[Addend], broadcast(Scratch::ScaledSum), sum);
  return sum.bitcast(b.getI32Type());
}

void BlockProduct::addIntegers(const TileBlock &at) {
  Type element = b.getI32Type();
  if (at.operand == Operand::Bytes && !spec.unit.byteDot.accumulates)
    element = b.getI16Type();
  else if (spec.needsFineTable())
    element = b.getF32Type();

  // As many strips at a time as leave half of the registers for operands.
  int64_t digits = spec.getDigits(at.operand);
  size_t batch =
      std::max<int64_t>(1, spec.unit.registers / 2 / (at.rows * digits));
  for (size_t first = 0; first < at.strips.size(); first += batch) {
    size_t count = std::min(batch, at.strips.size() - first);
    Exprs parts = sumProducts(at, first, count,
                              Exprs(count * at.rows * digits, zeros(element)));
    SmallVector<Terms> terms;
    for (size_t strip : llvm::seq(first, first + count))
      terms.push_back(loadTerms(at, strip));
    // Row by row, so that few of their fields are in registers at once.
    for (int64_t row = 0; row < at.rows; ++row) {
      SmallVector<std::pair<Expr, Expr>> updated;
      for (auto [number, own] : llvm::enumerate(terms)) {
        Expr position = getSumPosition(at, first + number, row);
        Expr products = joinDigits(
            ArrayRef(parts).slice((number * at.rows + row) * digits, digits));
        updated.emplace_back(
            rescale(at, own, row, products, b.load(sums, position, lanes)),
            position);
      }
      for (auto [sum, position] : updated)
        b.store(sum, sums, position);
    }
  }
}

void BlockProduct::add(const TileBlock &at) {
  at.operand == Operand::Floats ? addFloats(at) : addIntegers(at);
}
