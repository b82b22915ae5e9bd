// Generates the kernel that multiplies prepared activations by a packed weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "BlockProduct.h"
#include "Math.h"

using namespace mlir;
using namespace husk;

static constexpr int64_t kPanelRows = PackedLayout::kPanelRows;
/// The panels that a single row is multiplied by at once.
static constexpr int64_t kStreams = 2;
/// The decoded weights that are kept at a time, which is half of a first-level
/// cache, and the rows of the input that share them.
static constexpr int64_t kPieceWords = 4096;
static constexpr int64_t kSweepRows = 128;
/// The bands that take turns with a piece of those rows, while it is in the
/// second-level cache. Whole rows of a large model would not fit there.
static constexpr int64_t kSweepBands = 4;

namespace {

/// A single row is limited by memory, so it decodes in registers as it reads.
/// So does a single tile, if the codes are integers.
/// More rows are limited by arithmetic. So a piece of a band is decoded
/// once, into the stage, and then multiplied by tiles of a few rows each.
///
/// Where outputs come out too small beside the error that rounding brings, they
/// are stored as NaN. In the end those are computed again, in floats.
class MultiplyKernel {
public:
  MultiplyKernel(KernelBuilder &b, const KernelSpec &spec,
                 const RowGroup &group)
      : b(b), spec(spec), bandPanels(spec.getBandRows() / kPanelRows),
        numRows(b.argument("rows")), numOutputs(b.argument("outputs")),
        begin(b.argument("first") * bandPanels),
        end((b.argument("end") * bandPanels)
                .min(numOutputs.ceilDiv(kPanelRows))),
        epilogue(b.argument("epilogue")), bias(b.argument("bias")),
        output(b.argument("output")),
        blocks(b, spec.layout, b.argument("columns")),
        scratch(b, spec, blocks, b.argument("scratch"), numRows),
        decoder(b, spec, blocks, b.argument("weight"),
                group.getFirstPanel(numOutputs)),
        sums(b.allocate(kSweepBands * kSweepRows * spec.getBandRows())),
        doubts(b.allocate(kSweepRows)),
        product(b, spec, decoder, scratch, sums, kPieceWords) {}

  void generate();

private:
  /// Some blocks of the band that starts with `panel`, which are in the stage.
  struct Piece {
    Expr panel, first, end;
    /// The first run of the band's sums.
    Expr firstRun;
  };

  void stream(Operand operand, int64_t rows, Expr allRows);
  void multiplySweep(Operand operand, Expr firstRow);
  void multiplyTile(Operand operand, const Piece &piece, Expr tileStart,
                    Expr firstRow);
  void addBlocks(Operand operand, Expr first, Expr last,
                 function_ref<TileBlock(Expr block)> locate);
  void clear(Expr runs);
  void finish(Operand operand, Expr panel, Expr firstRow, Expr rows,
              Expr firstRun, int64_t stride);
  void repair(Expr row);
  SmallVector<Strip> getBandStrips(Expr panel, Expr block) const;
  Expr addBias(Expr sum, Expr rowStart, Expr firstOutput, Expr valid);
  Expr check(Expr sum, Expr row, Expr energies, Expr valid);

  KernelBuilder &b;
  const KernelSpec &spec;
  int64_t bandPanels;
  /// The range is in panels.
  Expr numRows, numOutputs, begin, end, epilogue, bias, output;
  Blocks blocks;
  Scratch scratch;
  Decoder decoder;
  /// The sums so far, in runs of a panel's outputs.
  Expr sums;
  /// For the rows modulo `kSweepRows`, whether any has such outputs.
  Expr doubts;
  BlockProduct product;
};

} // namespace

void MultiplyKernel::clear(Expr runs) {
  b.loop(b.index(0), runs, 1, [&](Expr run) {
    b.store(b.words(SmallVector<int32_t>(kPanelRows, 0)), sums,
            run * kPanelRows);
  });
}

/// A band that runs past the weight repeats the last panel.
SmallVector<Strip> MultiplyKernel::getBandStrips(Expr panel, Expr block) const {
  SmallVector<Strip> strips = decoder.getStrips(panel, block);
  for (int64_t next = 1; next < bandPanels; ++next)
    strips.append(decoder.getStrips((panel + next).min(end + -1), block));
  return strips;
}

/// Applies the epilogue to `rows` runs of the sums, `stride` apart, and stores
/// them as outputs of `panel`.
void MultiplyKernel::finish(Operand operand, Expr panel, Expr firstRow,
                            Expr rows, Expr firstRun, int64_t stride) {
  Expr firstOutput = panel * kPanelRows, valid = numOutputs - firstOutput;
  bool isRounded = spec.roundsInput() && operand != Operand::Floats;
  Expr energies = isRounded ? decoder.loadEnergies(panel) : Expr();
  b.loop(b.index(0), rows, 1, [&](Expr row) {
    Expr sum = b.load(sums, (firstRun + row * stride) * kPanelRows, kPanelRows);
    Expr start = (firstRow + row) * numOutputs;
    if (spec.isIntegerProduct())
      return b.store(sum, output, start + firstOutput, valid);
    sum = addBias(sum.bitcast(b.getF32Type()), start, firstOutput, valid);
    if (isRounded)
      sum = check(sum, firstRow + row, energies, valid);
    if (spec.then)
      sum = computeActivation(
          b, *spec.then,
          b.widen(b.narrow(sum, spec.activation), spec.activation));
    b.store(b.narrow(sum, spec.activation), output, start + firstOutput, valid);
  });
}

Expr MultiplyKernel::addBias(Expr sum, Expr rowStart, Expr firstOutput,
                             Expr valid) {
  Expr zero = b.index(0);
  Expr start =
      b.select(zero < (epilogue & Epilogue::kResidual), rowStart, zero);
  return b.branch(
      zero < (epilogue & Epilogue::kBias),
      [&] {
        return Exprs{
            sum + b.widen(b.load(bias, start + firstOutput, kPanelRows, valid),
                          spec.activation)};
      },
      [&] { return Exprs{sum}; })[0];
}

/// `sum`, or NaN if its squares are less than those that its errors can be
/// expected to have, over the tolerance.
Expr MultiplyKernel::check(Expr sum, Expr row, Expr energies, Expr valid) {
  static_assert(PackedLayout::kClasses == kPanelRows);
  Expr noise = b.load(scratch.buffer, scratch.getNoise(row), kPanelRows)
                   .bitcast(b.getF32Type());
  Expr shown = b.select(b.mask(kPanelRows, valid), sum, sum.like(0.0));
  Expr excess = sumLanes(b, noise * energies - shown * shown);
  return b.branch(
      excess < excess.like(std::numeric_limits<float>::min()),
      [&] { return Exprs{sum}; },
      [&] {
        b.store(b.constant(b.getI32Type(), 1), doubts, row & (kSweepRows - 1));
        return Exprs{sum.like(std::numeric_limits<double>::quiet_NaN())};
      })[0];
}

/// Computes the panels of `row` that start with NaN from the input's own
/// floats.
void MultiplyKernel::repair(Expr row) {
  Expr zero = b.index(0), one = b.index(1);
  Expr floats = b.allocate(spec.layout.getBlockColumns());
  b.loop(begin, end, 1, [&](Expr panel) {
    Expr stored = b.load(output, row * numOutputs + panel * kPanelRows);
    Expr first = b.widen(b.splat(stored, spec.unit.lanes), spec.activation)[0];
    b.when(b.emit<arith::CmpFOp>(arith::CmpFPredicate::UNO, first, first), [&] {
      clear(one);
      b.loop(zero, blocks.count, 1, [&](Expr block) {
        decoder.copyInputs(b.argument("input"), row, block, floats);
        product.add({Operand::Floats,
                     1,
                     {},
                     {},
                     decoder.getStrips(panel, block),
                     {},
                     zero,
                     floats});
      });
      finish(Operand::Floats, panel, row, one, zero, 1);
    });
  });
}

/// Multiplies the blocks from `first` to `last`. Integers go through each pass
/// that any of the rows needs, so outliers cost no branch and no other code.
void MultiplyKernel::addBlocks(Operand operand, Expr first, Expr last,
                               function_ref<TileBlock(Expr)> locate) {
  if (operand == Operand::Floats)
    return b.loop(first, last, 1,
                  [&](Expr block) { product.add(locate(block)); });
  static_assert(Scratch::kPasses == 2);
  b.walk(first * 2, last * 2, [&](Expr position) {
    TileBlock at = locate(position >> 1);
    at.pass = position & 1;
    Expr advance = product.loadField(at, 0, Scratch::Advance);
    for (int64_t row = 1; row < at.rows; ++row)
      advance = advance.min(product.loadField(at, row, Scratch::Advance));
    // This adds zero. If LLVM could tell, it would move a tile's sums into
    // registers that it does not have, and store each twice.
    if (at.rows > 1)
      at.sums = at.sums + (advance >> 2).convert(b.getIndexType());
    product.add(at);
    return position + advance.convert(b.getIndexType());
  });
}

/// Multiplies `allRows` rows of one tile, `rows` at a time. The last of those
/// may overlap the ones before. A core reads several streams faster than one.
/// So this cuts the range into parts, and walks them all at once.
void MultiplyKernel::stream(Operand operand, int64_t rows, Expr allRows) {
  Expr zero = b.index(0), length = (end - begin).ceilDiv(kStreams);
  Scratch::Tile tile{zero, allRows};
  b.loop(begin, begin + length, 1, [&](Expr first) {
    // A part that has run out repeats the last panel.
    auto getPanel = [&](Expr part) {
      return (first + part * length).min(end + -1);
    };
    b.loop(zero, allRows, rows, [&](Expr done) {
      Expr row = done.min(allRows + -rows);
      clear(b.index(kStreams * rows));
      addBlocks(operand, zero, blocks.count, [&](Expr block) {
        TileBlock at{operand, rows, tile.getRecord(block, row), {}, {},
                     {},      zero};
        for (int64_t part = 0; part < kStreams; ++part)
          at.strips.append(decoder.getStrips(getPanel(b.index(part)), block));
        return at;
      });
      b.loop(zero, b.index(kStreams), 1, [&](Expr part) {
        finish(operand, getPanel(part), row, b.index(rows), part, kStreams);
      });
    });
  });
}

/// `firstRow` is that of the sweep.
void MultiplyKernel::multiplyTile(Operand operand, const Piece &piece,
                                  Expr tileStart, Expr firstRow) {
  // The last tile may be short. It is done in parts, one for each binary digit
  // of its height.
  Scratch::Tile tile = scratch.getTile(tileStart);
  for (int64_t rows = spec.getTileRows(); rows > 0; rows /= 2) {
    b.when(b.index(0) < (tile.rows & rows), [&] {
      Expr row = tile.rows & ~(2 * rows - 1);
      addBlocks(operand, piece.first, piece.end, [&](Expr block) {
        TileBlock at{
            operand,
            rows,
            tile.getRecord(block, row),
            {},
            getBandStrips(piece.panel, block),
            (block - piece.first) * product.getStagedWords(operand),
            (piece.firstRun + (tileStart - firstRow + row) * bandPanels) *
                kPanelRows};
        // The first tile fetches the next piece while it computes.
        b.when(tileStart < firstRow + 1, [&] {
          const PackedLayout &layout = spec.layout;
          int64_t bytes = layout.getBlockBytes() +
                          (layout.group ? layout.getCodesStart() : 0);
          for (const Strip &strip : at.strips)
            if (strip.firstRow == 0)
              decoder.prefetch(strip.codes + product.pieceBlocks * bytes,
                               bytes);
        });
        return at;
      });
    });
  }
}

void MultiplyKernel::multiplySweep(Operand operand, Expr firstRow) {
  Expr zero = b.index(0), endRow = (firstRow + kSweepRows).min(numRows);
  Expr rows = endRow - firstRow;
  b.loop(begin, end, kSweepBands * bandPanels, [&](Expr start) {
    Expr stop = (start + kSweepBands * bandPanels).min(end);
    auto forBands = [&](function_ref<void(Expr, Expr)> body) {
      b.loop(start, stop, bandPanels,
             [&](Expr panel) { body(panel, (panel - start) * rows); });
    };
    clear((stop - start).ceilDiv(bandPanels) * bandPanels * rows);
    b.loop(zero, blocks.count, product.pieceBlocks, [&](Expr first) {
      forBands([&](Expr panel, Expr firstRun) {
        Piece piece{panel, first,
                    (first + product.pieceBlocks).min(blocks.count), firstRun};
        b.loop(first, piece.end, 1, [&](Expr block) {
          product.decode(operand, getBandStrips(panel, block),
                         (block - first) * product.getStagedWords(operand));
        });
        b.loop(firstRow, endRow, spec.getTileRows(), [&](Expr tileStart) {
          multiplyTile(operand, piece, tileStart, firstRow);
        });
      });
    });
    forBands([&](Expr panel, Expr firstRun) {
      b.loop(panel, (panel + bandPanels).min(end), 1, [&](Expr own) {
        finish(operand, own, firstRow, rows, firstRun + own - panel,
               bandPanels);
      });
    });
  });
}

void MultiplyKernel::generate() {
  Expr zero = b.index(0), one = b.index(1);
  b.loop(zero, numRows.min(b.index(kSweepRows)), 1, [&](Expr row) {
    b.store(b.constant(b.getI32Type(), 0), doubts, row);
  });
  b.when((zero < numRows) & (numRows < b.index(2)),
         [&] { stream(spec.getOperand(/*isSingleRow=*/true), 1, one); });
  Operand tiled = spec.getOperand(/*isSingleRow=*/false);
  bool isPlain = tiled != Operand::Floats &&
                 spec.layout.coding == Coding::Integer && !spec.layout.book;
  int64_t streamed = isPlain ? spec.getTileRows() : 1;
  for (int64_t rows = 2; rows <= streamed; rows *= 2)
    b.when((b.index(rows - 1) < numRows) &
               (numRows < std::min(2 * rows, streamed + 1)),
           [&] { stream(tiled, rows, numRows); });
  b.when(b.index(streamed) < numRows, [&] {
    b.loop(zero, numRows, kSweepRows,
           [&](Expr firstRow) { multiplySweep(tiled, firstRow); });
  });
  if (!spec.roundsInput())
    return;
  b.loop(zero, numRows, 1, [&](Expr row) {
    Expr doubt = b.load(doubts, row & (kSweepRows - 1));
    b.when(doubt.like(0.0) < doubt, [&] { repair(row); });
  });
}

void husk::generateMultiplyKernel(ModuleOp module, StringRef name,
                                  const KernelSpec &spec) {
  Builder types(module);
  Type stored = KernelBuilder::getStorageType(spec.activation);
  KernelBuilder builder(
      module, name, spec.unit, {"rows", "outputs", "columns", "epilogue"},
      {{"scratch", types.getI32Type()},
       {"weight", types.getI8Type()},
       {"input", stored},
       {"bias", stored},
       {"output", spec.isIntegerProduct() ? types.getI32Type() : stored}},
      spec.isRouted);
  Expr outputs = builder.argument("outputs");
  forEachGroup(
      builder, [&](Expr) { return outputs.ceilDiv(spec.getBandRows()); },
      outputs,
      [&](const RowGroup &group) {
        group.enterRows("input", builder.argument("columns"));
        group.enterRows("output", outputs);
        Scratch::enter(group, spec.layout);
        MultiplyKernel(builder, spec, group).generate();
      });
}
