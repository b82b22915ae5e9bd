// Reads a weight in the byte order of husk/Support/FragmentLayout.h.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_TILE_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_TILE_H

#include "Kernels.h"

namespace husk::cuda {

/// The parts of a packed weight in global memory.
class Weight {
public:
  /// Strips count from `firstStrip` on, unless that is null.
  Weight(DeviceBuilder &b, const FragmentLayout &layout, Expr start, Expr tiles,
         Expr firstStrip = {})
      : b(b), layout(layout), start(start), tiles(tiles),
        firstStrip(firstStrip) {}

  Expr getTable() const { return start; }
  Expr getStrip(Expr strip) const;
  Expr getTile(Expr strip, Expr tile) const;

  /// Calls `visit(input column, factor)` for a stored column, or `pad` if it is
  /// padding. The factor is null if the layout has none.
  void findSource(Expr stored, Expr columns,
                  llvm::function_ref<void(Expr, Expr)> visit,
                  llvm::function_ref<void()> pad) const;

  DeviceBuilder &b;
  const FragmentLayout &layout;

private:
  Expr start, tiles, firstStrip;
};

/// For each plane, its f32 in each of a lane's rows, or nothing.
using Planes = std::array<Exprs, kPlanes.size()>;

/// One lane's share of a tile, in shared or in global memory. It loads each
/// part when that is first needed, so it must be used within one block of IR.
class Tile {
public:
  /// `rowPlanes` is what `loadRowPlanes` has given.
  Tile(const Weight &weight, Expr start, Expr lane, Planes rowPlanes)
      : b(weight.b), layout(weight.layout), table(weight.getTable()),
        start(start), lane(lane), planes(std::move(rowPlanes)) {}

  /// The planes at the head of a strip, if the layout has them there.
  static Planes loadRowPlanes(const Weight &weight, Expr strip, Expr lane);

  const Planes &getPlanes(int64_t step);

  /// `rest`, with the code of `value` at bit 0. `copies` has a 1 at each bit
  /// where a code should go: those of the later values that lie there come too.
  /// With a book it must be 1.
  Expr getCodes(int64_t step, int64_t value, uint32_t copies, Expr rest);
  /// The word with the slice of `width` bits of a code, shifted so that the
  /// slice starts at `bit`. The other bits are those of its neighbours.
  Expr getSlice(int64_t width, int64_t step, int64_t value, int64_t bit);
  /// For 8-bit floats: `value` and the next, each with the sign and the last
  /// exponent bit where a 16-bit float of `type` has them.
  Expr getFloat8Pair(int64_t step, int64_t value, mlir::Type type);

  /// An element of the weight, in f32.
  Expr decode(int64_t step, int64_t value);

private:
  Expr decodeValue(int64_t step, int64_t value);
  Exprs loadCodedPlane(int64_t column, Plane plane);
  Expr loadFromBook(int64_t step, int64_t value);

  DeviceBuilder &b;
  const FragmentLayout &layout;
  /// The first is also where the weight starts.
  Expr table, start, lane;
  Planes planes;
  /// The span that `planes` are of, and each vector by its offset.
  int64_t span = -1;
  llvm::SmallDenseMap<int64_t, Expr> vectors;
};

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_TILE_H
