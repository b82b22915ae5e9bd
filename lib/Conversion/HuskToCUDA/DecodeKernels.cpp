// The kernels that write a weight out: all of it, or the rows asked for.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Tile.h"

using namespace mlir;
using gpu::Dimension;

namespace husk::cuda {

using Layout = FragmentLayout;

/// A lane decodes pairs from four rows. They pass through shared memory, so
/// that it can store whole vectors beside those of its neighbours.
void generateDecodeKernel(gpu::GPUModuleOp module, StringRef name,
                          const KernelSpec &spec) {
  DeviceBuilder b(module, name, {"outputs", "tiles"}, {"weight", "dense"});
  Expr outputs = b.argument("outputs"), tiles = b.argument("tiles");
  Weight weight(b, spec.layout, b.argument("weight"), tiles);
  Expr thread = b.getThread(), lane = thread & (Layout::kLanes - 1);
  Expr top = b.getBlock(Dimension::x) * kBlockRows,
       number = b.getBlock(Dimension::y);
  int64_t bytes = getBytes(spec.activation),
          rowBytes = Layout::kTileColumns * bytes;
  Expr square = b.allocateShared(kBlockRows * rowBytes);
  // Every fourth row is written at once, each into other banks.
  auto locate = [&](Expr row, Expr offset) {
    int64_t unit = std::max(Layout::kVectorBytes, 8 * bytes);
    return b.at(square, row * rowBytes + (offset ^ ((row >> 2) & 7) * unit));
  };

  Expr firstRow = thread & ~3;
  b.when(top + firstRow < outputs, [&] {
    Expr strip = (top + thread) / Layout::kStripRows;
    Tile tile(weight, weight.getTile(strip, number), lane,
              Tile::loadRowPlanes(weight, strip, lane));
    for (int64_t step = 0; step < Layout::kSteps; ++step) {
      for (int64_t value = 0; value < Layout::kStepValues; value += 2) {
        Expr pair =
            b.join({tile.decode(step, value), tile.decode(step, value + 1)});
        Expr column = (lane & 3) * 2 + Layout::getColumn(step, value);
        b.store(pair.convert(spec.activation),
                b.at(locate(firstRow, column * bytes),
                     Layout::getRow(step, value) * rowBytes));
      }
    }
  });
  b.synchronize();

  int64_t rowVectors = rowBytes / Layout::kVectorBytes;
  Expr offset = (thread & (rowVectors - 1)) * Layout::kVectorBytes;
  Expr to = b.at(b.argument("dense"), number * rowBytes + offset);
  for (int64_t first = 0; first < kBlockRows;
       first += DeviceBuilder::kThreads / rowVectors) {
    Expr row = thread / rowVectors + first;
    b.when(top + row < outputs, [&] {
      b.store(b.load(locate(row, offset), b.getI32Type(), 4),
              b.at(to, top + row, tiles * rowBytes));
    });
  }
}

/// Four threads take the places of the lanes that have the row, for one tile.
/// Each decodes the lane's four rows and keeps one, since only constants can
/// choose among registers.
void generateRowsKernel(gpu::GPUModuleOp module, StringRef name,
                        const KernelSpec &spec) {
  DeviceBuilder b(module, name, {"outputs", "columns", "tiles"},
                  {"indices", "weight", "output"});
  Expr outputs = b.argument("outputs"), columns = b.argument("columns"),
       tiles = b.argument("tiles");
  Weight weight(b, spec.layout, b.argument("weight"), tiles);
  Expr position = b.getBlock(Dimension::x), quarter = b.getThread() & 3;
  Expr number = b.getBlock(Dimension::y) * kLookupTiles + (b.getThread() >> 2);
  int64_t bytes = getBytes(spec.activation);

  b.when(number < tiles, [&] {
    Expr index = b.load(b.at(b.argument("indices"), position, b.integer(8)),
                        b.getI64Type())
                     .convert(b.getI32Type());
    Expr row = b.select(index < 0, index + outputs, index)
                   .max(b.integer(0))
                   .min(outputs + -1);
    Expr strip = row / Layout::kStripRows;
    Expr lane = (row & (Layout::kStripRows - Layout::kLaneRows)) + quarter;
    Tile tile(weight, weight.getTile(strip, number), lane,
              Tile::loadRowPlanes(weight, strip, lane));
    Expr to = b.at(b.argument("output"), position, columns * bytes);
    Expr firstColumn = number * Layout::kTileColumns + quarter * 2;

    for (int64_t step = 0; step < Layout::kSteps; step += 2) {
      for (int64_t value : {0, 1, 4, 5}) {
        Expr chosen = tile.decode(step, value);
        for (int64_t own = 1; own < Layout::kLaneRows; ++own)
          chosen = b.select((row & 3) < own, chosen,
                            tile.decode(step + own / 2, value + own % 2 * 2));
        auto store = [&](Expr column, Expr factor) {
          b.store((factor ? chosen * factor : chosen).convert(spec.activation),
                  b.at(to, column * bytes));
        };
        weight.findSource(firstColumn + Layout::getColumn(step, value), columns,
                          store, [] {});
      }
    }
  });
}

} // namespace husk::cuda
