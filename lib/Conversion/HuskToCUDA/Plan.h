// Chooses tiles, stages and splits, from a table or else by heuristics.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_PLAN_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_PLAN_H

#include "Kernels.h"
#include "Tuning.h"

namespace husk::cuda {

/// The tiers of a weight with `outputs` rows and `inputs` columns, in ascending
/// order. The last takes any number of rows. They depend on the architecture
/// but not on the very GPU, so neither do the results.
llvm::SmallVector<Tier> planTiers(const KernelSpec &spec, int64_t outputs,
                                  int64_t inputs, const Tuning &tuning);

/// One tier with tiles of `tileRows`, from the heuristics.
Tier planTier(KernelSpec spec, int64_t maxRows, int64_t tileRows,
              int64_t outputs, int64_t inputs);

/// Those of a large GPU of that architecture.
int64_t countMultiprocessors(int capability);

/// Like `planTiers`, for a transposed product.
llvm::SmallVector<Tier> planTransposedTiers(const KernelSpec &spec);

/// Like those two, for a routed product with so many `matrices`.
llvm::SmallVector<Tier> planRoutedTiers(const KernelSpec &spec,
                                        int64_t matrices, int64_t inputs,
                                        bool isTransposed);

/// Whether cuBLAS can multiply by the decoded weight.
bool canDecode(const KernelSpec &spec, int64_t outputs);

/// How many multiplying blocks run on a multiprocessor at once. The kernel
/// tells the assembler, which keeps its registers within that share.
int64_t planResidentBlocks(const KernelSpec &spec);

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_PLAN_H
