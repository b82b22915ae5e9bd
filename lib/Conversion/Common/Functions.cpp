// Elementary functions of f32, to about the last bit, for any target.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Functions.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

#include <numbers>

using namespace mlir;
using namespace husk;

/// `exp(x) - 1` for `|x| <= ln(2) / 2`, by Taylor's series.
static Expr computeSmallExpm1(ExprBuilder &b, Expr x) {
  Expr sum = x.like(1 / 5040.0);
  for (double factorial : {720.0, 120.0, 24.0, 6.0, 2.0})
    sum = b.fma(sum, x, x.like(1 / factorial));
  return b.fma(sum * x, x, x);
}

/// `exp(x) = 2^n * exp(x - n * ln(2))`.
Expr husk::computeExp(ExprBuilder &b, Expr x) {
  // Beyond these the result is zero or infinite. NaN stays NaN.
  x = b.select(x < x.like(-104.0), x.like(-104.0), x);
  x = b.select(x.like(89.0) < x, x.like(89.0), x);
  Expr n = b.round(x * x.like(std::numbers::log2e));
  // The product with the first part of ln(2) is exact.
  constexpr double kHigh = 0x1.63p-1;
  Expr whole = n.convert(b.getF32Type());
  Expr rest = b.fma(whole, x.like(kHigh - std::numbers::ln2),
                    b.fma(whole, x.like(-kHigh), x));
  // In two steps, since 2^n may be no normal float.
  auto getPower = [&](Expr exponent) {
    return ((exponent + 127) << 23).bitcast(b.getF32Type());
  };
  return (computeSmallExpm1(b, rest) + x.like(1.0)) * getPower(n >> 1) *
         getPower(n - (n >> 1));
}

/// `tanh(|x|) = -e / (e + 2)`, where `e = exp(-2|x|) - 1`.
Expr husk::computeTanh(ExprBuilder &b, Expr x) {
  Type f32 = b.getF32Type(), i32 = b.getI32Type();
  Expr sign = x.bitcast(i32) & INT32_MIN;
  Expr doubled = (x.bitcast(i32) ^ sign).bitcast(f32) * x.like(-2.0);
  Expr e = b.select(x.like(-std::numbers::ln2 / 2) < doubled,
                    computeSmallExpm1(b, doubled),
                    computeExp(b, doubled) - x.like(1.0));
  return (((e / (e + x.like(2.0))).bitcast(i32) & INT32_MAX) | sign)
      .bitcast(f32);
}

Expr husk::computeSqrt(ExprBuilder &b, Expr x) {
  return b.emit<LLVM::SqrtOp>(x);
}

/// To within 1.5e-7, by formula 7.1.26 of Abramowitz and Stegun.
Expr husk::computeErfc(ExprBuilder &b, Expr x) {
  Expr size = (x.bitcast(b.getI32Type()) & INT32_MAX).bitcast(b.getF32Type());
  Expr t = x.like(1.0) / b.fma(size, x.like(0.3275911), x.like(1.0));
  Expr sum = x.like(1.061405429);
  for (double factor : {-1.453152027, 1.421413741, -0.284496736, 0.254829592})
    sum = b.fma(sum, t, x.like(factor));
  Expr tail = sum * t * computeExp(b, x * x * x.like(-1.0));
  return b.select(x < x.like(0.0), x.like(2.0) - tail, tail);
}
