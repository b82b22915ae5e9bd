// Elementary functions of f32, to about the last bit, and small formats, for
// any target.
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

/// In two steps, since 2^n may be no normal float.
static Expr timesPowerOfTwo(ExprBuilder &b, Expr x, Expr n) {
  auto getPower = [&](Expr exponent) {
    return ((exponent + 127) << 23).bitcast(b.getF32Type());
  };
  return x * getPower(n >> 1) * getPower(n - (n >> 1));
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
  return timesPowerOfTwo(b, computeSmallExpm1(b, rest) + x.like(1.0), n);
}

/// Exact for integers.
Expr husk::computeExp2(ExprBuilder &b, Expr x) {
  x = b.select(x < x.like(-151.0), x.like(-151.0), x);
  x = b.select(x.like(129.0) < x, x.like(129.0), x);
  Expr n = b.round(x);
  Expr rest = (x - n.convert(b.getF32Type())) * x.like(std::numbers::ln2);
  return timesPowerOfTwo(b, computeSmallExpm1(b, rest) + x.like(1.0), n);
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

Expr husk::copySign(ExprBuilder &b, Expr magnitude, Expr sign) {
  Type i32 = b.getI32Type();
  return ((magnitude.bitcast(i32) & INT32_MAX) |
          (sign.bitcast(i32) & INT32_MIN))
      .bitcast(b.getF32Type());
}

/// From 2^23 on every float is an integer.
Expr husk::computeRound(ExprBuilder &b, Expr x) {
  Expr size = copySign(b, x, x.like(0.0)), magic = x.like(0x1p23);
  return copySign(b, b.select(size < magic, size + magic - magic, size), x);
}

Expr husk::computeFloor(ExprBuilder &b, Expr x) {
  Expr nearest = computeRound(b, x);
  return b.select(x < nearest, nearest - x.like(1.0), nearest);
}

Expr husk::widenFloat8(ExprBuilder &b, Expr bytes, FloatType type) {
  const llvm::fltSemantics &format = type.getFloatSemantics();
  Type f32 = b.getF32Type(), i32 = b.getI32Type();
  int64_t mantissa = APFloat::semanticsPrecision(format) - 1,
          least = APFloat::semanticsMinExponent(format);
  Expr codes = bytes.convert(i32) & 0xFF, values;
  if (mantissa == 0) {
    values = (codes << 23).max(codes.like(0x1p22)).bitcast(f32);
  } else {
    Expr size = codes & 0x7F, tiny = size.convert(f32);
    Expr normal = (size << (23 - mantissa)) + (126 + least) * (1 << 23);
    values = b.select(
        size < (1 << mantissa),
        tiny * tiny.like(std::ldexp(1.0, static_cast<int>(least - mantissa))),
        normal.bitcast(f32));
    values = copySign(b, values, (codes << 24).bitcast(f32));
  }
  for (unsigned code = 0; code <= UINT8_MAX; ++code)
    if (APFloat own(format, APInt(8, code)); !own.isFinite())
      values =
          b.select(b.emit<arith::CmpIOp>(arith::CmpIPredicate::eq, codes,
                                         codes.like(static_cast<double>(code))),
                   values.like(own.convertToDouble()), values);
  return values;
}

Expr husk::roundToFloat8(ExprBuilder &b, Expr x, FloatType type) {
  const llvm::fltSemantics &format = type.getFloatSemantics();
  int64_t mantissa = APFloat::semanticsPrecision(format) - 1,
          least = APFloat::semanticsMinExponent(format),
          dropped = 23 - mantissa;
  auto getPower = [&](int64_t exponent) {
    return x.like(std::ldexp(1.0, static_cast<int>(exponent)));
  };
  Expr bits = x.bitcast(b.getI32Type()), size = bits & INT32_MAX;
  Expr magnitude = size.bitcast(b.getF32Type());
  Expr normal = (size + ((1 << (dropped - 1)) - 1 - (126 + least) * (1 << 23)) +
                 (size.shiftDown(dropped) & 1)) >>
                dropped;
  // One type has an infinity, and the other ends at its largest number.
  Expr last = bits.like(isa<Float8E5M2Type>(type) ? 0x7Cp0 : 0x7Ep0);
  Expr codes = b.select(magnitude < getPower(least),
                        b.round(magnitude * getPower(mantissa - least)),
                        normal.min(last));
  codes = b.select(bits.like(0x7F800000p0) < size, bits.like(0x7Fp0), codes);
  return (codes | (bits.shiftDown(24) & 0x80)).convert(b.getI8Type());
}

Expr husk::completeSigns(Expr stored, const Book &book) {
  if (book.signs == 8)
    return stored;
  Expr parity = stored;
  for (int64_t distance : {1, 2, 4})
    parity = parity ^ parity << distance;
  return stored | (parity & 0x80);
}
