// Reads a weight in the byte order of husk/Support/FragmentLayout.h.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Tile.h"

using namespace mlir;

namespace husk::cuda {

using Layout = FragmentLayout;

Expr Weight::getStrip(Expr strip) const {
  Expr header = tiles * (layout.getSourceBytes() + layout.getFactorBytes()) +
                layout.getTableBytes();
  return b.at(b.at(start, header), strip,
              tiles * layout.getTileBytes() + layout.getTilesOffset());
}

Expr Weight::getTile(Expr strip, Expr tile) const {
  return b.at(getStrip(strip),
              tile * layout.getTileBytes() + layout.getTilesOffset());
}

void Weight::findSource(Expr stored, Expr columns,
                        function_ref<void(Expr, Expr)> visit,
                        function_ref<void()> pad) const {
  Expr word = b.at(start, stored * 4 + layout.getTableBytes());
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

static Planes loadPlanes(DeviceBuilder &b, const Layout &layout, Expr start,
                         Expr lane) {
  Planes planes;
  for (Plane plane : kPlanes) {
    PlaneType type = layout.planes[plane];
    if (type == PlaneType::Absent)
      continue;
    Expr own = b.at(start, (lane >> 2) * (Layout::kLaneRows * getBytes(type)));
    Expr stored = b.load(b.at(own, layout.getPlaneOffset(plane)),
                         getElementType(b, type), Layout::kLaneRows);
    for (int64_t row = 0; row < Layout::kLaneRows; ++row)
      planes[plane].push_back(
          type == PlaneType::U8
              ? b.emit<arith::UIToFPOp>(b.getF32Type(), stored[row])
              : stored[row].convert(b.getF32Type()));
  }
  return planes;
}

Planes Tile::loadRowPlanes(const Weight &weight, Expr strip, Expr lane) {
  if (weight.layout.group)
    return {};
  return loadPlanes(weight.b, weight.layout, weight.getStrip(strip), lane);
}

const Planes &Tile::getPlanes(int64_t step) {
  int64_t own = Layout::getColumn(step, 0) / layout.getSpan();
  if (layout.group && std::exchange(span, own) != own)
    planes =
        loadPlanes(b, layout, b.at(start, own * layout.getPlanesBytes()), lane);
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
