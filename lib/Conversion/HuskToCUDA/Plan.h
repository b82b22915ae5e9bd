// The heuristics that choose tiles, stages and splits.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_PLAN_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_PLAN_H

#include "Kernels.h"

namespace husk::cuda {

inline constexpr int64_t kAnyRows = std::numeric_limits<int64_t>::max();

/// How to multiply an input of up to `maxRows` rows.
struct Tier {
  int64_t maxRows = kAnyRows;
  /// 0 to decode the weight, and leave the product to cuBLAS.
  int64_t tileRows = 0;
};

/// In ascending order, for a weight with `outputs` rows. The last takes any
/// number of rows.
llvm::SmallVector<Tier> planTiers(mlir::Type activation, int64_t outputs);

/// The same for a transposed product.
llvm::SmallVector<Tier> planTransposedTiers(const KernelSpec &spec);

/// The shared memory of a multiplying block.
struct Stages {
  int64_t count = 0;
  /// Of one stage, and of the input's tile within it.
  int64_t bytes = 0, inputBytes = 0;
};
Stages planStages(const KernelSpec &spec);

/// Into how many parts to split the `tiles` of K, so that a GPU of that compute
/// capability has enough blocks. It does not depend on the number of rows
/// within the tier, or on the very GPU, so neither do the results.
int64_t planSplits(const KernelSpec &spec, Tier tier, int64_t outputs,
                   int64_t tiles, int capability);

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_PLAN_H
