// The limits of launches on a GPU, on which several layers rely.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_SUPPORT_LAUNCHES_H
#define HUSK_SUPPORT_LAUNCHES_H

#include <cstdint>

namespace husk::launches {

/// Those that a `husk.gpu_launch` with `counts` gets.
inline constexpr int64_t kCounters = 1 << 16;

/// Products share a launch up to so many rows and outputs.
inline constexpr int64_t kMaxGroupedRows = 16, kMaxGroupedOutputs = 1 << 19;

/// One block computes all of a row that is at most so wide.
inline constexpr int64_t kMaxChainedWidth = 1 << 13;

} // namespace husk::launches

#endif // HUSK_SUPPORT_LAUNCHES_H
