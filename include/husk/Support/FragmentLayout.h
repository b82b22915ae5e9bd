// The byte order of a weight that is packed for a GPU: the contract between the
// CUDA generator and the runtime. This header depends on neither MLIR nor
// torch.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_SUPPORT_FRAGMENTLAYOUT_H
#define HUSK_SUPPORT_FRAGMENTLAYOUT_H

#include "husk/Support/PackedLayout.h"

#include <numeric>

namespace husk {

/// Codes lie where `mma.sync` wants them, so that a lane decodes its own
/// 16-byte loads straight into the registers of the A operand.
///
///   weight = table book key... sources factors strip...
///   strip  = planes tile...      32 rows, for one warp
///   tile   = planes... coarse... fields... slice...  128 columns
///   planes = scale[32] zero[32] offset[32]
///   slice  = vector...           one for each of its bits
///   vector = 16 bytes for each of the 32 lanes
///
/// A strip has planes if they are constant along a row. Otherwise each tile has
/// them once for each *span* of its columns. Groups are padded to whole spans,
/// and the last strip and tile are padded too, all with zeros. Slices are those
/// of `PackedLayout`.
///
/// Planes that have codes have their coarser planes once for each *stretch* of
/// a tile, and their codes, bit after bit, once for each span. With a book, the
/// place of the slices is taken by the fields of each four rows, in the order
/// of their columns.
///
/// A lane has four rows, and 32 columns of each. Its codes come in 16 *steps*
/// of 8 *values*, and a step is its share of one A operand: two of its rows,
/// and 4 of 16 columns.
struct FragmentLayout : PackedLayout {
  static constexpr int64_t kLanes = 32, kVectorBytes = 16;
  static constexpr int64_t kStripRows = 32, kTileColumns = 128;
  static constexpr int64_t kLaneRows = 4, kSteps = 16, kStepValues = 8;
  /// The columns of one `mma.sync`.
  static constexpr int64_t kDepth = 16;

  /// Among the lane's own rows, of which the first is `lane / 4 * 4`.
  static constexpr int64_t getRow(int64_t step, int64_t value) {
    return step % 2 * 2 + value / 2 % 2;
  }
  /// From the lane's first column, which is `lane % 4 * 2`.
  static constexpr int64_t getColumn(int64_t step, int64_t value) {
    return step / 2 * kDepth + value / 4 * 8 + value % 2;
  }

  /// Whether the codes index a table that fits in registers.
  constexpr bool hasShortTable() const {
    return getTableEntries() == kShuffleEntries;
  }

  /// Where a code's slice of `width` bits starts among the lane's bits of that
  /// slice. Two adjacent values lie 16 bits apart, so that one mask leaves the
  /// pair in the halves of a register. For a short table they are adjacent
  /// nibbles instead, which is what `prmt` takes.
  constexpr int64_t getBit(int64_t width, int64_t step, int64_t value) const {
    int64_t pair = value / 2, half = value % 2;
    if (width == 8)
      return (step * 2 + pair / 2) * 32 + half * 16 + pair % 2 * 8;
    int64_t nibble = hasShortTable() ? value : half * 4 + pair;
    int64_t stepsPerWord = 4 / width;
    return step / stepsPerWord * 32 + nibble * 4 + step % stepsPerWord * width;
  }
  /// The bits of a code that lie below its slice of `width` bits.
  constexpr int64_t getLowerBits(int64_t width) const {
    return bits & ~(2 * width - 1);
  }

  constexpr int64_t getPlanesBytes() const {
    return getPlaneOffset(planes.size());
  }
  /// Where `plane` starts within the planes.
  constexpr int64_t getPlaneOffset(size_t plane) const {
    return getPlaneStart(plane) / kPanelRows * kStripRows;
  }

  /// The columns that share their planes.
  constexpr int64_t getSpan() const {
    if (group % kDepth == 0)
      return std::gcd(group, kTileColumns);
    auto getBits = [&](int64_t span) {
      return ceilDiv(group, span) *
             (span * bits + 8 * getPlanesBytes() / kStripRows);
    };
    return std::min<int64_t>({128, 64, 32, 16}, [&](int64_t a, int64_t b) {
      return getBits(a) < getBits(b);
    });
  }
  constexpr int64_t getPaddedGroup() const {
    return ceilDiv(group, getSpan()) * getSpan();
  }
  /// Whether there are `sources`: for each stored column, the input that it
  /// multiplies, or -1 for padding.
  constexpr bool hasSources() const {
    return hasOrder || getPaddedGroup() != group;
  }
  /// Whether a kernel can copy the rows of an input as they are.
  constexpr bool takesInputAsItIs(int64_t columns, int64_t elementBytes) const {
    return !hasSources() && !hasFactors && elementBytes > 1 &&
           columns * elementBytes % kVectorBytes == 0;
  }
  /// Where a column of `MeasuredWeight::codes` is stored.
  constexpr int64_t getStoredColumn(int64_t column) const {
    return group ? column / group * getPaddedGroup() + column % group : column;
  }
  constexpr int64_t getNumTiles(int64_t columns) const {
    return getStoredColumn(columns - 1) / kTileColumns + 1;
  }

  /// The columns that share their coarser planes.
  constexpr int64_t getStretch() const {
    return std::gcd(run * getPaddedGroup(), kTileColumns);
  }

  /// Where the coarser planes and the codes of `plane` are within a tile, for
  /// its `column`.
  constexpr int64_t getCoarseOffset(int64_t column, size_t plane) const {
    return (group ? kTileColumns / getSpan() * getPlanesBytes() : 0) +
           kStripRows * (column / getStretch() * getCoarseBytes() +
                         getCoarseBytes(plane));
  }
  constexpr int64_t getFieldsOffset(int64_t column, size_t plane) const {
    return getCoarseOffset(kTileColumns, 0) +
           kStripRows / 8 *
               (column / getSpan() * getCodedBits() + getCodedBits(plane));
  }
  /// Where the slice of `width` bits starts within a tile.
  constexpr int64_t getSliceOffset(int64_t width) const {
    return ceilDiv(getFieldsOffset(kTileColumns, 0), kVectorBytes) *
               kVectorBytes +
           getLowerBits(width) * kLanes * kVectorBytes;
  }
  constexpr int64_t getTileBytes() const {
    return getSliceOffset(8) +
           kStripRows * kTileColumns / kStepColumns * getStepBits() / 8;
  }
  /// Where the first tile starts within a strip.
  constexpr int64_t getTilesOffset() const {
    return group ? 0 : getPlanesBytes();
  }
  constexpr int64_t getStripBytes(int64_t tiles) const {
    return getTilesOffset() + tiles * getTileBytes();
  }

  /// The bytes that each tile adds to `sources` and to `factors`, which have a
  /// 32-bit word for each stored column.
  constexpr int64_t getSourceBytes() const {
    return hasSources() ? 4 * kTileColumns : 0;
  }
  constexpr int64_t getFactorBytes() const {
    return hasFactors ? 4 * kTileColumns : 0;
  }
};

} // namespace husk

#endif // HUSK_SUPPORT_FRAGMENTLAYOUT_H
