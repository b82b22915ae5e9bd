// Generates the kernel that cuts activations into blocks and rounds each block
// to integers, which multiply two to four times as fast as floats.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Math.h"
#include "Scratch.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <cmath>

using namespace mlir;
using namespace husk;
using Kind = vector::CombiningKind;

/// The magnitudes of a row's largest activation for which the squares of its
/// errors, and of its products, neither overflow nor underflow.
static constexpr double kMinLargest = 1e-10, kMaxLargest = 1e15;
/// A block below this is rounded to zeros. Beside `kMinLargest` it is nothing.
static constexpr double kNegligible = 1e-33;
static constexpr int64_t kClasses = PackedLayout::kClasses;

namespace {

class PrepareKernel {
public:
  PrepareKernel(KernelBuilder &b, const KernelSpec &spec)
      : b(b), spec(spec), i32(b.getI32Type()), f32(b.getF32Type()),
        width(spec.layout.getBlockColumns()), numRows(b.argument("rows")),
        input(b.argument("input")),
        blocks(b, spec.layout, b.argument("columns")),
        decoder(b, spec, blocks, b.argument("weight")),
        scratch(b, spec, blocks, b.argument("scratch"), numRows),
        passing(b.allocate(width)) {}

  void generate();

private:
  void storePass(Expr record, int64_t pass, Expr integers, Expr unit,
                 Expr advance);
  Exprs roundBlock(Expr row, Expr block, Expr record);
  Expr isFaint(Expr floats, Expr largest, Expr block);
  void roundRow(Expr row, function_ref<Expr(Expr)> getRecord);

  Expr loadBlock(Expr row, Expr block) {
    decoder.copyInputs(input, row, block, passing);
    return b.load(passing, b.index(0), width).bitcast(f32);
  }
  /// As integers, magnitudes keep their order, and NaN is the largest.
  Expr getMagnitudes(Expr floats) { return floats.bitcast(i32) & INT32_MAX; }
  Expr findLargest(Expr floats) {
    return b.emit<vector::ReductionOp>(Kind::MAXSI, getMagnitudes(floats))
        .bitcast(f32);
  }
  Expr vote(Expr floats, Expr threshold);
  /// The factor that makes `limit` of `largest`.
  Expr invert(Expr largest, double limit) {
    return b.select(largest.like(kNegligible) < largest,
                    largest.like(limit) / largest, largest.like(0.0));
  }
  Expr word(int64_t value) { return b.constant(i32, value); }

  /// The largest integer, all of whose digits are at most 127.
  double getLimit() const { return spec.hasOneDigit() ? 127 : 127 * 257; }
  /// Rounding costs each element 9e-6 of its block's largest. If the largest is
  /// at most this many times the typical one, that is well within the accuracy
  /// contract for the dtype, even where the largest meets a weight of zero.
  double getMaxSpread() const {
    if (spec.activation.isBF16() || spec.precision == Precision::Fast)
      return 256;
    return spec.activation.isF16() ? 64 : 12;
  }

  /// The error in norm past which a panel's outputs are computed in floats. It
  /// leaves a part of the contract's bound to their own rounding.
  double getTolerance() const {
    if (spec.precision == Precision::Fast)
      return 0.1;
    return spec.activation.isBF16()  ? 8e-3
           : spec.activation.isF16() ? 1.6e-3
                                     : 9.5e-5;
  }
  /// What the rounding of a table, or else of float32, adds to the error of a
  /// term, beside one with a typical weight.
  double getTermError() const {
    if (spec.layout.coding != Coding::Table)
      return 2e-7;
    return spec.needsFineTable() ? 3e-5 : 5e-4;
  }

  KernelBuilder &b;
  const KernelSpec &spec;
  Type i32, f32;
  int64_t width;
  Expr numRows, input;
  Blocks blocks;
  Decoder decoder;
  Scratch scratch;
  /// Room for one block.
  Expr passing;
};

} // namespace

void PrepareKernel::storePass(Expr record, int64_t pass, Expr integers,
                              Expr unit, Expr advance) {
  Expr header = scratch.getHeader(record, b.index(pass)),
       start = scratch.getIntegers(record, b.index(pass));
  auto store = [&](Expr values, Type element, int64_t digit) {
    b.store(values.convert(element).bitcast(i32), scratch.buffer,
            start + scratch.getDigitsStart(0, digit));
  };
  auto storeAs = [&](Operand operand) {
    store(integers, operand == Operand::Bytes ? b.getI8Type() : b.getI16Type(),
          0);
    // The low digit is signed, so the high one rounds to nearest.
    if (spec.getDigits(operand) == 2)
      store((integers + 128) >> 8, b.getI8Type(), 1);
    return Exprs();
  };
  Operand single = spec.getOperand(true), tiled = spec.getOperand(false);
  if (tiled == single || tiled == Operand::Floats)
    storeAs(single);
  else
    b.branch(
        numRows < b.index(2), [&] { return storeAs(single); },
        [&] { return storeAs(tiled); });

  Expr sum = b.emit<vector::ReductionOp>(Kind::ADD, integers);
  b.store(unit.bitcast(i32), scratch.buffer, header + Scratch::Unit);
  b.store(sum, scratch.buffer, header + Scratch::Sum);
  b.store((sum.convert(f32) * unit).bitcast(i32), scratch.buffer,
          header + Scratch::ScaledSum);
  b.store(advance, scratch.buffer, header + Scratch::Advance);
}

/// How many more of `floats` are below `threshold` than are not. Zeros, which
/// round exactly, abstain.
Expr PrepareKernel::vote(Expr floats, Expr threshold) {
  Expr magnitudes = getMagnitudes(floats);
  Expr votes =
      b.select(magnitudes < b.splat(threshold.bitcast(i32), width),
               magnitudes.min(magnitudes.like(1.0)), magnitudes.like(-1.0));
  return b.emit<vector::ReductionOp>(Kind::ADD, votes);
}

/// Whether the block's share of the product may be too small beside the error
/// that its largest brings. That error is the same for each column, and the
/// share is the root of the sum of the squares times their strengths.
Expr PrepareKernel::isFaint(Expr floats, Expr largest, Expr block) {
  auto [first, end] = blocks.getColumns(block);
  // The sum is of integers, whose order is free. For float32, the least share
  // keeps the error below 7e-5.
  constexpr double kWhole = 1 << 20;
  double least = width * std::pow(1.5 / getMaxSpread(), 2);
  Expr ratios = floats * b.splat(invert(largest, getLimit()), width);
  ratios = ratios * ratios.like(std::sqrt(kWhole) / getLimit());
  Expr squares =
      ratios * ratios * decoder.loadStrengths(first, width, end - first);
  return b.emit<vector::ReductionOp>(Kind::ADD, b.round(squares)) <
         word(std::llround(least * kWhole));
}

/// Writes the passes of `record`. Gives the bits of its largest magnitude, and
/// the sum of the squares of its errors.
Exprs PrepareKernel::roundBlock(Expr row, Expr block, Expr record) {
  auto roundPass = [&](int64_t pass, Expr floats, Expr largest, Expr advance) {
    Expr unit = largest * largest.like(1 / getLimit());
    Expr integers =
        b.round(floats * b.splat(invert(largest, getLimit()), width));
    storePass(record, pass, integers, unit, advance);
    return b.fma(integers.convert(f32), b.splat(unit.like(0.0) - unit, width),
                 floats);
  };
  Expr floats = loadBlock(row, block), largest = findLargest(floats);
  auto judge = [&] {
    return Exprs{word(0) <
                 vote(floats, largest * largest.like(1 / getMaxSpread()))};
  };
  Expr isSpread =
      spec.weighsInput
          ? b.branch(isFaint(floats, largest, block), judge,
                     [&] { return Exprs{b.constant(b.getI1Type(), 0)}; })[0]
          : judge()[0];
  Expr rest =
      roundPass(0, floats, largest, b.select(isSpread, word(1), word(2)));
  rest = b.branch(
      isSpread,
      [&] { return Exprs{roundPass(1, rest, findLargest(rest), word(1))}; },
      [&] {
        // Another row of the tile may need the pass.
        static_assert(Scratch::Advance == 3 && Scratch::NumFields == 4);
        b.store(b.words({0, 0, 0, 1}), scratch.buffer,
                scratch.getHeader(record, b.index(1)));
        return Exprs{rest};
      })[0];
  Expr others = floats * floats.like(getTermError());
  return {largest.bitcast(i32),
          sumLanes(b, b.fma(rest, rest, others * others))};
}

void PrepareKernel::roundRow(Expr row, function_ref<Expr(Expr)> getRecord) {
  Expr numbers = b.words(llvm::to_vector(llvm::seq<int32_t>(kClasses))),
       none = b.constant(VectorType::get(kClasses, f32), 0);
  Exprs found =
      b.loop(b.index(0), blocks.count, 1, {word(0), none},
             [&](Expr block, const Exprs &sofar) {
               Exprs own = roundBlock(row, block, getRecord(block));
               Expr isOwn = b.emit<arith::CmpIOp>(
                   arith::CmpIPredicate::eq, numbers,
                   b.splat((block & (kClasses - 1)).convert(i32), kClasses));
               return Exprs{
                   sofar[0].max(own[0]),
                   sofar[1] + b.select(isOwn, b.splat(own[1], kClasses), none)};
             });
  Expr largest = found[0].bitcast(f32);
  Expr isInRange = ((largest.like(kMinLargest) < largest) | (found[0] < 1)) &
                   (largest < largest.like(kMaxLargest));
  double unit = std::pow(getTolerance(), -2) / static_cast<double>(width);
  Expr noise = b.select(isInRange, found[1] * none.like(unit),
                        none.like(std::numeric_limits<double>::infinity()));
  b.store(noise.bitcast(i32), scratch.buffer, scratch.getNoise(row));
}

void PrepareKernel::generate() {
  b.loop(b.argument("first"), b.argument("end"), 1, [&](Expr row) {
    Expr tileStart = scratch.getTileStart(row);
    Scratch::Tile tile = scratch.getTile(tileStart);
    auto getRecord = [&](Expr block) {
      return tile.getRecord(block, row - tileStart);
    };
    if (spec.isIntegerProduct())
      return b.loop(b.index(0), blocks.count, 1, [&](Expr block) {
        storePass(getRecord(block), 0, loadBlock(row, block).bitcast(i32),
                  b.constant(f32, 1), word(2));
      });

    auto round = [&] {
      roundRow(row, getRecord);
      return Exprs();
    };
    auto copy = [&] {
      b.loop(b.index(0), blocks.count, 1, [&](Expr block) {
        Expr floats = loadBlock(row, block);
        b.store(
            (floats * b.select(numRows < 2, floats.like(1 / spec.getHeadroom()),
                               floats.like(1.0)))
                .bitcast(i32),
            scratch.buffer, scratch.getFloats(getRecord(block)));
      });
      return Exprs();
    };
    if (!spec.roundsInput())
      copy();
    else if (spec.getOperand(/*isSingleRow=*/false) != Operand::Floats)
      round();
    else
      b.branch(numRows < 2, round, copy);
  });
}

void husk::generatePrepareKernel(ModuleOp module, StringRef name,
                                 const KernelSpec &spec) {
  Builder types(module);
  KernelBuilder builder(
      module, name, spec.unit, {"rows", "columns"},
      {{"input", KernelBuilder::getStorageType(spec.activation)},
       {"weight", types.getI8Type()},
       {"scratch", types.getI32Type()}},
      spec.isRouted);
  forEachGroup(
      builder, [](Expr rows) { return rows; }, {},
      [&](const RowGroup &group) {
        group.enterRows("input", builder.argument("columns"));
        Scratch::enter(group, spec.layout);
        PrepareKernel(builder, spec).generate();
      });
}
