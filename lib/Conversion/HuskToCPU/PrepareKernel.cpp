// Generates the kernel that cuts activations into blocks and rounds each block
// to integers, which multiply two to four times as fast as floats.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Scratch.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <cmath>
#include <numeric>

using namespace mlir;
using namespace husk;
using Kind = vector::CombiningKind;

/// The magnitudes of a row's largest activation for which units, and their
/// products with scales, neither overflow nor underflow.
static constexpr double kMinLargest = 1e-15, kMaxLargest = 1e30;
/// A block below this is rounded to zeros. Beside `kMinLargest` it is nothing.
static constexpr double kNegligible = 1e-33;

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
  void copyBlock(Expr row, Expr block, Expr target, Expr start);
  void storePass(Expr record, int64_t pass, Expr integers, Expr unit,
                 Expr advance);
  Exprs roundBlock(Expr row, Expr block, Expr record);
  Expr isFaint(Expr floats, Expr largest, Expr block);
  Expr roundRow(Expr row, function_ref<Expr(Expr)> getRecord);

  Expr loadBlock(Expr row, Expr block) {
    copyBlock(row, block, passing, b.index(0));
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

/// Writes the floats of `block`, or in their place the i32 of integers.
void PrepareKernel::copyBlock(Expr row, Expr block, Expr target, Expr start) {
  // Whole registers where they divide a block: a wide load of what narrow
  // stores have just written would stall.
  int64_t step =
      std::gcd(width, std::max(spec.unit.lanes, PackedLayout::kStepColumns));
  auto [first, end] = blocks.getColumns(block);
  Expr rowStart = row * blocks.columns;
  for (int64_t done = 0; done < width; done += step) {
    Expr column = first + done, valid = end - column, values;
    if (spec.layout.hasOrder) {
      values =
          b.gather(input, rowStart, decoder.loadOrder(column, step, valid));
      values = b.select(b.mask(step, valid), values, values.like(0.0));
    } else {
      values = b.load(input, rowStart + column, step, valid);
    }
    values = spec.isIntegerProduct() ? values.convert(i32)
                                     : b.widen(values, spec.activation);
    if (spec.layout.hasFactors)
      values = values * decoder.loadFactors(column, step, valid);
    b.store(values.bitcast(i32), target, start + done);
  }
}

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

/// Writes the passes of `record` from its floats. Gives the bits of its largest
/// magnitude, and whether it needs the second pass.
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
  b.branch(
      isSpread,
      [&] {
        roundPass(1, rest, findLargest(rest), word(1));
        return Exprs();
      },
      [&] {
        // Another row of the tile may need the pass.
        static_assert(Scratch::Advance == 3 && Scratch::NumFields == 4);
        b.store(b.words({0, 0, 0, 1}), scratch.buffer,
                scratch.getHeader(record, b.index(1)));
        return Exprs();
      });
  return {largest.bitcast(i32), isSpread};
}

/// Gives whether the integers cannot stand for the row.
Expr PrepareKernel::roundRow(Expr row, function_ref<Expr(Expr)> getRecord) {
  Expr no = b.constant(b.getI1Type(), 0);
  Exprs found = b.loop(b.index(0), blocks.count, 1, {word(0), no},
                       [&](Expr block, const Exprs &sofar) {
                         Exprs own = roundBlock(row, block, getRecord(block));
                         return Exprs{sofar[0].max(own[0]), sofar[1] | own[1]};
                       });
  // The second pass rounds to a fraction of the first one's unit. If most of
  // the row is too small even for that, it is left to the floats.
  Expr largest = found[0].bitcast(f32);
  Expr threshold = largest * largest.like(0.5 / getLimit() / getMaxSpread());
  Expr votes =
      b.loop(b.index(0), b.select(found[1], blocks.count, b.index(0)), 1,
             {word(0)}, [&](Expr block, const Exprs &votes) {
               return Exprs{votes[0] + vote(loadBlock(row, block), threshold)};
             })[0];
  Expr isInRange = (largest.like(kMinLargest) < largest) &
                   (largest < largest.like(kMaxLargest));
  return b.select(isInRange, word(0) < votes, word(0) < found[0]);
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

    bool tilesFloats =
        spec.getOperand(/*isSingleRow=*/false) == Operand::Floats;
    Expr needsFloats = numRows < b.index(2);
    if (!tilesFloats)
      needsFloats = roundRow(row, getRecord);
    else if (spec.getOperand(/*isSingleRow=*/true) != Operand::Floats)
      needsFloats = b.branch(
          needsFloats, [&] { return Exprs{roundRow(row, getRecord)}; },
          [&] { return Exprs{needsFloats}; })[0];
    b.store(b.select(needsFloats, word(1), word(0)), scratch.buffer,
            scratch.getNeedsFloats(row));
    b.when(tilesFloats ? needsFloats | (b.index(1) < numRows) : needsFloats,
           [&] {
             b.loop(b.index(0), blocks.count, 1, [&](Expr block) {
               copyBlock(row, block, scratch.buffer,
                         scratch.getFloats(getRecord(block)));
             });
           });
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
