// Generates the code that reads a packed weight into registers.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Decoder.h"
#include "Common/Functions.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <numeric>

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
                 Expr weight, Expr firstPanel)
    : b(b), layout(spec.layout), unit(spec.unit), activation(spec.activation),
      blocks(blocks), weight(weight) {
  Expr vectorBytes = blocks.columns.ceilDiv(kCacheLine / 4) * kCacheLine;
  factorsStart = vectorBytes * layout.hasOrder + layout.getOrderStart();
  strengthsStart = vectorBytes * layout.hasFactors + factorsStart;
  panelsStart =
      blocks.columns.ceilDiv(kCacheLine) * kCacheLine + strengthsStart;
  panelBytes =
      blocks.numGroups * layout.getCodesStart() +
      blocks.count * layout.getBlockBytes() +
      (layout.run ? blocks.numGroups.ceilDiv(layout.run) : b.index(1)) *
          (kPanelRows * layout.getCoarseBytes()) +
      layout.getEnergiesBytes();
  if (firstPanel)
    panelsStart = panelsStart + firstPanel * panelBytes;
  Type f32 = b.getF32Type(), i32 = b.getI32Type();
  if (layout.book)
    book = b.view(weight, b.index(layout.getBookStart()),
                  b.index(layout.book.getEntries()), i32);
  for (Plane plane : kPlanes) {
    if (!layout.coded[plane])
      continue;
    keys[plane] = b.view(weight, b.index(layout.getKeyStart(plane)),
                         b.index(layout.coded[plane].getKeyFloats()), f32);
    for (int64_t number = 0; number <= CodedPlane::Addend; ++number)
      numbers[plane].push_back(
          b.splat(b.load(keys[plane], b.index(number)), unit.lanes));
  }
  if (!layout.getTableEntries())
    return;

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
  Expr coarse = start;
  if (int64_t bytes = kPanelRows * layout.getCoarseBytes()) {
    Expr run = layout.run ? b.emit<arith::DivUIOp>(group, b.index(layout.run))
                          : b.index(0);
    start = start + (run + 1) * bytes;
    coarse = coarse + run * (bytes + layout.run * layout.getGroupBytes(1));
  }
  Expr planes = start + group * layout.getGroupBytes(1);
  Expr codes = start + block * layout.getBlockBytes() +
               (group + 1) * layout.getCodesStart();
  if (layout.group && layout.getBlocksPerGroup(layout.group) == 1)
    codes = planes + layout.getCodesStart();
  SmallVector<Strip> strips;
  for (int64_t firstRow = 0; firstRow < kPanelRows; firstRow += unit.lanes)
    strips.push_back({coarse, planes, codes, firstRow});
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

Expr Decoder::loadStrengths(Expr first, int64_t count, Expr valid) {
  Expr floats = b.load(weight, strengthsStart + first, count, valid)
                    .convert(b.getF32Type());
  return floats * floats.like(1.0 / PackedLayout::kMeanStrength);
}

Expr Decoder::loadEnergies(Expr panel) {
  Expr end = panelsStart + (panel + 1) * panelBytes;
  return b.widen(b.load(weight, end + -layout.getEnergiesBytes(),
                        2 * PackedLayout::kClasses),
                 b.getBF16Type());
}

void Decoder::copyInputs(Expr input, Expr row, Expr block, Expr target) {
  // Whole registers where they divide a block: a wide load of what narrow
  // stores have just written would stall.
  int64_t width = layout.getBlockColumns(),
          step =
              std::gcd(width, std::max(unit.lanes, PackedLayout::kStepColumns));
  Type i32 = b.getI32Type();
  auto [first, end] = blocks.getColumns(block);
  Expr rowStart = row * blocks.columns;
  for (int64_t done = 0; done < width; done += step) {
    Expr column = first + done, valid = end - column, values;
    if (layout.hasOrder) {
      values = b.gather(input, rowStart, loadOrder(column, step, valid));
      values = b.select(b.mask(step, valid), values, values.like(0.0));
    } else {
      values = b.load(input, rowStart + column, step, valid);
    }
    values = activation.isInteger() ? values.convert(i32)
                                    : b.widen(values, activation);
    if (layout.hasFactors)
      values = values * loadFactors(column, step, valid);
    b.store(values.bitcast(i32), target, b.index(done));
  }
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

/// Of 16 fields of `bits` bits from the byte `start` on, those of `strip`.
Expr Decoder::loadFields(const Strip &strip, Expr start, int64_t bits) {
  Type i32 = b.getI32Type();
  if (bits == 8)
    return b.load(weight, start + strip.firstRow, unit.lanes).convert(i32) &
           0xFF;
  // Whole words need no shuffle of bytes.
  int64_t grain = 32 % bits ? 8 : 32;
  int64_t first = strip.firstRow * bits / grain * grain / 8;
  auto count = static_cast<int64_t>(llvm::PowerOf2Ceil(std::max<int64_t>(
      4, ceilDiv((strip.firstRow + unit.lanes) * bits, 8) - first)));
  SmallVector<int64_t> places;
  SmallVector<int32_t> shifts;
  for (int64_t row : llvm::seq(strip.firstRow, strip.firstRow + unit.lanes)) {
    for (int64_t byte = 0; byte < 4; ++byte)
      places.push_back(
          std::min(row * bits / grain * grain / 8 - first + byte, count - 1));
    shifts.push_back(static_cast<int32_t>(row * bits % grain));
  }
  Expr bytes = b.load(weight, start + first, count);
  return bytes.shuffle(bytes, places).bitcast(i32).shiftDown(b.words(shifts)) &
         ((1 << bits) - 1);
}

Expr Decoder::loadIntegers(const Strip &strip, Expr start, PlaneType type) {
  Expr words = b.load(weight, start + strip.firstRow, unit.lanes)
                   .convert(b.getI32Type());
  return type == PlaneType::U8 ? words & 0xFF : words;
}

/// Of 16 numbers of `type` from the byte `start` on, those of `strip` in f32.
Expr Decoder::loadNumbers(const Strip &strip, Expr start, PlaneType type) {
  int64_t size = getBytes(type);
  if (size <= 1)
    return size ? loadIntegers(strip, start, type).convert(b.getF32Type())
                : Expr();
  return b.widen(
      b.load(weight, start + strip.firstRow * size, unit.lanes * size),
      type == PlaneType::BF16  ? Type(b.getBF16Type())
      : type == PlaneType::F16 ? b.getF16Type()
                               : b.getF32Type());
}

/// From the bytes of `coding`, each sign-extended to 16 bits, to float16.
static Expr spreadFloat8(Expr halves, Coding coding) {
  // One bit less of shift puts a copy of the sign where the exponent starts.
  return coding == Coding::E5M2 ? halves << 8 : (halves << 7) & ~0x4000;
}

Expr Decoder::loadCodedPlane(const Strip &strip, Plane plane) {
  const CodedPlane &own = layout.coded[plane];
  Type f32 = b.getF32Type();
  Expr start = strip.planes + layout.getFieldsStart(plane);
  Expr codes = loadFields(strip, start, own.bits), value;
  if (own.coding == Coding::Integer)
    value = codes.convert(f32);
  else if (own.coding == Coding::ExactTable)
    value = b.gather(keys[plane], b.index(CodedPlane::Entries), codes);
  else if (own.coding == Coding::E8M0)
    value = (codes << 23).max(codes.like(0x1p22)).bitcast(f32);
  else
    value =
        b.widen(spreadFloat8(b.load(weight, start + strip.firstRow, unit.lanes)
                                 .convert(b.getI16Type()),
                             own.coding),
                b.getF16Type());
  value = b.fma(value, numbers[plane][CodedPlane::Step],
                numbers[plane][CodedPlane::First]);

  Expr coarse = strip.coarse + kPanelRows * layout.getCoarseBytes(plane);
  Expr scale = loadNumbers(strip, coarse, own.scale);
  Expr offset =
      loadNumbers(strip, coarse + kPanelRows * getBytes(own.scale), own.offset);
  offset = offset ? offset : numbers[plane][CodedPlane::Addend];
  return scale ? b.fma(value, scale, offset) : value + offset;
}

Expr Decoder::loadPlane(const Strip &strip, Plane plane) {
  return layout.coded[plane]
             ? loadCodedPlane(strip, plane)
             : loadNumbers(strip, strip.planes + layout.getPlaneStart(plane),
                           layout.planes[plane]);
}

Expr Decoder::loadBase(const Strip &strip) {
  Expr base = b.words(SmallVector<int32_t>(unit.lanes, layout.base));
  if (!layout.hasIntegerZero())
    return base;
  return base - loadIntegers(strip, strip.planes + layout.getPlaneStart(Zero),
                             layout.planes[Zero]);
}

/// As `loadCodes`.
Expr Decoder::loadFromBook(const Strip &strip, Expr step, int64_t column) {
  constexpr int64_t kOnes = 0x01010101;
  const Book &own = layout.book;
  int64_t quad = column / 4, vector = column / own.columns;
  Expr fields = loadFields(strip, strip.codes + step * layout.getStepBytes(),
                           own.getFieldBits());
  Expr codes =
      b.gather(book, b.index(0),
               fields.shiftDown(vector * own.bits) & ((1 << own.bits) - 1));
  if (own.columns == 8)
    codes = codes.shiftDown(4 * quad) & 15 * kOnes;
  if (own.signs) {
    // The product moves each of four bits to a byte of its own.
    Expr signs = completeSigns(fields.shiftDown(own.getSignsBit()), own);
    Expr ones = ((signs.shiftDown(4 * quad) & 15) * 0x00204081) & kOnes;
    codes = (codes ^ ((ones << 4) - ones)) - ones * (15 - own.mirror);
  }
  SmallVector<int64_t> places(4 * unit.lanes);
  for (int64_t byte = 0; byte < std::ssize(places); ++byte)
    places[layout.getPlace(byte / 4, byte % 4)] = byte;
  codes = codes.bitcast(b.getI8Type());
  return codes.shuffle(codes, places);
}

/// The codes of the four columns among which `column` is, as bytes in the order
/// of their places.
Expr Decoder::loadCodes(const Strip &strip, Expr step, int64_t column) {
  if (layout.book)
    return loadFromBook(strip, step, column);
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
  Expr halves =
      spreadFloat8(b.load(weight, position, kPanelRows).convert(b.getI16Type()),
                   layout.coding);
  auto rows = llvm::seq(strip.firstRow, strip.firstRow + unit.lanes);
  return b.widen(halves.shuffle(halves, llvm::to_vector(rows)), b.getF16Type());
}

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
