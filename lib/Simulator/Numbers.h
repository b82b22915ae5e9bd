// PTX's types, and their values as the bits of a register.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_SIMULATOR_NUMBERS_H
#define HUSK_LIB_SIMULATOR_NUMBERS_H

#include <cstdint>
#include <optional>
#include <string_view>

namespace husk::simulator {

/// The contents of a register. Readers ignore what lies above their type.
using Bits = uint64_t;

constexpr Bits lowBits(Bits value, uint64_t count) {
  return count >= 64 ? value : value & ((Bits{1} << count) - 1);
}

enum class Rounding : uint8_t { Nearest, Zero, Down, Up };

struct Type {
  static std::optional<Type> parse(std::string_view name);

  /// Of one element. A predicate has one bit.
  unsigned bits = 32;
  /// 0 for an integer.
  unsigned exponentBits = 0;
  bool isSigned = false;
  /// 2 for a pair of floats in one register.
  unsigned lanes = 1;

  bool isFloat() const { return exponentBits != 0; }
  size_t getBytes() const { return (bits * lanes + 7) / 8; }

  /// An integer of this type, extended to 64 bits as its sign says.
  Bits extend(Bits value) const {
    value = lowBits(value, bits * lanes);
    return isSigned && bits < 64 ? value - (value >> (bits - 1) << bits)
                                 : value;
  }

  /// A float of this type, from the low bits of `value`.
  double decode(Bits value) const;
  Bits encode(long double value, Rounding rounding = Rounding::Nearest) const;
};

inline constexpr Type kF32 = {.bits = 32, .exponentBits = 8};

long double roundToInteger(long double value, Rounding rounding);

} // namespace husk::simulator

#endif // HUSK_LIB_SIMULATOR_NUMBERS_H
