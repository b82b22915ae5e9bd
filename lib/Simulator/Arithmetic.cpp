// The instructions that compute on integers, bits and floats.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Decoder.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace husk::simulator {

using Wide = __int128;
using UnsignedWide = unsigned __int128;

namespace {
template <typename Function>
struct Operation {
  std::string_view name;
  size_t arity;
  Function *compute;
};
} // namespace

/// The number that `value` stands for in the integer type `type`.
static Wide widen(Type type, Bits value) {
  value = type.extend(value);
  return type.isSigned ? Wide{static_cast<int64_t>(value)} : Wide{value};
}

/// The default mode of `prmt`: each nibble of `selector` picks a byte, or with
/// its high bit set that byte's sign.
static Bits permute(Bits a, Bits b, Bits selector) {
  Bits bytes = lowBits(a, 32) | b << 32, result = 0;
  for (unsigned position = 0; position < 4; ++position, selector >>= 4) {
    Bits byte = lowBits(bytes >> 8 * (selector & 7), 8);
    result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * position;
  }
  return result;
}

static Bits applyTruthTable(Bits a, Bits b, Bits c, Bits table) {
  Bits result = 0;
  for (unsigned row = 0; row < 8; ++row)
    if (table >> row & 1)
      result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

static Bits extractField(Type type, Bits value, Bits start, Bits length) {
  length = lowBits(length, 8);
  auto shifted = static_cast<Bits>(widen(type, value) >>
                                   std::min<Bits>(lowBits(start, 8), 64));
  return length ? Type{std::min<unsigned>(length, 64), 0, type.isSigned}.extend(
                      shifted)
                : 0;
}

static Bits insertField(Bits field, Bits value, Bits start, Bits length) {
  if (lowBits(start, 8) >= 64)
    return value;
  Bits mask = lowBits(~Bits{0}, lowBits(length, 8)) << lowBits(start, 8);
  return (value & ~mask) | (field << lowBits(start, 8) & mask);
}

/// Shifts by more than the width act as shifts by the width.
static Bits getShift(Bits amount) {
  return std::min<Bits>(lowBits(amount, 32), 64);
}

// clang-format off
#define HUSK_INTEGER(name, arity, ...) \
  {name, arity, [](Type t, Bits a, Bits b, Bits c, Bits d) { return static_cast<Bits>(__VA_ARGS__); }}
static constexpr Operation<Bits(Type, Bits, Bits, Bits, Bits)> kIntegerOps[] = {
  HUSK_INTEGER("add", 2, a + b),
  HUSK_INTEGER("sub", 2, a - b),
  HUSK_INTEGER("neg", 1, -a),
  HUSK_INTEGER("abs", 1, widen(t, a) < 0 ? -a : a),
  HUSK_INTEGER("min", 2, std::min(widen(t, a), widen(t, b))),
  HUSK_INTEGER("max", 2, std::max(widen(t, a), widen(t, b))),
  // A GPU gives some value for a division by zero, and goes on.
  HUSK_INTEGER("div", 2, widen(t, b) ? widen(t, a) / widen(t, b) : -1),
  HUSK_INTEGER("rem", 2, widen(t, b) ? widen(t, a) % widen(t, b) : -1),
  HUSK_INTEGER("and", 2, a & b),
  HUSK_INTEGER("or", 2, a | b),
  HUSK_INTEGER("xor", 2, a ^ b),
  HUSK_INTEGER("not", 1, ~a),
  HUSK_INTEGER("shl", 2, UnsignedWide{a} << getShift(b)),
  HUSK_INTEGER("shr", 2, widen(t, a) >> getShift(b)),
  HUSK_INTEGER("popc", 1, std::popcount(t.extend(a))),
  HUSK_INTEGER("clz", 1, t.bits - std::bit_width(t.extend(a))),
  HUSK_INTEGER("bfe", 3, extractField(t, a, b, c)),
  HUSK_INTEGER("bfi", 4, insertField(a, b, c, d)),
  HUSK_INTEGER("prmt", 3, permute(a, b, c)),
  HUSK_INTEGER("lop3", 4, applyTruthTable(a, b, c, d))};
#undef HUSK_INTEGER

// An approximate instruction is computed exactly.
using Real = long double;
#define HUSK_FLOAT(name, arity, ...) \
  {name, arity, [](Real a, Real b, Real c) -> Real { return __VA_ARGS__; }}
static constexpr Operation<Real(Real, Real, Real)> kFloatOps[] = {
  HUSK_FLOAT("add", 2, a + b),
  HUSK_FLOAT("sub", 2, a - b),
  HUSK_FLOAT("mul", 2, a * b),
  HUSK_FLOAT("div", 2, a / b),
  HUSK_FLOAT("fma", 3, a * b + c),
  HUSK_FLOAT("neg", 1, -a),
  HUSK_FLOAT("abs", 1, std::fabs(a)),
  HUSK_FLOAT("min", 2, std::fmin(a, b)),
  HUSK_FLOAT("max", 2, std::fmax(a, b)),
  HUSK_FLOAT("copysign", 2, std::copysign(b, a)),
  HUSK_FLOAT("rcp", 1, 1 / a),
  HUSK_FLOAT("sqrt", 1, std::sqrt(a)),
  HUSK_FLOAT("rsqrt", 1, 1 / std::sqrt(a)),
  HUSK_FLOAT("ex2", 1, std::exp2(a)),
  HUSK_FLOAT("lg2", 1, std::log2(a)),
  HUSK_FLOAT("sin", 1, std::sin(a)),
  HUSK_FLOAT("cos", 1, std::cos(a)),
  HUSK_FLOAT("tanh", 1, std::tanh(a))};
#undef HUSK_FLOAT
// clang-format on

static void decodeFloat(Decoder &decoder, Type type,
                        Operation<Real(Real, Real, Real)> operation) {
  Rounding rounding = decoder.takeRounding().value_or(Rounding::Nearest);
  decoder.takeAny({"approx", "full"});
  bool flushes = decoder.take("ftz"), saturates = decoder.take("sat"),
       keepsNaN = decoder.take("NaN");
  auto flush =
      [=, least = type.decode(Bits{1} << (type.bits - 1 - type.exponentBits))](
          Real value) {
        return flushes && std::fabs(value) < least ? std::copysign(0, value)
                                                   : value;
      };
  setPure(decoder, operation.arity, [=](Bits a, Bits b, Bits c, Bits) {
    Bits result = 0;
    for (unsigned shift = 0; shift < type.bits * type.lanes;
         shift += type.bits) {
      auto read = [&](Bits bits) { return flush(type.decode(bits >> shift)); };
      Real value = flush(operation.compute(read(a), read(b), read(c)));
      if (keepsNaN && std::isunordered(read(a), read(b)))
        value = std::numeric_limits<Real>::quiet_NaN();
      result |=
          type.encode(saturates ? std::fmin(std::fmax(value, 0), 1) : value,
                      rounding)
          << shift;
    }
    return result;
  });
}

/// `mul` and `mad` on integers.
static void decodeProduct(Decoder &decoder, Type type) {
  std::string_view part = decoder.takeAny({"lo", "hi", "wide"});
  if (part.empty())
    fail("it needs .lo, .hi or .wide");
  bool adds = decoder.getName() == "mad";
  setPure(
      decoder, 2 + adds,
      [=, shift = part == "hi" ? type.bits : 0](Bits a, Bits b, Bits c, Bits) {
        UnsignedWide product =
            static_cast<UnsignedWide>(widen(type, a)) * widen(type, b);
        return static_cast<Bits>(product >> shift) + (adds ? c : 0);
      });
}

static void decodeComparison(Decoder &decoder, Type type) {
  // The outcomes for which each is true.
  enum : uint8_t { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };
  static const std::map<std::string, unsigned> relations = {
      {"eq", Equal},
      {"ne", Less | Greater},
      {"lt", Less},
      {"le", Less | Equal},
      {"gt", Greater},
      {"ge", Greater | Equal},
      {"lo", Less},
      {"ls", Less | Equal},
      {"hi", Greater},
      {"hs", Greater | Equal},
      {"num", Less | Equal | Greater},
      {"nan", Unordered}};
  unsigned outcomes = 0;
  for (const auto &[name, ordered] : relations)
    outcomes |= decoder.take(name)         ? ordered
                : decoder.take(name + "u") ? ordered | Unordered
                                           : 0;
  if (!outcomes || type.lanes != 1)
    fail("the simulator does not know this comparison");
  setPure(decoder, 2, [=](Bits a, Bits b, Bits, Bits) {
    std::partial_ordering order = type.isFloat()
                                      ? type.decode(a) <=> type.decode(b)
                                      : widen(type, a) <=> widen(type, b);
    return (outcomes & (order < 0    ? Less
                        : order == 0 ? Equal
                        : order > 0  ? Greater
                                     : Unordered)) != 0;
  });
}

static void decodeFunnelShift(Decoder &decoder) {
  bool isLeft = decoder.takeAny({"l", "r"}) == "l",
       wraps = decoder.takeAny({"wrap", "clamp"}) == "wrap";
  setPure(decoder, 3, [=](Bits low, Bits high, Bits amount, Bits) {
    Bits both = high << 32 | lowBits(low, 32);
    amount =
        wraps ? lowBits(amount, 5) : std::min<Bits>(lowBits(amount, 32), 32);
    return isLeft ? both << amount >> 32 : both >> amount;
  });
}

static const auto *find(const auto &table, std::string_view name) {
  const auto *found = std::ranges::find_if(
      table, [&](const auto &row) { return row.name == name; });
  return found == std::end(table) ? nullptr : found;
}

bool decodeArithmetic(Decoder &decoder) {
  const std::string &name = decoder.getName();
  const auto *integerOp = find(kIntegerOps, name);
  const auto *floatOp = find(kFloatOps, name);
  if (!integerOp && !floatOp && name != "mad" && name != "setp" &&
      name != "selp" && name != "shf")
    return false;

  Type type = decoder.takeType();
  if (name == "setp")
    decodeComparison(decoder, type);
  else if (name == "selp")
    setPure(decoder, 3, [](Bits a, Bits b, Bits condition, Bits) {
      return condition & 1 ? a : b;
    });
  else if (name == "shf")
    decodeFunnelShift(decoder);
  else if (type.isFloat() && floatOp)
    decodeFloat(decoder, type, *floatOp);
  else if (!type.isFloat() && (name == "mul" || name == "mad"))
    decodeProduct(decoder, type);
  else if (!type.isFloat() && integerOp)
    setPure(decoder, integerOp->arity,
            std::bind_front(integerOp->compute, type));
  else
    return false;
  return true;
}

} // namespace husk::simulator
