// Generates the code that reads a packed weight into registers.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Decoder.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;
using namespace husk;

static constexpr int64_t kPanelRows = PackedLayout::kPanelRows;
static constexpr int64_t kShuffleEntries = PackedLayout::kShuffleEntries;

Blocks::Blocks(KernelBuilder &b, const PackedLayout &layout, Expr columns)
    : layout(layout), columns(columns),
      numGroups(layout.group ? columns.ceilDiv(layout.group) : b.index(1)),
      count(layout.group ? numGroups * layout.getBlocksPerGroup(layout.group)
                         : columns.ceilDiv(layout.getBlockColumns())) {}

Expr Blocks::getGroup(Expr block) const {
  return layout.group ? block / layout.getBlocksPerGroup(layout.group)
                      : block * 0;
}

std::pair<Expr, Expr> Blocks::getColumns(Expr block) const {
  Expr first = block * layout.getBlockColumns();
  if (!layout.group)
    return {first, columns};
  Expr group = getGroup(block);
  int64_t padded =
      layout.getBlocksPerGroup(layout.group) * layout.getBlockColumns();
  return {first - group * (padded - layout.group),
          ((group + 1) * layout.group).min(columns)};
}

Decoder::Decoder(KernelBuilder &b, const KernelSpec &spec, const Blocks &blocks,
                 Expr weight)
    : b(b), layout(spec.layout), unit(spec.unit), activation(spec.activation),
      blocks(blocks), weight(weight) {
  Expr vectorBytes = blocks.columns.ceilDiv(kCacheLine / 4) * kCacheLine;
  factorsStart = vectorBytes * layout.hasOrder + layout.getOrderStart();
  panelsStart = vectorBytes * layout.hasFactors + factorsStart;
  panelBytes = blocks.numGroups * layout.getCodesStart() +
               blocks.count * layout.getBlockBytes();
  if (!layout.getTableEntries())
    return;

  Type f32 = b.getF32Type(), i32 = b.getI32Type();
  table = b.view(weight, b.index(0), b.index(layout.getTableEntries()), f32);
  if (!layout.isNarrow() || unit.byteLookup.empty())
    return;
  Expr entries = b.load(table, b.index(0), kShuffleEntries);
  exactBytes = splitIntoBytes(entries.bitcast(i32), 4);
  if (layout.coding != Coding::Table)
    return;
  Expr peak = b.emit<vector::ReductionOp>(vector::CombiningKind::MAXSI,
                                          entries.bitcast(i32) & INT32_MAX)
                  .bitcast(f32);
  tableUnit = peak / peak.like(spec.needsFineTable() ? 32767.0 : 2047.0);
  roundedBytes =
      splitIntoBytes(b.round(entries / b.splat(tableUnit, kShuffleEntries)), 2);
}

/// The low `count` bytes of `entries`, each as a table for `lookUp`.
Exprs Decoder::splitIntoBytes(Expr entries, int64_t count) {
  Exprs tables;
  for (int64_t byte = 0; byte < count; ++byte)
    tables.push_back(
        (entries >> 8 * byte).convert(b.getI8Type()).repeat(4 * unit.lanes));
  return tables;
}

Expr Decoder::lookUp(Expr bytes, Expr codes) {
  return b.callIntrinsic(unit.byteLookup, codes.getType(), {bytes, codes});
}

SmallVector<Strip> Decoder::getStrips(Expr panel, Expr block) const {
  Expr start = panelsStart + panel * panelBytes, group = blocks.getGroup(block);
  Expr planes = start + group * layout.getGroupBytes(1);
  Expr codes = start + block * layout.getBlockBytes() +
               (group + 1) * layout.getCodesStart();
  if (layout.group && layout.getBlocksPerGroup(layout.group) == 1)
    codes = planes + layout.getCodesStart();
  SmallVector<Strip> strips;
  for (int64_t firstRow = 0; firstRow < kPanelRows; firstRow += unit.lanes)
    strips.push_back({planes, codes, firstRow});
  return strips;
}

void Decoder::prefetch(Expr start, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += kCacheLine)
    memref::PrefetchOp::create(b, weight, ValueRange{start + line},
                               /*isWrite=*/false, /*localityHint=*/3,
                               /*isDataCache=*/true);
}

Expr Decoder::loadOrder(Expr first, int64_t count, Expr valid) {
  Expr order = b.view(weight, b.index(layout.getOrderStart()), blocks.columns,
                      b.getI32Type());
  return b.load(order, first, count, valid);
}

Expr Decoder::loadFactors(Expr first, int64_t count, Expr valid) {
  return b.load(b.view(weight, factorsStart, blocks.columns, b.getF32Type()),
                first, count, valid);
}

void Decoder::storeStep(Expr floats, Expr output, Expr rowStart, Expr first,
                        Expr valid) {
  constexpr int64_t kCount = PackedLayout::kStepColumns;
  if (layout.hasFactors)
    floats = floats * loadFactors(first, kCount, valid);
  Expr values = b.narrow(floats, activation);
  if (!layout.hasOrder)
    return b.store(values, output, rowStart + first, valid);
  Expr order = loadOrder(first, kCount, valid);
  vector::ScatterOp::create(b, Type(), output, ValueRange{rowStart}, order,
                            b.mask(kCount, valid), values);
}

Expr Decoder::loadPlaneBytes(const Strip &strip, Plane plane) {
  int64_t size = getBytes(layout.planes[plane]);
  return b.load(weight,
                strip.planes +
                    (layout.getPlaneStart(plane) + strip.firstRow * size),
                unit.lanes * size);
}

Expr Decoder::loadIntegerPlane(const Strip &strip, Plane plane) {
  Expr words = loadPlaneBytes(strip, plane).convert(b.getI32Type());
  return layout.planes[plane] == PlaneType::U8 ? words & 0xFF : words;
}

Expr Decoder::loadPlane(const Strip &strip, Plane plane) {
  switch (layout.planes[plane]) {
  case PlaneType::Absent:
    return {};
  case PlaneType::BF16:
    return b.widen(loadPlaneBytes(strip, plane), b.getBF16Type());
  case PlaneType::F16:
    return b.widen(loadPlaneBytes(strip, plane), b.getF16Type());
  case PlaneType::F32:
    return b.widen(loadPlaneBytes(strip, plane), b.getF32Type());
  default:
    return loadIntegerPlane(strip, plane).convert(b.getF32Type());
  }
}

Expr Decoder::loadBase(const Strip &strip) {
  Expr base = b.words(SmallVector<int32_t>(unit.lanes, layout.base));
  return layout.hasIntegerZero() ? base - loadIntegerPlane(strip, Zero) : base;
}

/// The codes of the four columns among which `column` is, as bytes in the order
/// of their places.
Expr Decoder::loadCodes(const Strip &strip, Expr step, int64_t column) {
  int64_t place = layout.getPlace(strip.firstRow, column / 4 * 4);
  Expr codes = b.words(SmallVector<int32_t>(unit.lanes, 0));
  int64_t lowerBits = 0;
  for (int64_t bits : PackedLayout::kSliceBits) {
    if (!(layout.bits & bits))
      continue;
    int64_t bytes = kPanelRows * bits;
    Expr position = strip.codes + step * layout.getStepBytes() +
                    (kPanelRows * lowerBits + place % bytes);
    Expr words = b.load(weight, position, std::min(bytes, 4 * unit.lanes))
                     .bitcast(b.getI32Type())
                     .repeat(unit.lanes);
    SmallVector<int32_t> shifts;
    for (int64_t lane = 0; lane < unit.lanes; ++lane)
      shifts.push_back((place + 4 * lane) / bytes * bits);
    auto mask = static_cast<int32_t>(((1U << bits) - 1) * 0x01010101U);
    codes = codes | (words.shiftDown(b.words(shifts)) & mask) << lowerBits;
    lowerBits += bits;
  }
  return codes.bitcast(b.getI8Type());
}

/// Makes 16-bit lanes of the bytes `low` and `high`, which are in the order of
/// `loadCodes`: for each row, the even `column` and the next.
Expr Decoder::interleave(Expr low, Expr high, int64_t column) {
  SmallVector<int64_t> places;
  for (int64_t row = 0; row < unit.lanes; ++row) {
    for (int64_t next = 0; next < 2; ++next) {
      int64_t place = layout.getPlace(row, column % 4 + next);
      places.append({place, place + 4 * unit.lanes});
    }
  }
  return low.shuffle(high, places).bitcast(b.getI16Type());
}

Expr Decoder::loadFloat8(const Strip &strip, Expr step, int64_t column) {
  // A whole column at once, which its strips then share.
  Expr position =
      strip.codes + step * layout.getStepBytes() + layout.getPlace(0, column);
  Expr halves = b.load(weight, position, kPanelRows).convert(b.getI16Type());
  // One bit less of shift puts a copy of the sign where the exponent starts.
  halves =
      layout.coding == Coding::E5M2 ? halves << 8 : (halves << 7) & ~0x4000;
  auto rows = llvm::seq(strip.firstRow, strip.firstRow + unit.lanes);
  return b.widen(halves.shuffle(halves, llvm::to_vector(rows)), b.getF16Type());
}

/// The values of one column, before any plane.
Expr Decoder::loadValues(const Strip &strip, Expr step, int64_t column) {
  if (layout.isFloat8())
    return loadFloat8(strip, step, column);
  Expr codes = loadCodes(strip, step, column);
  SmallVector<int64_t> places;
  if (!exactBytes.empty()) {
    auto getHalves = [&](size_t byte) {
      return interleave(lookUp(exactBytes[byte], codes),
                        lookUp(exactBytes[byte + 1], codes), column / 2 * 2);
    };
    for (int64_t row = 0; row < unit.lanes; ++row)
      places.append(
          {2 * row + column % 2, 2 * (row + unit.lanes) + column % 2});
    Expr low = getHalves(0);
    return low.shuffle(getHalves(2), places).bitcast(b.getF32Type());
  }

  for (int64_t row = 0; row < unit.lanes; ++row) {
    places.push_back(layout.getPlace(row, column % 4));
    places.append(3, 4 * unit.lanes);
  }
  codes = codes.shuffle(codes.like(0.0), places).bitcast(b.getI32Type());
  if (table)
    return b.gather(table, b.index(0), codes);
  return (codes * layout.spacing + loadBase(strip)).convert(b.getF32Type());
}

/// The arithmetic is in eager's order, so that a weight of zero is exactly
/// zero.
Expr Decoder::loadFloats(const Strip &strip, Expr step, int64_t column) {
  Expr value = loadValues(strip, step, column);
  if (Expr zero = layout.hasIntegerZero() ? Expr() : loadPlane(strip, Zero))
    value = value - zero;
  if (Expr scale = loadPlane(strip, Scale))
    value = value * scale;
  if (Expr offset = loadPlane(strip, Offset))
    value = value + offset;
  return value;
}

Expr Decoder::load(Operand operand, const Strip &strip, Expr step,
                   int64_t column) {
  if (operand == Operand::Floats)
    return loadFloats(strip, step, column);
  Expr codes = loadCodes(strip, step, column);
  if (operand == Operand::Bytes)
    return codes;
  if (!table)
    return interleave(codes, codes.like(0.0), column);
  Expr low = lookUp(roundedBytes[0], codes);
  return interleave(low, lookUp(roundedBytes[1], codes), column);
}
