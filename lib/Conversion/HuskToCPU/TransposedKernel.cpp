// Generates the kernels of `input @ weight`, the gradient of a product's input.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Decoder.h"

using namespace mlir;
using namespace husk;

static constexpr int64_t kPanelRows = PackedLayout::kPanelRows;
static constexpr int64_t kStepColumns = PackedLayout::kStepColumns;
static constexpr int64_t kTaskColumns = TransposedTiling::kTaskColumns;
static constexpr int64_t kTaskTiles = TransposedTiling::kTaskTiles;
static constexpr int64_t kTaskSteps = kTaskColumns / kStepColumns;
/// The panels that are decoded at a time. They take half of a first-level cache
/// of 32 KB.
static constexpr int64_t kStagePanels = 8;

void husk::generateTileKernel(ModuleOp module, StringRef name,
                              const KernelSpec &spec) {
  KernelBuilder b(module, name, spec.unit, {"rows", "outputs"},
                  {{"input", KernelBuilder::getStorageType(spec.activation)},
                   {"tiles", Float32Type::get(module.getContext())}});
  int64_t tileRows = TransposedTiling(spec.unit).tileRows;
  Expr zero = b.index(0), numRows = b.argument("rows"),
       width = b.argument("outputs");
  Expr numPanels = width.ceilDiv(kPanelRows);
  b.loop(b.argument("first"), b.argument("end"), 1, [&](Expr tile) {
    b.loop(zero, b.index(tileRows), 1, [&](Expr own) {
      // The last tile repeats the last row, whose sums it does not store.
      Expr start = (tile * tileRows + own).min(numRows + -1) * width;
      b.loop(zero, numPanels, 1, [&](Expr panel) {
        Expr first = panel * kPanelRows;
        Expr run = b.load(b.argument("input"), start + first, kPanelRows,
                          width - first);
        b.store(b.widen(run, spec.activation), b.argument("tiles"),
                ((tile * numPanels + panel) * tileRows + own) * kPanelRows);
      });
    });
  });
}

namespace {

/// The sum runs over the weight's rows, which the packed copy has side by side
/// in a register, and the scales change along it. So a piece of the weight is
/// decoded to floats and turned, once, and then multiplied by every tile.
class TransposedKernel {
public:
  TransposedKernel(KernelBuilder &b, const KernelSpec &spec)
      : b(b), spec(spec), tileRows(TransposedTiling(spec.unit).tileRows),
        blockSteps(spec.layout.getBlockColumns() / kStepColumns),
        numRows(b.argument("rows")),
        numPanels(b.argument("outputs").ceilDiv(kPanelRows)),
        tiles(b.argument("tiles")), output(b.argument("output")),
        blocks(b, spec.layout, b.argument("columns")),
        decoder(b, spec, blocks, b.argument("weight")),
        numSteps(blocks.count * blockSteps),
        stage(b.allocate(kStagePanels * kPanelRows * kTaskColumns)),
        sums(b.allocate(kTaskTiles * tileRows * kTaskColumns)) {}

  void generate();

private:
  void decode(Expr panel, Expr step, Expr place);
  void storeTurned(ArrayRef<Expr> columns, Expr place);
  void multiplyTile(Expr tileStart, Expr panels, Expr firstSum);
  void finish(Expr firstStep, Expr firstRow, Expr rows);

  Expr loadFloats(Expr words, Expr position, int64_t count) {
    return b.load(words, position, count).bitcast(b.getF32Type());
  }
  void storeFloats(Expr floats, Expr words, Expr position) {
    b.store(floats.bitcast(b.getI32Type()), words, position);
  }

  KernelBuilder &b;
  const KernelSpec &spec;
  int64_t tileRows, blockSteps;
  Expr numRows, numPanels, tiles, output;
  Blocks blocks;
  Decoder decoder;
  Expr numSteps;
  /// Rows of the weight, and of the output, in the task's columns.
  Expr stage, sums;
};

} // namespace

/// Stores four `columns` as rows of the stage. The shuffles stay within 128
/// bits, where they are cheap on every processor.
void TransposedKernel::storeTurned(ArrayRef<Expr> columns, Expr place) {
  int64_t lanes = spec.unit.lanes;
  auto pick = [&](Expr low, Expr high, std::array<int64_t, 4> pattern) {
    SmallVector<int64_t> places;
    for (int64_t quad = 0; quad < lanes; quad += 4)
      for (int64_t chosen : pattern)
        places.push_back(quad + chosen % 4 + chosen / 4 * lanes);
    return low.shuffle(high, places);
  };
  for (int64_t row = 0; row < 4; ++row) {
    int64_t even = row / 2 * 2, own = row % 2 * 2;
    std::array<int64_t, 4> pairs = {even, even + 4, even + 1, even + 5};
    Expr turned = pick(pick(columns[0], columns[1], pairs),
                       pick(columns[2], columns[3], pairs),
                       {own, own + 1, own + 4, own + 5});
    for (int64_t quad = 0; quad < lanes; quad += 4)
      storeFloats(turned.shuffle(turned, {quad, quad + 1, quad + 2, quad + 3}),
                  stage, place + (quad + row) * kTaskColumns);
  }
}

/// `step` counts through all blocks of the panel.
void TransposedKernel::decode(Expr panel, Expr step, Expr place) {
  Expr block = step / blockSteps, own = step - block * blockSteps;
  // Panels lie too far apart for the processor to foresee.
  int64_t bytes = spec.layout.getStepBytes();
  Strip ahead = decoder.getStrips(panel + kStagePanels, block).front();
  decoder.prefetch(ahead.codes + own * bytes, bytes);
  decoder.prefetch(ahead.planes, spec.layout.getCodesStart());

  for (const Strip &strip : decoder.getStrips(panel, block)) {
    Exprs columns;
    for (int64_t column = 0; column < kStepColumns; ++column)
      columns.push_back(decoder.load(Operand::Floats, strip, own, column));
    for (int64_t first = 0; first < kStepColumns; first += 4)
      storeTurned(ArrayRef(columns).slice(first, 4),
                  place + (strip.firstRow * kTaskColumns + first));
  }
}

void TransposedKernel::multiplyTile(Expr tileStart, Expr panels,
                                    Expr firstSum) {
  constexpr int64_t kUnrolled = 4;
  int64_t lanes = spec.unit.lanes;
  Expr zero = b.index(0);
  b.loop(zero, b.index(kTaskColumns), 2 * lanes, [&](Expr column) {
    auto locate = [&](int64_t sum) {
      return firstSum + column + (sum / 2 * kTaskColumns + sum % 2 * lanes);
    };
    auto addRows = [&](Expr panel, Expr first, Exprs running) {
      Expr inputs = tileStart + panel * (tileRows * kPanelRows) + first;
      Expr weights = (panel * kPanelRows + first) * kTaskColumns + column;
      for (int64_t row = 0; row < kUnrolled; ++row) {
        for (int64_t sum = 0; sum < 2 * tileRows; ++sum) {
          Expr input = b.load(tiles, inputs + (sum / 2 * kPanelRows + row));
          Expr weight = loadFloats(
              stage, weights + (row * kTaskColumns + sum % 2 * lanes), lanes);
          running[sum] = b.fma(b.splat(input, lanes), weight, running[sum]);
        }
      }
      return running;
    };
    Exprs totals;
    for (int64_t sum = 0; sum < 2 * tileRows; ++sum)
      totals.push_back(loadFloats(sums, locate(sum), lanes));
    totals =
        b.loop(zero, panels, 1, totals, [&](Expr panel, const Exprs &outer) {
          return b.loop(zero, b.index(kPanelRows), kUnrolled, outer,
                        [&](Expr first, Exprs running) {
                          return addRows(panel, first, std::move(running));
                        });
        });
    for (int64_t sum = 0; Expr total : totals)
      storeFloats(total, sums, locate(sum++));
  });
}

void TransposedKernel::finish(Expr firstStep, Expr firstRow, Expr rows) {
  b.loop(firstStep, (firstStep + kTaskSteps).min(numSteps), 1, [&](Expr step) {
    Expr block = step / blockSteps;
    std::pair<Expr, Expr> range = blocks.getColumns(block);
    Expr column = range.first + (step - block * blockSteps) * kStepColumns;
    b.loop(b.index(0), rows, 1, [&](Expr row) {
      Expr place = row * kTaskColumns + (step - firstStep) * kStepColumns;
      decoder.storeStep(loadFloats(sums, place, kStepColumns), output,
                        (firstRow + row) * blocks.columns, column,
                        range.second - column);
    });
  });
}

void TransposedKernel::generate() {
  Expr zero = b.index(0), tasksAcross = numSteps.ceilDiv(kTaskSteps);
  int64_t tileSums = tileRows * kTaskColumns;
  b.loop(b.argument("first"), b.argument("end"), 1, [&](Expr task) {
    Expr firstTile = task / tasksAcross * kTaskTiles;
    Expr firstStep = (task - task / tasksAcross * tasksAcross) * kTaskSteps;
    Expr rows =
        (numRows - firstTile * tileRows).min(b.index(kTaskTiles * tileRows));
    Expr numTiles = rows.ceilDiv(tileRows);
    b.loop(zero, numTiles * tileSums, kTaskColumns, [&](Expr place) {
      b.store(b.words(SmallVector<int32_t>(kTaskColumns, 0)), sums, place);
    });

    b.loop(zero, numPanels, kStagePanels, [&](Expr firstPanel) {
      Expr panels = (numPanels - firstPanel).min(b.index(kStagePanels));
      b.loop(zero, panels, 1, [&](Expr panel) {
        // The last task repeats the last step, whose sums it does not store.
        b.loop(zero, b.index(kTaskSteps), 1, [&](Expr step) {
          decode(firstPanel + panel, (firstStep + step).min(numSteps + -1),
                 panel * (kPanelRows * kTaskColumns) + step * kStepColumns);
        });
      });
      b.loop(zero, numTiles, 1, [&](Expr tile) {
        Expr run = (firstTile + tile) * numPanels + firstPanel;
        multiplyTile(run * (tileRows * kPanelRows), panels, tile * tileSums);
      });
    });
    finish(firstStep, firstTile * tileRows, rows);
  });
}

void husk::generateTransposedKernel(ModuleOp module, StringRef name,
                                    const KernelSpec &spec) {
  Builder types(module);
  KernelBuilder builder(
      module, name, spec.unit, {"rows", "outputs", "columns"},
      {{"tiles", types.getF32Type()},
       {"weight", types.getI8Type()},
       {"output", KernelBuilder::getStorageType(spec.activation)}});
  TransposedKernel(builder, spec).generate();
}
