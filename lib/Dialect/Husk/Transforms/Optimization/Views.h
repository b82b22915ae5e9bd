// Finds where in memory a view lies, at compile time.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_OPTIMIZATION_VIEWS_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_OPTIMIZATION_VIEWS_H

#include "husk/Dialect/Husk/IR/HuskOps.h"

namespace husk {

struct ResolvedView {
  /// Contiguous, unless it is the view itself.
  TensorValue base;
  /// In elements.
  int64_t offset = 0;
  /// How many ops lead from `base` to the view.
  int64_t depth = 0;
};

/// Follows `view` back through ops whose sizes and strides are all static.
ResolvedView resolveView(TensorValue view);

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_OPTIMIZATION_VIEWS_H
