// Decodes a weight in registers, into the pairs that tensor cores take.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_PAIRDECODER_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_PAIRDECODER_H

#include "Tile.h"

namespace husk::cuda {

/// Works on two 16-bit floats at a time wherever that rounds no more than eager
/// does, and otherwise goes through f32.
class PairDecoder {
public:
  /// Loads a short table, so make it before the loop over tiles. `hasRoom` says
  /// whether the caller can keep the sums of a group apart.
  PairDecoder(const Weight &weight, mlir::Type type, bool hasRoom = true);

  /// Whether `decode` leaves out the scale, for the caller to apply to its f32
  /// sums. That takes fewer instructions, and suits a scale of any type.
  bool defersScale() const {
    return worksInPairs && !layout.has(Offset) && (hasRoom || !layout.group);
  }

  /// The four registers of the A operand.
  Exprs decode(Tile &tile, int64_t step);

private:
  bool canWorkInPairs() const;
  bool fits(Plane plane) const;
  Expr applyPlanes(Expr pair, Tile &tile, int64_t step, int64_t value);
  bool isExact(int64_t integer) const;
  Expr repeat(Expr scalar);
  Expr repeat(double number) { return repeat(b.real(number)); }

  Expr subtractZero(Expr pair, Tile &tile, int64_t step, int64_t value);
  Exprs lookUp(Tile &tile, int64_t step);
  Expr decodeFloat8(Tile &tile, int64_t step, int64_t value);
  /// Takes off the zero point too.
  Expr decodeInteger(Tile &tile, int64_t step, int64_t value);

  DeviceBuilder &b;
  const FragmentLayout &layout;
  mlir::Type type;
  bool worksInPairs, hasRoom;
  /// The low and the high bytes of a short table's entries, four to a word.
  std::array<Exprs, 2> table;
};

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_PAIRDECODER_H
