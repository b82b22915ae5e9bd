// Writes the body of a husk.map.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_OPTIMIZATION_MAPBODY_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_OPTIMIZATION_MAPBODY_H

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/IRMapping.h"

namespace husk {

/// The row of the result of `op`, which `isRowOp`. `rows` has those of its
/// operands.
mlir::Value buildRow(mlir::ImplicitLocOpBuilder &b, TorchOp op,
                     const mlir::IRMapping &rows);

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_OPTIMIZATION_MAPBODY_H
