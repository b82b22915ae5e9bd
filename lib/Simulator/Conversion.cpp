// The instructions that move, pack and convert values.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Decoder.h"

#include <algorithm>
#include <cmath>

namespace husk::simulator {

static void decodeMove(Decoder &decoder) {
  Type type = decoder.takeType();
  Registers to = decoder.getList(0), from = decoder.getList(1);
  size_t count = std::max(to.size(), from.size()),
         bits = type.bits * type.lanes / count;
  if (std::min(to.size(), from.size()) > 1 || bits == 0)
    fail("it can't split or join these registers");
  decoder.instruction.action =
      [=, offset = decoder.getOperand(1).offset](Thread &thread) {
        Bits value = offset;
        for (size_t part = 0; part < from.size(); ++part)
          value += lowBits(thread[from[part]], from.size() > 1 ? bits : 64)
                   << part * bits;
        for (size_t part = 0; part < to.size(); ++part)
          thread[to[part]] = value >> part * bits;
      };
}

/// `cvta`: between the addresses of one space and generic ones.
static void decodeAddressConversion(Decoder &decoder) {
  std::string_view space =
      decoder.takeAny({"global", "const", "shared", "local"});
  Bits window = space == "shared"  ? kSharedWindow
                : space == "local" ? kLocalWindow
                                   : 0;
  Bits change = decoder.take("to") ? -window : window;
  decoder.takeType();
  setPure(decoder, 1,
          [=](Bits address, Bits, Bits, Bits) { return address + change; });
}

/// Gives the integer of `type` that is nearest to `value`, and 0 for NaN.
static Bits saturate(Type type, long double value) {
  long double high =
      std::ldexp(1.0L, static_cast<int>(type.bits) - type.isSigned);
  value = std::isnan(value)
              ? 0
              : std::clamp(value, type.isSigned ? -high : 0, high - 1);
  return value < 0 ? static_cast<int64_t>(value) : static_cast<Bits>(value);
}

static void decodeNumberConversion(Decoder &decoder) {
  Type to = decoder.takeType(), from = decoder.takeType();
  std::optional<Rounding> whole = decoder.takeRounding("i");
  Rounding rounding = decoder.takeRounding().value_or(Rounding::Nearest);
  bool saturates = decoder.take("sat");
  auto convert = [=](Bits bits) {
    Bits integer = from.extend(bits);
    if (!from.isFloat() && !to.isFloat() && !saturates)
      return to.extend(integer);
    long double value =
        from.isFloat() ? from.decode(bits)
        : from.isSigned
            ? static_cast<long double>(static_cast<int64_t>(integer))
            : static_cast<long double>(integer);
    value = whole ? roundToInteger(value, *whole) : value;
    if (!to.isFloat())
      return saturate(to, value);
    return to.encode(saturates ? std::fmin(std::fmax(value, 0), 1) : value,
                     rounding);
  };
  // Of two sources, the first goes to the upper half.
  setPure(decoder, to.lanes, [=](Bits a, Bits b, Bits, Bits) {
    return to.lanes == 1 ? convert(a) : convert(a) << to.bits | convert(b);
  });
}

bool decodeConversion(Decoder &decoder) {
  if (decoder.getName() == "mov")
    decodeMove(decoder);
  else if (decoder.getName() == "cvta")
    decodeAddressConversion(decoder);
  else if (decoder.getName() == "cvt")
    decodeNumberConversion(decoder);
  else
    return false;
  return true;
}

} // namespace husk::simulator
