// Arithmetic on an index in each lane, which keeps what is known of the lanes.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_COMMON_SUBSCRIPTS_H
#define HUSK_LIB_CONVERSION_COMMON_SUBSCRIPTS_H

#include "Common/Expr.h"

namespace husk {

/// An index in each lane: `base + steps + spread`. What is known of the lanes
/// at compile time stays in `steps`, and decides how they can be loaded.
struct Subscript {
  bool isUniform() const { return !spread && llvm::all_equal(steps); }

  /// A scalar that is a multiple of `multiple`, which is 0 if it is zero.
  Expr base;
  int64_t multiple = 0;
  llvm::SmallVector<int64_t, 16> steps;
  /// Null, or a vector that is less than `end` unless that is 0.
  Expr spread = {};
  int64_t end = 1;
};

class SubscriptBuilder {
public:
  SubscriptBuilder(ExprBuilder &b, int64_t width) : b(b), width(width) {}

  Subscript makeUniform(Expr base, int64_t multiple = 1) const {
    return {base, multiple, llvm::SmallVector<int64_t, 16>(width)};
  }
  Subscript makeSpread(Expr lanes, int64_t end) {
    Subscript own = makeUniform(integer(0), 0);
    own.spread = lanes;
    own.end = end;
    return own;
  }
  Expr toLanes(const Subscript &subscript);

  Subscript add(Subscript lhs, const Subscript &rhs);
  Subscript multiply(Subscript own, int64_t factor);
  Subscript divide(Subscript own, int64_t divisor, bool givesRest);

protected:
  Expr integer(int64_t value) {
    return b.constant(b.getI32Type(), static_cast<double>(value));
  }

  ExprBuilder &b;
  /// The number of lanes.
  int64_t width;
};

} // namespace husk

#endif // HUSK_LIB_CONVERSION_COMMON_SUBSCRIPTS_H
