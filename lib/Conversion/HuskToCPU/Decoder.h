// Generates the code that reads a packed weight into registers.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCPU_DECODER_H
#define HUSK_LIB_CONVERSION_HUSKTOCPU_DECODER_H

#include "Kernels.h"

namespace husk {

/// How a row of `columns` columns is cut into blocks.
struct Blocks {
  Blocks(KernelBuilder &b, const PackedLayout &layout, Expr columns);

  Expr getGroup(Expr block) const;
  /// The first column of `block`, and the end of its group. The block's columns
  /// from there on are padding.
  std::pair<Expr, Expr> getColumns(Expr block) const;

  const PackedLayout &layout;
  Expr columns, numGroups, count;
};

/// As many rows of a panel as a register has lanes, within one block.
struct Strip {
  /// The first bytes of the block's run, of its group and of the block.
  Expr coarse, planes, codes;
  int64_t firstRow = 0;
};

/// The one place that knows what the codes of a layout mean. Every vector that
/// it gives has one row of a strip in each 32-bit lane.
class Decoder {
public:
  /// Emits what all later loads share, so make it outside any loop. Panels
  /// count from `firstPanel` on, unless that is null.
  Decoder(KernelBuilder &b, const KernelSpec &spec, const Blocks &blocks,
          Expr weight, Expr firstPanel = {});

  /// The strips that make up `block` of `panel`.
  llvm::SmallVector<Strip> getStrips(Expr panel, Expr block) const;
  /// Asks for `bytes` bytes of the weight from `start` on.
  void prefetch(Expr start, int64_t bytes);

  /// The weights of `step` from `column` on. As floats they are finished.
  /// Otherwise they are stored codes, or entries of the rounded table.
  Expr load(Operand operand, const Strip &strip, Expr step, int64_t column);
  /// The floats of one column, before any plane.
  Expr loadValues(const Strip &strip, Expr step, int64_t column);
  /// What makes integers of stored codes once they are multiplied by the
  /// spacing: the base, less an integer zero point.
  Expr loadBase(const Strip &strip);
  /// As f32, and null if the plane is absent.
  Expr loadPlane(const Strip &strip, Plane plane);
  /// What one unit of the rounded table is worth, or null.
  Expr getTableUnit() const { return tableUnit; }

  /// Those of `count` stored columns from `first` on, as floats whose mean
  /// is 1. They are zero from `valid` on.
  Expr loadStrengths(Expr first, int64_t count, Expr valid);
  Expr loadEnergies(Expr panel);
  /// Writes the floats that meet `block` in a row of `input`, or in their place
  /// the i32 of integers, to the words of `target`.
  void copyInputs(Expr input, Expr row, Expr block, Expr target);
  /// Writes `floats`, one for each stored column of a step, to the places of
  /// their input columns in a row of `output`, with their factors applied.
  void storeStep(Expr floats, Expr output, Expr rowStart, Expr first,
                 Expr valid);

private:
  /// The input columns that `count` stored columns from `first` on belong to,
  /// and their factors. Both are zero from `valid` on.
  Expr loadOrder(Expr first, int64_t count, Expr valid);
  Expr loadFactors(Expr first, int64_t count, Expr valid);
  Expr loadCodes(const Strip &strip, Expr step, int64_t column);
  Expr loadFields(const Strip &strip, Expr start, int64_t bits);
  Expr loadFromBook(const Strip &strip, Expr step, int64_t column);
  Expr loadIntegers(const Strip &strip, Expr start, PlaneType type);
  Expr loadNumbers(const Strip &strip, Expr start, PlaneType type);
  Expr loadCodedPlane(const Strip &strip, Plane plane);
  Expr loadFloat8(const Strip &strip, Expr step, int64_t column);
  Expr loadFloats(const Strip &strip, Expr step, int64_t column);

  Exprs splitIntoBytes(Expr entries, int64_t count);
  Expr lookUp(Expr bytes, Expr codes);
  Expr interleave(Expr low, Expr high, int64_t column);

  KernelBuilder &b;
  const PackedLayout &layout;
  const VectorUnit &unit;
  mlir::Type activation;
  const Blocks &blocks;
  Expr weight, factorsStart, strengthsStart, panelsStart, panelBytes;
  /// The table as floats; each byte of its entries, lowest first; and the same
  /// of the rounded entries.
  Expr table, tableUnit;
  Exprs exactBytes, roundedBytes;
  Expr book;
  /// For each plane that has codes: its key, and the numbers at its start.
  std::array<Expr, kPlanes.size()> keys;
  std::array<Exprs, kPlanes.size()> numbers;
};

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOCPU_DECODER_H
