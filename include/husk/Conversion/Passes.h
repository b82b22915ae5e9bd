// The passes that lower fused ops to generated kernels, or to linalg.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_CONVERSION_PASSES_H
#define HUSK_CONVERSION_PASSES_H

#include "husk/Conversion/Precision.h"
#include "husk/PassStatistic.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/Pass/Pass.h"

namespace husk {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "husk/Conversion/Passes.h.inc"

} // namespace husk

#endif // HUSK_CONVERSION_PASSES_H
