// Arithmetic on an index in each lane, which keeps what is known of the lanes.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Subscripts.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

#include <numeric>

using namespace mlir;
using namespace husk;

Expr SubscriptBuilder::toLanes(const Subscript &subscript) {
  if (subscript.isUniform())
    return b.splat(subscript.base + subscript.steps[0], 1);
  auto steps = cast<TypedAttr>(
      b.getI32VectorAttr(llvm::to_vector_of<int32_t>(subscript.steps)));
  Expr lanes =
      b.splat(subscript.base, width) + b.emit<arith::ConstantOp>(steps);
  return subscript.spread ? lanes + subscript.spread : lanes;
}

Subscript SubscriptBuilder::add(Subscript lhs, const Subscript &rhs) {
  lhs.base = lhs.base + rhs.base;
  lhs.multiple = std::gcd(lhs.multiple, rhs.multiple);
  for (auto [own, other] : llvm::zip(lhs.steps, rhs.steps))
    own += other;
  if (rhs.spread)
    lhs.spread = lhs.spread ? lhs.spread + rhs.spread : rhs.spread;
  lhs.end = lhs.end && rhs.end ? lhs.end + rhs.end - 1 : 0;
  return lhs;
}

Subscript SubscriptBuilder::multiply(Subscript own, int64_t factor) {
  own.base = own.base * factor;
  own.multiple *= std::abs(factor);
  for (int64_t &step : own.steps)
    step *= factor;
  if (own.spread) {
    own.spread = own.spread * factor;
    own.end = own.end && factor >= 0 ? (own.end - 1) * factor + 1 : 0;
  }
  return own;
}

Subscript SubscriptBuilder::divide(Subscript own, int64_t divisor,
                                   bool givesRest) {
  auto apply = [&](Expr value) {
    Expr by = value.like(static_cast<double>(divisor));
    return givesRest ? b.emit<arith::RemUIOp>(value, by)
                     : b.emit<arith::DivUIOp>(value, by);
  };
  int64_t unit = std::gcd(own.multiple, divisor);
  auto units = llvm::map_to_vector(own.steps, [&](int64_t step) {
    return llvm::divideFloorSigned(step, unit);
  });
  if (own.spread || (unit != divisor && !llvm::all_equal(units)))
    return makeSpread(apply(toLanes(own)), 0);

  // Either the base is a multiple of the divisor, or no lane gets as far as the
  // next one.
  int64_t shared = *llvm::min_element(units);
  bool isExact = unit == divisor && (givesRest || own.multiple == 0);
  Subscript result =
      isExact ? makeUniform(integer(0), 0)
      : unit == divisor
          ? makeUniform(own.base / divisor, own.multiple / divisor)
          : makeUniform(apply(own.base + shared * unit), givesRest ? unit : 1);
  for (auto [step, given, count] : llvm::zip(result.steps, own.steps, units))
    step = givesRest ? given - count * unit : unit == divisor ? count : 0;
  return result;
}
