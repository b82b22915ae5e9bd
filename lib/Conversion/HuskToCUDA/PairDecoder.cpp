// Decodes a weight in registers, into the pairs that tensor cores take.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "PairDecoder.h"

#include <bit>

using namespace mlir;

namespace husk::cuda {

using Layout = FragmentLayout;

/// A 1 in each half of a word, and in each of its nibbles.
static constexpr uint32_t kHalves = 0x00010001, kNibbles = 0x11111111;

/// The power of two whose last bit is worth 1.
static int64_t getMagic(Type type) { return type.isF16() ? 1024 : 128; }

PairDecoder::PairDecoder(const Weight &weight, Type type, bool hasRoom)
    : b(weight.b), layout(weight.layout), type(type),
      worksInPairs(canWorkInPairs()), hasRoom(hasRoom) {
  if (!worksInPairs || !layout.hasShortTable())
    return;
  for (int64_t first = 0; first < Layout::kShuffleEntries; first += 4) {
    Expr words = b.load(b.at(weight.getTable(), 4 * first), b.getF32Type(), 4)
                     .convert(type)
                     .bitcast(b.getI32Type());
    table[0].push_back(b.permute(words[0], words[1], b.integer(0x6420)));
    table[1].push_back(b.permute(words[0], words[1], b.integer(0x7531)));
  }
}

bool PairDecoder::isExact(int64_t integer) const {
  auto magnitude = static_cast<uint64_t>(std::abs(integer));
  return magnitude == 0 ||
         std::cmp_less(magnitude >> std::countr_zero(magnitude),
                       2 * getMagic(type));
}

bool PairDecoder::fits(Plane plane) const {
  PlaneType own = layout.planes[plane];
  return !layout.coded[plane] &&
         (getBytes(own) <= 1 ||
          own == (type.isF16() ? PlaneType::F16 : PlaneType::BF16));
}

bool PairDecoder::canWorkInPairs() const {
  bool hasOffset = layout.has(Offset);
  if (layout.book || !fits(Zero) ||
      (hasOffset && !(fits(Scale) && fits(Offset))))
    return false;
  // An entry is rounded, and a difference would magnify that.
  if (layout.getTableEntries())
    return layout.hasShortTable() && !hasOffset && !layout.has(Zero);
  return llvm::all_of(llvm::seq<int64_t>(1 << layout.bits), [&](int64_t code) {
    return isExact(code * layout.spacing + layout.base);
  });
}

Expr PairDecoder::repeat(Expr scalar) {
  return b.splat(scalar, 2).convert(type);
}

Expr PairDecoder::subtractZero(Expr pair, Tile &tile, int64_t step,
                               int64_t value) {
  const Exprs &zero = tile.getPlanes(step)[Zero];
  return zero.empty() ? pair : pair - repeat(zero[Layout::getRow(step, value)]);
}

/// `prmt` picks four of eight bytes at once. The fourth bit of each code then
/// chooses between two such results.
Exprs PairDecoder::lookUp(Tile &tile, int64_t step) {
  bool isFull = layout.bits == 4;
  Expr codes = isFull ? tile.getSlice(4, step, 0, 0)
                      : tile.getCodes(step, 0, kNibbles, b.integer(0));
  Expr places = isFull ? codes & 7 * kNibbles : codes;
  Expr choices = isFull ? b.maskInto(codes.shiftDown(1), 4 * kNibbles,
                                     b.integer(0x32103210))
                        : Expr();
  Exprs pairs;
  for (int64_t shift : {0, 16}) {
    auto pick = [&](const Exprs &bytes) {
      Expr first = b.permute(bytes[0], bytes[1], places.shiftDown(shift));
      if (!isFull)
        return first;
      Expr second = b.permute(bytes[2], bytes[3], places.shiftDown(shift));
      return b.permute(first, second, choices.shiftDown(shift));
    };
    Expr low = pick(table[0]), high = pick(table[1]);
    for (int64_t selector : {0x5140, 0x7362})
      pairs.push_back(b.permute(low, high, b.integer(selector)));
  }
  return pairs;
}

Expr PairDecoder::decodeFloat8(Tile &tile, int64_t step, int64_t value) {
  Expr pair = b.toPair(tile.getFloat8Pair(step, value, type), type);
  // The exponent is still biased as that of an f16.
  return subtractZero(type.isBF16() ? pair * repeat(0x1p112) : pair, tile, step,
                      value);
}

/// Masking a code into the last bits of a power of two makes it a float, and a
/// subtraction takes that power off again.
Expr PairDecoder::decodeInteger(Tile &tile, int64_t step, int64_t value) {
  int64_t bias = getMagic(type);
  Expr magic = b.toWord(repeat(static_cast<double>(bias))), pair;
  if (bias >> layout.bits) {
    pair = b.toPair(tile.getCodes(step, value, kHalves, magic), type);
  } else {
    // The eighth bit falls on the exponent, and makes 256 into 128.
    Expr codes = tile.getSlice(8, step, value, 0);
    pair = b.toPair(b.maskInto(codes, 0x7F * kHalves, magic), type) -
           b.toPair(b.maskInto(codes, 0x80 * kHalves, b.toWord(repeat(256.0)),
                               /*flips=*/true),
                    type);
    bias = -bias;
  }

  // Now `pair` is the code plus `bias`.
  auto getConstant = [&](int64_t integer) {
    return repeat(static_cast<double>(integer));
  };
  int64_t addend = layout.base - bias * layout.spacing;
  int64_t leastZero = layout.planes[Zero] == PlaneType::I8 ? INT8_MIN : 0;
  if (layout.hasIntegerZero() && layout.spacing == 1 &&
      std::max(addend - leastZero, leastZero + UINT8_MAX - addend) <=
          2 * getMagic(type)) {
    Expr zero = tile.getPlanes(step)[Zero][Layout::getRow(step, value)];
    return pair + repeat(b.real(static_cast<double>(addend)) - zero);
  }
  if (!isExact(addend)) {
    pair = pair - getConstant(bias);
    addend = layout.base;
  }
  if (layout.spacing != 1)
    pair = b.fma(pair, getConstant(layout.spacing), getConstant(addend));
  else if (addend)
    pair = pair + getConstant(addend);
  return subtractZero(pair, tile, step, value);
}

Expr PairDecoder::applyPlanes(Expr pair, Tile &tile, int64_t step,
                              int64_t value) {
  if (defersScale())
    return pair;
  const auto &[scale, zero, offset] = tile.getPlanes(step);
  int64_t row = Layout::getRow(step, value);
  if (scale.empty())
    return offset.empty() ? pair : pair + repeat(offset[row]);
  if (!offset.empty())
    return b.fma(pair, repeat(scale[row]), repeat(offset[row]));
  return fits(Scale) ? pair * repeat(scale[row])
                     : (pair.convert(b.getF32Type()) * b.splat(scale[row], 2))
                           .convert(type);
}

Exprs PairDecoder::decode(Tile &tile, int64_t step) {
  Exprs entries = worksInPairs && layout.hasShortTable() ? lookUp(tile, step)
                                                         : Exprs(),
        words;
  for (int64_t value = 0; value < Layout::kStepValues; value += 2) {
    if (!worksInPairs) {
      Expr pair =
          b.join({tile.decode(step, value), tile.decode(step, value + 1)});
      words.push_back(b.toWord(pair.convert(type)));
      continue;
    }
    Expr pair = !entries.empty()    ? b.toPair(entries[value / 2], type)
                : layout.isFloat8() ? decodeFloat8(tile, step, value)
                                    : decodeInteger(tile, step, value);
    words.push_back(b.toWord(applyPlanes(pair, tile, step, value)));
  }
  return words;
}

} // namespace husk::cuda
