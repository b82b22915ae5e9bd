// Lets the kernel of a plain product serve each group of a routed one.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Routing.h"

using namespace mlir;
using gpu::Dimension;

namespace husk::cuda {

void RowGroup::enterRows(StringRef name, Expr bytes) const {
  if (matrix)
    b.rebind(name, b.at(b.argument(name), firstRow, bytes));
}

Expr RowGroup::getFirstStrip(Expr rows) const {
  static_assert(RoutedMatmulOp::kRowMultiple == FragmentLayout::kStripRows);
  return matrix ? matrix * rows.ceilDiv(FragmentLayout::kStripRows) : Expr();
}

/// The blocks of a tile share its columns.
static void clearTile(DeviceBuilder &b, const TiledOutput &output, Expr first,
                      Expr end) {
  int64_t bytes = getBytes(output.element);
  Expr threads = b.getNumBlocks(Dimension::y) * DeviceBuilder::kThreads;
  Expr own = b.getBlock(Dimension::y) * DeviceBuilder::kThreads + b.getThread();
  b.loop(first, end.min(first + output.tileRows), 1, [&](Expr row) {
    b.walk(own, output.width, [&](Expr column) {
      b.store(b.constant(output.element, 0),
              b.at(b.at(b.argument(output.name), row, output.width * bytes),
                   column * bytes));
      return column + threads;
    });
  });
}

void enterGroup(DeviceBuilder &b, const TiledOutput &output,
                function_ref<void(const RowGroup &)> body) {
  if (!b.isRouted)
    return body({b, {}, {}, {}});
  Expr zero = b.integer(0), tile = b.getBlock(Dimension::x),
       numRows = b.argument("rows"), groups = b.argument("groups");
  // What the groups so far have; and what those before the block's own have,
  // and where that ends.
  enum Carried : uint8_t { Rows, Tiles, Matrix, FirstRow, FirstTile, End };
  Exprs found = b.loop(
      zero, groups, 1, {zero, zero, zero, zero, zero, numRows},
      [&](Expr matrix, const Exprs &before) {
        Expr end = b.load(b.at(b.argument("ends"), matrix * 4), b.getI32Type())
                       .max(before[Rows])
                       .min(numRows);
        Expr tiles =
            before[Tiles] + (end - before[Rows]).ceilDiv(output.tileRows);
        Expr isReached = tile < tiles;
        return Exprs{end,
                     tiles,
                     b.select(isReached, before[Matrix], matrix + 1),
                     b.select(isReached, before[FirstRow], end),
                     b.select(isReached, before[FirstTile], tiles),
                     b.select(isReached, before[End].min(end), numRows)};
      });
  Expr own = tile - found[FirstTile];
  b.when(groups + -1 < found[Matrix], [&] {
    b.when(b.getBlock(Dimension::z) < 1, [&] {
      clearTile(b, output, found[FirstRow] + own * output.tileRows, numRows);
    });
  });
  b.when(found[Matrix] < groups, [&] {
    RowGroup group{b, found[Matrix], found[FirstRow], found[FirstTile]};
    b.renumberBlock(own);
    b.rebind("rows", found[End] - found[FirstRow]);
    group.enterRows(output.name, output.width * getBytes(output.element));
    body(group);
  });
}

} // namespace husk::cuda
