// Multiplies tiles of an input by a weight that is decoded to floats.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "FloatProduct.h"

using namespace mlir;
using namespace husk;

static constexpr int64_t kTaskTiles = TransposedTiling::kTaskTiles;

static void copyTiles(KernelBuilder &b, const KernelSpec &spec) {
  constexpr int64_t kPanelRows = PackedLayout::kPanelRows;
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

void husk::generateTileKernel(ModuleOp module, StringRef name,
                              const KernelSpec &spec) {
  KernelBuilder b(module, name, spec.unit, {"rows", "outputs"},
                  {{"input", KernelBuilder::getStorageType(spec.activation)},
                   {"tiles", Float32Type::get(module.getContext())}},
                  spec.isRouted);
  int64_t tileRows = TransposedTiling(spec.unit).tileRows;
  forEachGroup(
      b, [&](Expr rows) { return rows.ceilDiv(tileRows); }, {},
      [&](const RowGroup &group) {
        group.enterRows("input", b.argument("outputs"));
        group.enterTiles(tileRows, b.argument("outputs"));
        copyTiles(b, spec);
      });
}

void FloatProduct::forEachGroup(KernelBuilder &b, const VectorUnit &unit,
                                Expr inputs, Expr outputs, Expr tasksAcross,
                                function_ref<void(const RowGroup &)> body) {
  int64_t tileRows = TransposedTiling(unit).tileRows;
  husk::forEachGroup(
      b,
      [&](Expr rows) {
        return rows.ceilDiv(kTaskTiles * tileRows) * tasksAcross;
      },
      outputs,
      [&](const RowGroup &group) {
        group.enterTiles(tileRows, inputs);
        group.enterRows("output", outputs);
        body(group);
      });
}

FloatProduct::FloatProduct(KernelBuilder &b, const VectorUnit &unit,
                           Expr inputs)
    : b(b), lanes(unit.lanes), tileRows(TransposedTiling(unit).tileRows),
      numPanels(inputs.ceilDiv(kPanelRows)),
      stage(b.allocate(kStagePanels * kPanelRows * kTaskColumns)),
      sums(b.allocate(kTaskTiles * tileRows * kTaskColumns)) {}

/// The shuffles stay within 128
/// bits, where they are cheap on every processor.
void FloatProduct::storeTurned(ArrayRef<Expr> columns, Expr place,
                               int64_t stride) {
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
                  stage, place + (quad + row) * stride * kTaskColumns);
  }
}

void FloatProduct::multiplyTile(Expr tileStart, Expr panels, Expr firstSum) {
  constexpr int64_t kUnrolled = 4;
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

void FloatProduct::generate(Expr tasksAcross) {
  Expr zero = b.index(0);
  int64_t tileSums = tileRows * kTaskColumns;
  b.loop(b.argument("first"), b.argument("end"), 1, [&](Expr task) {
    Expr firstTile = task / tasksAcross * kTaskTiles;
    Expr across = task - task / tasksAcross * tasksAcross;
    Expr rows =
        (numRows - firstTile * tileRows).min(b.index(kTaskTiles * tileRows));
    Expr numTiles = rows.ceilDiv(tileRows);
    b.loop(zero, numTiles * tileSums, kTaskColumns, [&](Expr place) {
      b.store(b.words(SmallVector<int32_t>(kTaskColumns, 0)), sums, place);
    });

    b.loop(zero, numPanels, kStagePanels, [&](Expr firstPanel) {
      Expr panels = (numPanels - firstPanel).min(b.index(kStagePanels));
      decode(across, firstPanel, panels);
      b.loop(zero, numTiles, 1, [&](Expr tile) {
        Expr run = (firstTile + tile) * numPanels + firstPanel;
        multiplyTile(run * (tileRows * kPanelRows), panels, tile * tileSums);
      });
    });
    finish(across, firstTile * tileRows, rows);
  });
}
