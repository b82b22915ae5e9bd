// Spells the functions in a husk.decode with those that a kernel has.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/ElementGenerator.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace mlir;
using namespace husk;

using namespace math;

/// `x` less a multiple of two pi. The upstream sine is accurate only there.
static Expr reduceAngle(ExprBuilder &b, Expr x) {
  constexpr double kTurn = 2 * std::numbers::pi, kMagic = 0x1.8p52;
  Expr wide = x.convert(b.getF64Type());
  Expr turns =
      wide * wide.like(1 / kTurn) + wide.like(kMagic) - wide.like(kMagic);
  return (wide - turns * wide.like(kTurn)).convert(b.getF32Type());
}

static Expr buildPower(ExprBuilder &b, Expr x, Expr y) {
  using enum arith::CmpFPredicate;
  auto compare = [&](arith::CmpFPredicate predicate, Expr lhs, Expr rhs) {
    return b.emit<arith::CmpFOp>(predicate, lhs, rhs);
  };
  auto isWhole = [&](Expr value) {
    return compare(OEQ, b.emit<FloorOp>(value), value);
  };
  Expr one = x.like(1.0), size = b.emit<AbsFOp>(x);
  Expr power = b.emit<Exp2Op>(y * b.emit<Log2Op>(size));
  power = b.select(compare(OEQ, y, y.like(0.0)) | compare(OEQ, size, one), one,
                   power);
  Expr ofNegative =
      b.select(isWhole(y * y.like(0.5)), power, power * x.like(-1.0));
  ofNegative = b.select(isWhole(y), ofNegative,
                        x.like(std::numeric_limits<double>::quiet_NaN()));
  return b.select(x < x.like(0.0), ofNegative, power);
}

/// The upstream expansions of these lose all precision near zero, or call a
/// library.
static Expr expand(ExprBuilder &b, Operation *op) {
  Expr x = b.wrap(op->getOperand(0)), one = x.like(1.0), half = x.like(0.5);
  Expr size = b.emit<AbsFOp>(x);
  auto negate = [&](Expr value) { return b.emit<arith::NegFOp>(value); };
  auto withSign = [&](Expr value) { return b.emit<CopySignOp>(value, x); };
  return llvm::TypeSwitch<Operation *, Expr>(op)
      .Case([&](PowFOp own) { return buildPower(b, x, b.wrap(own.getRhs())); })
      .Case([&](CeilOp) { return negate(b.emit<FloorOp>(negate(x))); })
      .Case([&](TruncOp) { return withSign(b.emit<FloorOp>(size)); })
      .Case([&](SinOp) { return b.emit<SinOp>(reduceAngle(b, x)); })
      .Case([&](CosOp) { return b.emit<CosOp>(reduceAngle(b, x)); })
      .Case([&](TanOp) {
        Expr angle = reduceAngle(b, x);
        return b.emit<SinOp>(angle) / b.emit<CosOp>(angle);
      })
      .Case([&](SinhOp) {
        return (b.emit<ExpM1Op>(x) - b.emit<ExpM1Op>(negate(x))) * half;
      })
      .Case([&](CoshOp) {
        return (b.emit<ExpOp>(x) + b.emit<ExpOp>(negate(x))) * half;
      })
      .Case([&](AsinhOp) {
        Expr root = b.emit<SqrtOp>(one + x * x);
        return withSign(b.emit<Log1pOp>(size + size * (size / (one + root))));
      })
      .Case([&](AtanhOp) {
        return withSign(b.emit<Log1pOp>((size + size) / (one - size)) * half);
      })
      .Default(Expr());
}

void husk::expandMath(DecodeOp op) {
  for (Operation &inner : llvm::make_early_inc_range(op.getBody().front())) {
    if (!isa<MathDialect>(inner.getDialect()) || isa<AbsIOp>(inner))
      continue;
    ExprBuilder b(inner.getLoc(), &inner);
    if (Expr expanded = expand(b, &inner)) {
      inner.getResult(0).replaceAllUsesWith(expanded);
      inner.erase();
    }
  }
  RewritePatternSet patterns(op.getContext());
  populateMathPolynomialApproximationPatterns(patterns, [](StringRef name) {
    return !llvm::is_contained({ExpOp::getOperationName(),
                                TanhOp::getOperationName(),
                                ErfcOp::getOperationName()},
                               name);
  });
  std::ignore = applyPatternsGreedily(op.getBody(), std::move(patterns));
}
