// PTX's types, and their values as the bits of a register.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Numbers.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <string>

namespace husk::simulator {

std::optional<Type> Type::parse(std::string_view name) {
  static const auto types = [] {
    std::map<std::string, Type, std::less<>> table = {
        {"pred", {1}},
        {"f16", {16, 5}},
        {"f16x2", {16, 5, false, 2}},
        {"bf16", {16, 8}},
        {"bf16x2", {16, 8, false, 2}},
        {"f32", kF32},
        {"f64", {64, 11}}};
    for (unsigned bits : {8, 16, 32, 64})
      for (char kind : {'b', 'u', 's'})
        table[kind + std::to_string(bits)] = {bits, 0, kind == 's'};
    return table;
  }();
  auto found = types.find(name);
  return found == types.end() ? std::nullopt : std::optional(found->second);
}

long double roundToInteger(long double value, Rounding rounding) {
  switch (rounding) {
  case Rounding::Zero:
    return std::trunc(value);
  case Rounding::Down:
    return std::floor(value);
  case Rounding::Up:
    return std::ceil(value);
  default:
    return std::nearbyint(value);
  }
}

double Type::decode(Bits value) const {
  if (bits == 64)
    return std::bit_cast<double>(value);
  if (exponentBits == 8)
    return std::bit_cast<float>(static_cast<uint32_t>(value << (32 - bits)));
  // With its exponent in a double's low bits, only the bias is off.
  double magnitude = std::bit_cast<double>(lowBits(value, 15) << 42) * 0x1p1008;
  if (magnitude >= 0x1p16)
    magnitude = magnitude == 0x1p16 ? INFINITY : NAN;
  return value >> 15 & 1 ? -magnitude : magnitude;
}

Bits Type::encode(long double value, Rounding rounding) const {
  if (std::isnan(value))
    return lowBits(~Bits{0}, bits - 1);
  if (rounding == Rounding::Nearest && bits >= 32)
    return bits == 64 ? std::bit_cast<Bits>(static_cast<double>(value))
                      : std::bit_cast<uint32_t>(static_cast<float>(value));

  int fraction = static_cast<int>(bits - 1 - exponentBits),
      least = 2 - (1 << (exponentBits - 1));
  Bits sign = Bits{std::signbit(value)} << (bits - 1);
  Bits infinity = lowBits(~Bits{0}, exponentBits) << fraction;
  if (std::isinf(value))
    return sign | infinity;
  // A significand that rounds up to the next power of two carries into the
  // exponent, and that of a subnormal number lacks its leading one.
  int exponent = std::max(std::ilogb(value), least);
  auto significand = static_cast<Bits>(std::fabs(
      roundToInteger(std::ldexp(value, fraction - exponent), rounding)));
  Bits biased = std::min<Bits>(exponent - least, infinity >> fraction);
  Bits magnitude = (biased << fraction) + significand;
  bool isTowardZero = rounding == Rounding::Zero ||
                      rounding == (sign ? Rounding::Up : Rounding::Down);
  return sign | std::min(magnitude, infinity - isTowardZero);
}

} // namespace husk::simulator
