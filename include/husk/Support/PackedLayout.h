// The byte order of a packed weight: the one contract between the kernel
// generator, which reads it, and the runtime, which writes it. This header
// depends on neither MLIR nor torch.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
// A weight is cut into panels of 16 rows, one row to a vector lane, so a kernel
// reads one forward stream and never sums across lanes.
//
//   weight = table book key... order factors strengths panel...
//   key    = step first addend table           for each plane that has codes
//   panel  = run... energies
//   run    = coarse... group...
//   coarse = scale[16] offset[16]              for each plane that has codes
//   group  = scale[16] zero[16] offset[16] fields... block...
//   fields = 16 codes of a plane, bit after bit
//   block  = step...
//   step   = slice...        8 columns of all 16 rows
//
// What a layout lacks takes no room, and the activations of a block share a
// unit. Codes are unsigned, and are cut into slices of 8, 4, 2 and 1 bits: five
// bits are a slice of the low four and a slice of the fifth. So any width is
// stored without waste, and a shift and a mask give a register of a slice's
// codes, one to a byte. Padding is zero.
//
// `strengths` has a byte for each column: the squares of its weights over the
// mean of those in its block, in units of `1 / kMeanStrength`. That is the
// least for any slab of `kSlabRows` rows, and 0 where it is not known.
//
// `energies` has `kClasses` bfloat16. Block `b` is of class `b % kClasses`, and
// a class has the greatest sum of the squares of a block's weights. A kernel
// learns from them how far rounded inputs can put the panel's outputs off.
//
// With a book, a step is 16 fields instead, one for each row.
//
// A sparse weight is 32-bit words: where the entries of each row start, their
// number, and then the entries, each a column and a float.

#ifndef HUSK_SUPPORT_PACKEDLAYOUT_H
#define HUSK_SUPPORT_PACKEDLAYOUT_H

#include "husk/Schema/Weights.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace husk {

using schema::Cause, schema::Coding, schema::PlaneType, schema::Term;

/// The planes of `(value - zero) * scale + offset`, in the order of their
/// bytes.
enum Plane : uint8_t { Scale, Zero, Offset };
inline constexpr std::array kPlanes = {Scale, Zero, Offset};
inline constexpr std::array<std::string_view, 3> kPlaneNames = {"scale", "zero",
                                                                "offset"};

constexpr Term toTerm(Plane plane) { return static_cast<Term>(plane + 1); }

/// Whether the runtime finds it in a weight's values, which may change.
constexpr bool isMeasured(Cause cause) { return cause <= Cause::Overwritten; }

/// Why a weight has no packed copy, or with `Cause::Absent` that it has one.
struct Obstacle {
  Obstacle(Cause cause = Cause::Absent, Term term = Term::Whole,
           std::string_view detail = {})
      : cause(cause), term(term), detail(detail) {}
  explicit Obstacle(const schema::ObstacleT &own)
      : Obstacle(own.cause, own.term, own.detail) {}
  explicit operator bool() const { return cause != Cause::Absent; }
  bool operator==(const Obstacle &) const = default;
  void write(schema::ObstacleT &own) const {
    own.cause = cause;
    own.term = term;
    own.detail = detail;
  }

  Cause cause;
  Term term;
  std::string detail;
};

inline constexpr std::array<std::string_view, 7> kCodingNames = {
    "integer", "table", "exact_table", "e4m3", "e5m2", "e8m0", "sparse"};

constexpr std::string_view getName(Coding coding) {
  return kCodingNames[static_cast<size_t>(coding)];
}

/// MLIR's spelling of `type`.
constexpr std::string_view getName(PlaneType type) {
  constexpr std::array<std::string_view, 6> names = {"none", "i8",  "ui8",
                                                     "bf16", "f16", "f32"};
  return names[static_cast<size_t>(type)];
}

constexpr int64_t getBytes(PlaneType type) {
  constexpr std::array<int64_t, 6> bytes = {0, 1, 1, 2, 2, 4};
  return bytes[static_cast<size_t>(type)];
}

constexpr int64_t ceilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

/// A plane that is itself codes with coarser planes. See `#husk.coded`.
struct CodedPlane {
  /// The floats of its key. A table starts at `Entries`.
  enum Key : uint8_t { Step, First, Addend, Entries = 16 };

  /// 0 for a plane that has no codes.
  int64_t bits = 0;
  Coding coding = Coding::Integer;
  PlaneType scale = PlaneType::Absent, offset = PlaneType::Absent;

  bool operator==(const CodedPlane &) const = default;
  explicit constexpr operator bool() const { return bits != 0; }

  constexpr int64_t getKeyFloats() const {
    if (coding == Coding::ExactTable)
      return Entries + std::max<int64_t>(16, int64_t{1} << bits);
    return bits ? Entries : 0;
  }
  /// For one row.
  constexpr int64_t getCoarseBytes() const {
    return getBytes(scale) + getBytes(offset);
  }
};

/// Vectors of codes that are stored by their numbers. See `#husk.book`.
///
/// A field stands for 8 columns. It has the number of each vector, and then the
/// signs. An entry is a word with the code of column `c` in the nibble
/// `getNibble(c)`.
struct Book {
  /// So that a field lies within the four bytes from its first on.
  static constexpr int64_t kMaxFieldBits = 26, kMaxBits = 13;

  /// 0 for a weight that has no book.
  int64_t columns = 0;
  int64_t bits = 0, signs = 0, mirror = 0;

  bool operator==(const Book &) const = default;
  explicit constexpr operator bool() const { return columns != 0; }

  static constexpr int64_t getNibble(int64_t column) {
    return column % 4 * 2 + column / 4;
  }
  constexpr int64_t getSignsBit() const { return 8 / columns * bits; }
  constexpr int64_t getFieldBits() const { return getSignsBit() + signs; }
  constexpr int64_t getEntries() const {
    return columns ? std::max<int64_t>(16, int64_t{1} << bits) : 0;
  }
};

/// See `#husk.layout` for the meaning of the fields.
struct PackedLayout {
  static constexpr int64_t kPanelRows = 16;
  static constexpr int64_t kStepColumns = 8;
  static constexpr int64_t kStepCodes = kPanelRows * kStepColumns;
  /// The widths that a slice can have, in the order of their bytes and bits.
  static constexpr std::array<int64_t, 4> kSliceBits = {8, 4, 2, 1};
  /// The entries that one byte shuffle looks up. No table is shorter.
  static constexpr int64_t kShuffleEntries = 16;
  /// With integer values of at most this magnitude, less an 8-bit zero point, a
  /// block's products with 16-bit activations sum in 32 bits.
  static constexpr int64_t kMaxValue = 768;
  static constexpr int64_t kMeanStrength = 64, kSlabRows = 256, kClasses = 16;

  int64_t bits = 8;
  int64_t group = 0;
  int64_t base = 0;
  int64_t spacing = 1;
  Coding coding = Coding::Integer;
  std::array<PlaneType, 3> planes = {};
  bool hasOrder = false;
  bool hasFactors = false;
  std::array<CodedPlane, 3> coded = {};
  int64_t run = 0;
  Book book = {};

  bool operator==(const PackedLayout &) const = default;

  constexpr bool has(Plane plane) const {
    return planes[plane] != PlaneType::Absent || coded[plane];
  }
  constexpr bool hasCodedPlane() const {
    return coded[Scale] || coded[Zero] || coded[Offset];
  }
  constexpr bool isNarrow() const { return bits <= 4; }
  constexpr bool isFloat8() const {
    return coding == Coding::E4M3 || coding == Coding::E5M2;
  }
  /// Whether the zero point can be taken from a sum in integer arithmetic.
  constexpr bool hasIntegerZero() const {
    return coding == Coding::Integer && getBytes(planes[Zero]) == 1;
  }

  /// The floats in `table`.
  constexpr int64_t getTableEntries() const {
    if (coding != Coding::Table && coding != Coding::ExactTable)
      return 0;
    return std::max(kShuffleEntries, int64_t{1} << bits);
  }
  /// Where the book and the key of `plane` start, in bytes.
  constexpr int64_t getBookStart() const { return 4 * getTableEntries(); }
  constexpr int64_t getKeyStart(size_t plane) const {
    int64_t bytes = getBookStart() + 4 * book.getEntries();
    for (size_t earlier = 0; earlier < plane; ++earlier)
      bytes += 4 * coded[earlier].getKeyFloats();
    return bytes;
  }
  /// The bits of the codes, and the bytes of the coarser planes, that a row has
  /// for the planes before `plane`.
  constexpr int64_t getCodedBits(size_t plane = kPlanes.size()) const {
    int64_t total = 0;
    for (size_t earlier = 0; earlier < plane; ++earlier)
      total += coded[earlier].bits;
    return total;
  }
  constexpr int64_t getCoarseBytes(size_t plane = kPlanes.size()) const {
    int64_t total = 0;
    for (size_t earlier = 0; earlier < plane; ++earlier)
      total += coded[earlier].getCoarseBytes();
    return total;
  }

  /// Where `order`, `factors`, `strengths` and the first panel start, in bytes.
  /// The first two have a 32-bit word for each column.
  constexpr int64_t getOrderStart() const { return getKeyStart(coded.size()); }
  constexpr int64_t getFactorsStart(int64_t columns) const {
    return getOrderStart() + (hasOrder ? getVectorBytes(columns) : 0);
  }
  constexpr int64_t getStrengthsStart(int64_t columns) const {
    return getFactorsStart(columns) +
           (hasFactors ? getVectorBytes(columns) : 0);
  }
  constexpr int64_t getPanelsStart(int64_t columns) const {
    return getStrengthsStart(columns) + ceilDiv(columns, 64) * 64;
  }
  /// Whole cache lines, so that the panels stay aligned.
  static constexpr int64_t getVectorBytes(int64_t columns) {
    return ceilDiv(columns, 16) * 64;
  }

  /// The columns of a block. A group is split into equal blocks.
  constexpr int64_t getBlockColumns() const {
    // Narrow codes times bytes must sum in 16 bits, two columns to a lane.
    int64_t most = isNarrow() ? 32 : 64;
    if (group == 0)
      return most;
    int64_t columns = ceilDiv(group, ceilDiv(group, most));
    return ceilDiv(columns, kStepColumns) * kStepColumns;
  }
  constexpr int64_t getGroupColumns(int64_t columns) const {
    return group ? group : columns;
  }
  constexpr int64_t getNumGroups(int64_t columns) const {
    return ceilDiv(columns, getGroupColumns(columns));
  }
  constexpr int64_t getBlocksPerGroup(int64_t columns) const {
    return ceilDiv(getGroupColumns(columns), getBlockColumns());
  }

  constexpr int64_t getNumRuns(int64_t columns) const {
    return run ? ceilDiv(getNumGroups(columns), run) : 1;
  }

  /// What a row takes for 8 columns.
  constexpr int64_t getStepBits() const {
    return book ? book.getFieldBits() : kStepColumns * bits;
  }
  constexpr int64_t getStepBytes() const {
    return kPanelRows * getStepBits() / 8;
  }
  constexpr int64_t getBlockBytes() const {
    return getBlockColumns() / kStepColumns * getStepBytes();
  }
  /// Where `plane` starts within a group.
  constexpr int64_t getPlaneStart(size_t plane) const {
    int64_t bytes = 0;
    for (size_t earlier = 0; earlier < plane; ++earlier)
      bytes += kPanelRows * getBytes(planes[earlier]);
    return bytes;
  }
  /// Where the codes of `plane`, and the first block, start within a group.
  constexpr int64_t getFieldsStart(size_t plane) const {
    return getPlaneStart(planes.size()) + kPanelRows * getCodedBits(plane) / 8;
  }
  constexpr int64_t getCodesStart() const {
    return getFieldsStart(coded.size());
  }
  constexpr int64_t getGroupBytes(int64_t columns) const {
    return getCodesStart() + getBlocksPerGroup(columns) * getBlockBytes();
  }
  /// They are padded to a cache line if the groups are whole ones.
  constexpr int64_t getEnergiesBytes() const {
    return getGroupBytes(1) % 64 ? 2 * kClasses : 64;
  }
  constexpr int64_t getPanelBytes(int64_t columns) const {
    return getNumGroups(columns) * getGroupBytes(columns) +
           getNumRuns(columns) * kPanelRows * getCoarseBytes() +
           getEnergiesBytes();
  }
  /// What follows the last panel, since fields are loaded with their
  /// neighbours.
  constexpr int64_t getTailBytes() const { return book ? 64 : 0; }

  /// The place of a row and column among the codes of a step. A slice of `s`
  /// bits has `16 * s` bytes, and fills the low bits of all of them first.
  ///
  /// The order is the one in which the kernel for a single row needs the
  /// fewest shuffles. Narrow integers are multiplied as bytes, four columns to
  /// a lane. Float8 is converted a column at a time. The rest is widened to
  /// pairs of 16 bits, by interleaving one half of each run of 16 bytes.
  constexpr int64_t getPlace(int64_t row, int64_t column) const {
    if (isFloat8())
      return column * kPanelRows + row;
    int64_t quad = column / 4 * 4 * kPanelRows;
    if (coding == Coding::Integer && isNarrow())
      return quad + row * 4 + column % 4;
    return quad + row / 4 * 16 + column % 4 / 2 * 8 + row % 4 * 2 + column % 2;
  }

  static PackedLayout read(const schema::LayoutT &own) {
    auto readCoded = [](const std::unique_ptr<schema::CodedPlaneT> &plane) {
      return plane ? CodedPlane{plane->bits, plane->coding, plane->scale,
                                plane->offset}
                   : CodedPlane();
    };
    return {own.bits,
            own.group,
            own.base,
            own.spacing,
            own.coding,
            {own.scale, own.zero, own.offset},
            own.has_order,
            own.has_factors,
            {readCoded(own.coded_scale), readCoded(own.coded_zero),
             readCoded(own.coded_offset)},
            own.run,
            own.book ? Book{own.book->columns, own.book->bits, own.book->signs,
                            own.book->mirror}
                     : Book()};
  }
  void write(schema::LayoutT &own) const {
    own.bits = bits;
    own.group = group;
    own.base = base;
    own.spacing = spacing;
    own.coding = coding;
    own.scale = planes[Scale];
    own.zero = planes[Zero];
    own.offset = planes[Offset];
    own.has_order = hasOrder;
    own.has_factors = hasFactors;
    own.run = run;
    std::array stored = {&own.coded_scale, &own.coded_zero, &own.coded_offset};
    for (Plane plane : kPlanes) {
      if (!coded[plane])
        continue;
      auto &to = *stored[plane] = std::make_unique<schema::CodedPlaneT>();
      to->bits = coded[plane].bits;
      to->coding = coded[plane].coding;
      to->scale = coded[plane].scale;
      to->offset = coded[plane].offset;
    }
    if (!book)
      return;
    own.book = std::make_unique<schema::BookT>();
    own.book->columns = book.columns;
    own.book->bits = book.bits;
    own.book->signs = book.signs;
    own.book->mirror = book.mirror;
  }
};

} // namespace husk

#endif // HUSK_SUPPORT_PACKEDLAYOUT_H
