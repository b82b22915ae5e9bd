// Elementary functions of f32, to about the last bit, and small formats, for
// any target.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_COMMON_FUNCTIONS_H
#define HUSK_LIB_CONVERSION_COMMON_FUNCTIONS_H

#include "Common/Expr.h"
#include "husk/Support/PackedLayout.h"

namespace husk {

Expr computeExp(ExprBuilder &b, Expr x);
Expr computeTanh(ExprBuilder &b, Expr x);
Expr computeErfc(ExprBuilder &b, Expr x);
Expr computeSqrt(ExprBuilder &b, Expr x);

Expr computeExp2(ExprBuilder &b, Expr x);

/// These are exact. The first rounds to the nearest, and a tie to even.
Expr computeRound(ExprBuilder &b, Expr x);
Expr computeFloor(ExprBuilder &b, Expr x);
Expr copySign(ExprBuilder &b, Expr magnitude, Expr sign);

/// Between f32, and the bytes of the 8-bit float `type`. Rounding takes the two
/// types that PyTorch computes with, and does as it does with what is too
/// large.
Expr widenFloat8(ExprBuilder &b, Expr bytes, mlir::FloatType type);
Expr roundToFloat8(ExprBuilder &b, Expr x, mlir::FloatType type);

/// The 8 signs of a step, from those that `book` stores.
Expr completeSigns(Expr stored, const Book &book);

} // namespace husk

#endif // HUSK_LIB_CONVERSION_COMMON_FUNCTIONS_H
