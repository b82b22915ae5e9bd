// The heuristics that choose tiles, stages and splits.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Plan.h"

using namespace mlir;

namespace husk::cuda {

static constexpr int64_t kKiB = 1024;

SmallVector<Tier> planTiers(Type activation, int64_t outputs) {
  if (activation.isF32())
    return {{1, 1}, {4, 4}, {32, 8}, {}};
  // PyTorch's integer product on a GPU takes only multiples of 8.
  if (activation.isInteger() && outputs % 8 != 0)
    return {{8, 8}, {16, 16}, {kAnyRows, 32}};
  return {{8, 8}, {16, 16}, {128, 32}, {}};
}

SmallVector<Tier> planTransposedTiers(const KernelSpec &spec) {
  Tier fused = spec.activation.isF32() ? Tier{32, 16} : Tier{128, 64};
  // cuBLAS would leave its result in the order of the stored columns.
  if (spec.layout.hasSources() || spec.layout.hasFactors)
    return {{kAnyRows, fused.tileRows}};
  return {fused, {}};
}

Stages planStages(const KernelSpec &spec) {
  // The first leaves room for several blocks on a multiprocessor. The second is
  // what a block can have on every GPU.
  constexpr int64_t kWantedBytes = 52 * kKiB, kMaxBytes = 99 * kKiB;
  Stages stages;
  stages.inputBytes = spec.tileRows * FragmentLayout::kTileColumns *
                      getBytes(spec.getOperand());
  stages.bytes = stages.inputBytes + kWarps * spec.layout.getTileBytes();
  stages.count =
      std::min(std::clamp<int64_t>(kWantedBytes / stages.bytes, 3, 4),
               kMaxBytes / stages.bytes);
  return stages;
}

namespace {
struct Chip {
  int capability;
  int64_t multiprocessors, sharedBytes;
};
} // namespace

/// A large GPU of each generation, newest first: RTX 5090, B200, H100, RTX
/// 4090, RTX 3090 and A100.
static constexpr std::array<Chip, 6> kChips = {{{120, 170, 100 * kKiB},
                                                {100, 148, 228 * kKiB},
                                                {90, 132, 228 * kKiB},
                                                {89, 128, 100 * kKiB},
                                                {86, 82, 100 * kKiB},
                                                {0, 108, 164 * kKiB}}};

int64_t planSplits(const KernelSpec &spec, Tier tier, int64_t outputs,
                   int64_t tiles, int capability) {
  // More blocks than this add partial sums, and hide no more latency.
  constexpr int64_t kMaxResident = 3, kMinTiles = 2;
  if (tier.maxRows == kAnyRows)
    return 1;
  const Chip &chip = *llvm::find_if(
      kChips, [&](const Chip &chip) { return chip.capability <= capability; });
  Stages stages = planStages(spec);
  // The driver keeps 1 KiB for each block.
  int64_t resident = std::min(
      kMaxResident, chip.sharedBytes / (stages.count * stages.bytes + kKiB));
  int64_t blocks = ceilDiv(outputs, kWarps * FragmentLayout::kStripRows) *
                   ceilDiv(ceilDiv(tier.maxRows, tier.tileRows), 2);
  return std::max<int64_t>(
      std::min(chip.multiprocessors * resident / blocks, tiles / kMinTiles), 1);
}

} // namespace husk::cuda
