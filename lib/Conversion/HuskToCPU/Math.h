// Functions of vectors of f32, within a few units in the last place. The math
// dialect's own expansions call the C library on a processor without FMA.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCPU_MATH_H
#define HUSK_LIB_CONVERSION_HUSKTOCPU_MATH_H

#include "Common/Functions.h"
#include "KernelBuilder.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"

namespace husk {

Expr computeActivation(KernelBuilder &b, Activation activation, Expr x);
/// The greatest of a number of lanes that is a power of two, as a scalar.
Expr findGreatestLane(Expr x);
/// Whether some lane of integers is not zero.
Expr hasAnyBit(KernelBuilder &b, Expr x);
/// `exp(x)` for `x <= 0`, in half the instructions. It is zero below 2^-126.
Expr computeDecay(KernelBuilder &b, Expr x);
/// The sum of the lanes, as a scalar.
Expr sumLanes(KernelBuilder &b, Expr x);

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOCPU_MATH_H
