// Elementary functions of f32, to about the last bit, for any target.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_COMMON_FUNCTIONS_H
#define HUSK_LIB_CONVERSION_COMMON_FUNCTIONS_H

#include "Common/Expr.h"

namespace husk {

Expr computeExp(ExprBuilder &b, Expr x);
Expr computeTanh(ExprBuilder &b, Expr x);
Expr computeErfc(ExprBuilder &b, Expr x);
Expr computeSqrt(ExprBuilder &b, Expr x);

} // namespace husk

#endif // HUSK_LIB_CONVERSION_COMMON_FUNCTIONS_H
