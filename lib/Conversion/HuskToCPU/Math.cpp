// Functions of vectors of f32.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <numbers>

using namespace mlir;
using namespace husk;

Expr husk::computeActivation(KernelBuilder &b, Activation activation, Expr x) {
  Expr zero = x.like(0.0), half = x.like(0.5), one = x.like(1.0);
  switch (activation) {
  case Activation::Relu:
    return b.select(x < zero, zero, x);
  case Activation::Silu:
    return x / (one + computeExp(b, x * x.like(-1.0)));
  case Activation::Gelu:
    return x * (half * computeErfc(b, x * x.like(-1 / std::numbers::sqrt2)));
  case Activation::GeluTanh:
    break;
  }
  Expr inner = x.like(std::sqrt(2 / std::numbers::pi)) *
               (x + x.like(0.044715) * (x * x * x));
  return half * x * (one + computeTanh(b, inner));
}

Expr husk::findGreatestLane(Expr x) {
  for (int64_t lanes = cast<VectorType>(x.getType()).getNumElements() / 2;
       lanes > 0; lanes /= 2)
    x = x.shuffle(x, llvm::to_vector(llvm::seq(lanes)))
            .max(x.shuffle(x, llvm::to_vector(llvm::seq(lanes, 2 * lanes))));
  return x[0];
}

Expr husk::hasAnyBit(KernelBuilder &b, Expr x) {
  return b.emit<vector::ReductionOp>(
      vector::CombiningKind::OR,
      b.emit<arith::CmpIOp>(arith::CmpIPredicate::ne, x, x.like(0.0)));
}

Expr husk::computeDecay(KernelBuilder &b, Expr x) {
  // NaN stays NaN. The sum has the nearest integer, plus the exponent's bias,
  // in its low bits.
  x = x * x.like(std::numbers::log2e);
  x = b.select(x < x.like(-127.0), x.like(-127.0), x);
  Expr magic = x.like(0x1.8p23 + 127), sum = x + magic,
       rest = x - (sum - magic);
  // A fit of 2^rest from -1/2 to 1/2, to within 1e-7.
  Expr power = x.like(1.32646988e-3);
  for (double factor :
       {9.67150882e-3, 5.55073378e-2, 2.40222421e-1, 6.93146978e-1, 1.0})
    power = b.fma(power, rest, x.like(factor));
  return power * (sum.bitcast(b.getI32Type()) << 23).bitcast(b.getF32Type());
}

Expr husk::sumLanes(KernelBuilder &b, Expr x) {
  int64_t lanes = cast<VectorType>(x.getType()).getNumElements();
  auto take = [&](int64_t first, int64_t end) {
    return x.shuffle(x, llvm::to_vector(llvm::seq(first, end)));
  };
  if (lanes == 1)
    return x[0];
  Expr sum = sumLanes(b, take(0, lanes / 2) + take(lanes / 2, lanes / 2 * 2));
  return lanes % 2 ? sum + x[lanes - 1] : sum;
}
