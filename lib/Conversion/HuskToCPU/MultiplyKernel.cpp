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
        product(b, spec, decoder, scratch, sums, kPieceWords) {}

  void generate();

private:
  /// Some blocks of the band that starts with `panel`, which are in the stage.
  struct Piece {
    Expr panel, first, end;
    /// The first run of the band's sums.
    Expr firstRun;
  };

  void stream(Operand operand, int64_t rows, Expr allRows, Expr firstRow);
  void multiplySweep(Operand operand, Expr firstRow);
  void multiplyTile(Operand operand, const Piece &piece, Expr tileStart,
                    Expr firstRow);
  void addBlocks(Operand operand, Expr first, Expr last,
                 function_ref<TileBlock(Expr block)> locate);
  void clear(Expr runs);
  void finish(Expr panel, Expr firstRow, Expr rows, Expr firstRun,
              int64_t stride);
  SmallVector<Strip> getBandStrips(Expr panel, Expr block) const;
  Expr applyEpilogue(Expr sum, Expr rowStart, Expr firstOutput, Expr valid);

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
void MultiplyKernel::finish(Expr panel, Expr firstRow, Expr rows, Expr firstRun,
                            int64_t stride) {
  Expr firstOutput = panel * kPanelRows, valid = numOutputs - firstOutput;
  b.loop(b.index(0), rows, 1, [&](Expr row) {
    Expr sum = b.load(sums, (firstRun + row * stride) * kPanelRows, kPanelRows);
    Expr start = (firstRow + row) * numOutputs;
    if (!spec.isIntegerProduct())
      sum =
          applyEpilogue(sum.bitcast(b.getF32Type()), start, firstOutput, valid);
    b.store(sum, output, start + firstOutput, valid);
  });
}

Expr MultiplyKernel::applyEpilogue(Expr sum, Expr rowStart, Expr firstOutput,
                                   Expr valid) {
  Expr zero = b.index(0);
  Expr start =
      b.select(zero < (epilogue & Epilogue::kResidual), rowStart, zero);
  sum = b.branch(
      zero < (epilogue & Epilogue::kBias),
      [&] {
        return Exprs{
            sum + b.widen(b.load(bias, start + firstOutput, kPanelRows, valid),
                          spec.activation)};
      },
      [&] { return Exprs{sum}; })[0];
  if (spec.then)
    sum = computeActivation(
        b, *spec.then,
        b.widen(b.narrow(sum, spec.activation), spec.activation));
  return b.narrow(sum, spec.activation);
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
void MultiplyKernel::stream(Operand operand, int64_t rows, Expr allRows,
                            Expr firstRow) {
  Expr zero = b.index(0), length = (end - begin).ceilDiv(kStreams);
  Expr tileStart = scratch.getTileStart(firstRow);
  // Only floats serve a row that has others beside it.
  Scratch::Tile tile = operand == Operand::Floats
                           ? scratch.getTile(tileStart)
                           : Scratch::Tile{zero, allRows};
  b.loop(begin, begin + length, 1, [&](Expr first) {
    // A part that has run out repeats the last panel.
    auto getPanel = [&](Expr part) {
      return (first + part * length).min(end + -1);
    };
    b.loop(zero, allRows, rows, [&](Expr done) {
      Expr row = firstRow + done.min(allRows + -rows);
      clear(b.index(kStreams * rows));
      addBlocks(operand, zero, blocks.count, [&](Expr block) {
        TileBlock at{operand, rows, tile.getRecord(block, row - tileStart),
                     {},      {},   {},
                     zero};
        for (int64_t part = 0; part < kStreams; ++part)
          at.strips.append(decoder.getStrips(getPanel(b.index(part)), block));
        return at;
      });
      b.loop(zero, b.index(kStreams), 1, [&](Expr part) {
        finish(getPanel(part), row, b.index(rows), part, kStreams);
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
        finish(own, firstRow, rows, firstRun + own - panel, bandPanels);
      });
    });
  });
}

void MultiplyKernel::generate() {
  Expr zero = b.index(0), one = b.index(1);
  if (Operand operand = spec.getOperand(/*isSingleRow=*/true);
      operand != Operand::Floats)
    b.when((zero < numRows) & (numRows < b.index(2)),
           [&] { stream(operand, 1, one, zero); });
  Operand tiled = spec.getOperand(/*isSingleRow=*/false);
  bool isPlain = tiled != Operand::Floats &&
                 spec.layout.coding == Coding::Integer && !spec.layout.book;
  int64_t streamed = isPlain ? spec.getTileRows() : 1;
  for (int64_t rows = 2; rows <= streamed; rows *= 2)
    b.when((b.index(rows - 1) < numRows) &
               (numRows < std::min(2 * rows, streamed + 1)),
           [&] { stream(tiled, rows, numRows, zero); });
  b.when(b.index(streamed) < numRows, [&] {
    b.loop(zero, numRows, kSweepRows,
           [&](Expr firstRow) { multiplySweep(tiled, firstRow); });
  });
  if (spec.isIntegerProduct())
    return;
  b.loop(zero, numRows, 1, [&](Expr row) {
    Expr needsFloats = b.load(scratch.buffer, scratch.getNeedsFloats(row));
    b.when(needsFloats.like(0.0) < needsFloats,
           [&] { stream(Operand::Floats, 1, one, row); });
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
       {"bias", stored},
       {"output", spec.isIntegerProduct() ? types.getI32Type() : stored}},
      spec.isRouted);
  Expr outputs = builder.argument("outputs");
  forEachGroup(
      builder, [&](Expr) { return outputs.ceilDiv(spec.getBandRows()); },
      outputs,
      [&](const RowGroup &group) {
        group.enterRows("output", outputs);
        Scratch::enter(group, spec.layout);
        MultiplyKernel(builder, spec, group).generate();
      });
}
