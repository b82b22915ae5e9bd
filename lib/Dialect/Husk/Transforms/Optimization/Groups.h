// Finds the ops of a block that a GPU can run in one launch.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_OPTIMIZATION_GROUPS_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_OPTIMIZATION_GROUPS_H

#include "husk/Dialect/Husk/IR/HuskOps.h"

namespace husk {

// Each gives the number of launches that it has saved.
size_t groupProducts(mlir::Block &block);
size_t groupRows(mlir::Block &block);

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_OPTIMIZATION_GROUPS_H
