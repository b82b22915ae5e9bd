// Reads a weight in the byte order of husk/Support/FragmentLayout.h.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Tile.h"
#include "Common/Functions.h"

using namespace mlir;

namespace husk::cuda {

using Layout = FragmentLayout;

Expr Weight::getStrip(Expr strip) const {
  Expr header = tiles * (layout.getSourceBytes() + layout.getFactorBytes()) +
                layout.getOrderStart();
  return b.at(b.at(start, header), firstStrip ? firstStrip + strip : strip,
              tiles * layout.getTileBytes() + layout.getTilesOffset());
}

Expr Weight::getTile(Expr strip, Expr tile) const {
  return b.at(getStrip(strip),
              tile * layout.getTileBytes() + layout.getTilesOffset());
}

void Weight::findSource(Expr stored, Expr columns,
                        function_ref<void(Expr, Expr)> visit,
                        function_ref<void()> pad) const {
  Expr word = b.at(start, stored * 4 + layout.getOrderStart());
  Expr source = layout.hasSources() ? b.load(word, b.getI32Type()) : stored;
  auto use = [&] {
    visit(source, layout.hasFactors
                      ? b.load(b.at(word, tiles * layout.getSourceBytes()),
                               b.getF32Type())
                      : Expr());
    return Exprs();
  };
  b.branch(layout.hasSources() ? b.integer(-1) < source : source < columns, use,
           [&] {
             pad();
             return Exprs();
           });
}

static Type getElementType(Builder &b, PlaneType type) {
  switch (type) {
  case PlaneType::BF16:
    return b.getBF16Type();
  case PlaneType::F16:
    return b.getF16Type();
  case PlaneType::F32:
    return b.getF32Type();
  default:
    return b.getI8Type();
  }
}

/// Of 32 numbers of `type` from `start` on, those of the lane's rows in f32.
static Exprs loadNumbers(DeviceBuilder &b, Expr start, int64_t offset,
                         PlaneType type, Expr lane) {
  Exprs numbers;
  if (type == PlaneType::Absent)
    return numbers;
  Expr own = b.at(start, (lane >> 2) * (Layout::kLaneRows * getBytes(type)));
  Expr stored =
      b.load(b.at(own, offset), getElementType(b, type), Layout::kLaneRows);
  for (int64_t row = 0; row < Layout::kLaneRows; ++row)
    numbers.push_back(type == PlaneType::U8
                          ? b.emit<arith::UIToFPOp>(b.getF32Type(), stored[row])
                          : stored[row].convert(b.getF32Type()));
  return numbers;
}

static Planes loadPlanes(DeviceBuilder &b, const Layout &layout, Expr start,
                         Expr lane) {
  Planes planes;
  for (Plane plane : kPlanes)
    planes[plane] = loadNumbers(b, start, layout.getPlaneOffset(plane),
                                layout.planes[plane], lane);
  return planes;
}

/// The 32 bits from bit `shift` of `low` on, which `high` continues.
static Expr takeBits(DeviceBuilder &b, Expr low, Expr high, Expr shift) {
  return low.shiftDown(shift) |
         b.emit<arith::ShLIOp>(Value(high << 1), Value(b.integer(31) - shift));
}

Exprs Tile::loadCodedPlane(int64_t column, Plane plane) {
  const CodedPlane &own = layout.coded[plane];
  Type f32 = b.getF32Type(), i32 = b.getI32Type();
  Expr bit = (lane & ~3) * own.bits;
  Expr word =
      b.at(start, (bit >> 5) * 4 + layout.getFieldsOffset(column, plane));
  Expr fields = 8 % own.bits ? takeBits(b, b.load(word, i32),
                                        b.load(b.at(word, 4), i32), bit & 31)
                             : b.load(word, i32).shiftDown(bit & 31);
  Expr key = b.at(table, layout.getKeyStart(plane));
  Expr numbers = b.load(key, f32, 4);
  int64_t coarse = layout.getCoarseOffset(column, plane);
  Exprs scale = loadNumbers(b, start, coarse, own.scale, lane);
  Exprs offset =
      loadNumbers(b, start, coarse + Layout::kStripRows * getBytes(own.scale),
                  own.offset, lane);

  Exprs values;
  for (int64_t row = 0; row < Layout::kLaneRows; ++row) {
    Expr code = fields.shiftDown(row * own.bits) & ((1 << own.bits) - 1), value;
    if (own.coding == Coding::Integer) {
      value = code.convert(f32);
    } else if (own.coding == Coding::ExactTable) {
      value = b.load(b.at(key, (code + CodedPlane::Entries) * 4), f32);
    } else if (own.coding == Coding::E8M0) {
      value = (code << 23).max(b.integer(1 << 22)).bitcast(f32);
    } else {
      Expr half = own.coding == Coding::E5M2
                      ? code << 8
                      : (code & 0x80) << 8 | (code & 0x7F) << 7;
      value = b.toPair(half, b.getF16Type())[0].convert(f32);
    }
    value = b.fma(value, numbers[CodedPlane::Step], numbers[CodedPlane::First]);
    Expr addend = offset.empty() ? numbers[CodedPlane::Addend] : offset[row];
    values.push_back(scale.empty() ? value + addend
                                   : b.fma(value, scale[row], addend));
  }
  return values;
}

/// The four lanes that share a row each look its vectors up.
Expr Tile::loadFromBook(int64_t step, int64_t value) {
  const Book &book = layout.book;
  int64_t width = book.getFieldBits(),
          bit = (Layout::getColumn(step, value) / Layout::kStepColumns *
                     Layout::kLaneRows +
                 Layout::getRow(step, value)) *
                width;
  auto getWord = [&](int64_t number) {
    Expr &pair = vectors[number / 2];
    if (!pair)
      pair = b.load(b.at(b.at(start, (lane >> 2) * (8 * width)),
                         layout.getSliceOffset(8) + number / 2 * 8),
                    b.getI32Type(), 2);
    return pair[number % 2];
  };
  Expr field = getWord(bit / 32).shiftDown(bit % 32);
  if (bit % 32 + width > 32)
    field = field | getWord(bit / 32 + 1) << (32 - bit % 32);

  Expr column = (lane & 3) * 2 + value % 2, shift = (column & 3) * 8;
  Expr number = field;
  if (book.columns == 4)
    number = field.shiftDown((column >> 2) * book.bits);
  else
    shift = shift + (column & 4);
  number = number & ((1 << book.bits) - 1);
  Expr code =
      b.load(b.at(table, number * 4 + layout.getBookStart()), b.getI32Type())
          .shiftDown(shift) &
      15;
  if (!book.signs)
    return code;
  Expr signs = completeSigns(
      field.shiftDown(book.getSignsBit()) & ((1 << book.signs) - 1), book);
  return b.select((signs.shiftDown(column) & 1) < 1, code,
                  b.integer(book.mirror) - code);
}

Planes Tile::loadRowPlanes(const Weight &weight, Expr strip, Expr lane) {
  if (weight.layout.group)
    return {};
  return loadPlanes(weight.b, weight.layout, weight.getStrip(strip), lane);
}

const Planes &Tile::getPlanes(int64_t step) {
  int64_t column = Layout::getColumn(step, 0), own = column / layout.getSpan();
  if (!layout.group || std::exchange(span, own) == own)
    return planes;
  planes =
      loadPlanes(b, layout, b.at(start, own * layout.getPlanesBytes()), lane);
  for (Plane plane : kPlanes)
    if (layout.coded[plane])
      planes[plane] = loadCodedPlane(column, plane);
  return planes;
}

Expr Tile::getSlice(int64_t width, int64_t step, int64_t value, int64_t bit) {
  int64_t stored = layout.getBit(width, step, value), word = stored / 32;
  int64_t offset = layout.getSliceOffset(width) +
                   word / 4 * Layout::kLanes * Layout::kVectorBytes;
  Expr &vector = vectors[offset];
  if (!vector)
    vector = b.load(b.at(b.at(start, lane * Layout::kVectorBytes), offset),
                    b.getI32Type(), 4);
  int64_t shift = bit - stored % 32;
  return shift < 0 ? vector[word % 4].shiftDown(-shift)
                   : vector[word % 4] << shift;
}

Expr Tile::getCodes(int64_t step, int64_t value, uint32_t copies, Expr rest) {
  if (layout.book)
    return loadFromBook(step, value) | rest;
  for (int64_t width : Layout::kSliceBits) {
    if (!(layout.bits & width))
      continue;
    int64_t lower = layout.getLowerBits(width);
    rest = b.maskInto(getSlice(width, step, value, lower),
                      copies * ((1U << width) - 1) << lower, rest);
  }
  return rest;
}

Expr Tile::getFloat8Pair(int64_t step, int64_t value, Type type) {
  Expr high = getSlice(8, step, value, 8);
  int64_t shift = (layout.coding == Coding::E4M3) + 3 * type.isBF16();
  if (shift == 0)
    return high & static_cast<int32_t>(0xFF00FF00);
  return b.maskInto(high.shiftDown(shift), 0x7F007F00 >> shift,
                    high & static_cast<int32_t>(0x80008000));
}

Expr Tile::decodeValue(int64_t step, int64_t value) {
  Type f32 = b.getF32Type(), f16 = b.getF16Type();
  if (layout.isFloat8())
    return b.toPair(getFloat8Pair(step, value / 2 * 2, f16), f16)[value % 2]
        .convert(f32);
  if (layout.coding != Coding::Integer)
    return b.load(b.at(table, getCodes(step, value, 1, b.integer(0)) * 4), f32);

  // In the last bits of 2^23 a code is a float, with no slow conversion.
  constexpr double kMagic = 0x1p23;
  Expr sum = getCodes(step, value, 1, b.real(kMagic).bitcast(b.getI32Type()))
                 .bitcast(f32);
  auto base = static_cast<double>(layout.base);
  if (layout.spacing == 1)
    return sum + b.real(base - kMagic);
  return b.fma(sum - b.real(kMagic),
               b.real(static_cast<double>(layout.spacing)), b.real(base));
}

Expr Tile::decode(int64_t step, int64_t value) {
  Expr result = decodeValue(step, value);
  const auto &[scale, zero, offset] = getPlanes(step);
  int64_t row = Layout::getRow(step, value);
  if (!zero.empty())
    result = result - zero[row];
  if (!scale.empty() && !offset.empty())
    return b.fma(result, scale[row], offset[row]);
  if (!scale.empty())
    return result * scale[row];
  return offset.empty() ? result : result + offset[row];
}

} // namespace husk::cuda
