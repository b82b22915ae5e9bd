// The buffer between the two kernels of a dequant-matmul.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCPU_SCRATCH_H
#define HUSK_LIB_CONVERSION_HUSKTOCPU_SCRATCH_H

#include "Decoder.h"

namespace husk {

/// The prepared activations, in 32-bit words. Each block of each row has a
/// record: its floats if the kernel multiplies those, and two passes of a
/// header and integers. The first pass is the floats rounded, and the second,
/// where the block has outliers, is what that rounding left over. The records
/// of a tile's rows are interleaved, so a tile reads streams. Each part of the
/// records lies apart, since the floats and the second integers are seldom
/// written, and so take no room in a cache.
///
/// The integers have 16 bits. As `Operand::Bytes` they are all the low digits
/// of the block, and then the high ones.
class Scratch {
public:
  /// The words of a header.
  enum Field : uint8_t {
    /// What one unit of the integers is worth, as f32. It is zero in a second
    /// pass that the row does not need.
    Unit,
    /// The sum of the integers, and that sum times the unit as f32.
    Sum,
    ScaledSum,
    /// The distance to the next pass that the row needs, in passes.
    Advance,
    NumFields
  };
  static constexpr int64_t kPasses = 2;

  /// The size of the buffer, for each row of the input.
  static int64_t getRowWords(const PackedLayout &layout, int64_t columns) {
    return layout.getNumGroups(columns) * layout.getBlocksPerGroup(columns) *
               getBlockWords(layout) +
           PackedLayout::kClasses;
  }
  /// Makes the argument "scratch" that of `group`.
  static void enter(const RowGroup &group, const PackedLayout &layout) {
    group.enterRows("scratch",
                    Blocks(group.b, layout, group.b.argument("columns")).count *
                            getBlockWords(layout) +
                        PackedLayout::kClasses);
  }

  /// The records of one tile.
  struct Tile {
    Expr getRecord(Expr block, Expr row) const {
      return first + block * rows + row;
    }
    Expr first, rows;
  };

  Scratch(KernelBuilder &builder, const KernelSpec &spec, const Blocks &blocks,
          Expr buffer, Expr rows)
      : buffer(buffer), blockColumns(spec.layout.getBlockColumns()),
        integerWords(blockColumns / (spec.hasOneDigit() ? 4 : 2)),
        tileRows(builder.index(spec.getTileRows())), rows(rows),
        numBlocks(blocks.count), numRecords(rows * numBlocks) {}

  /// The first row of the tile that has `row`.
  Expr getTileStart(Expr row) const { return row / tileRows * tileRows; }
  Tile getTile(Expr start) const {
    return {start * numBlocks, (rows - start).min(tileRows)};
  }

  Expr getFloats(Expr record) const { return record * blockColumns; }
  Expr getIntegers(Expr record, Expr pass) const {
    return getFloats(numRecords) + (pass * numRecords + record) * integerWords;
  }
  /// The distance from there to a digit of a later row of the tile.
  int64_t getDigitsStart(int64_t row, int64_t digit) const {
    return row * integerWords + digit * (blockColumns / 4);
  }
  Expr getHeader(Expr record, Expr pass) const {
    return numRecords * (blockColumns + kPasses * integerWords) +
           (pass * numRecords + record) * NumFields;
  }
  /// A float for each class of blocks: the sum over those blocks of the mean
  /// square of their errors, over the square of the tolerance. They are
  /// infinite if integers cannot stand for `row`.
  Expr getNoise(Expr row) const {
    return numRecords * (blockColumns + kPasses * (integerWords + NumFields)) +
           row * PackedLayout::kClasses;
  }

  Expr buffer;

private:
  static int64_t getBlockWords(const PackedLayout &layout) {
    int64_t block = layout.getBlockColumns();
    return block + kPasses * (NumFields + block / 2);
  }

  int64_t blockColumns, integerWords;
  Expr tileRows, rows, numBlocks, numRecords;
};

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOCPU_SCRATCH_H
