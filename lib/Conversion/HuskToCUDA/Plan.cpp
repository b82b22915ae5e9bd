// Chooses tiles, stages and splits, from a table or else by heuristics.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Plan.h"
#include "Common/Lowering.h"
#include "husk/Support/Launches.h"

using namespace mlir;

namespace husk::cuda {

static constexpr int64_t kKiB = 1024;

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

static const Chip &getChip(int capability) {
  return *llvm::find_if(
      kChips, [&](const Chip &chip) { return chip.capability <= capability; });
}

int64_t countMultiprocessors(int capability) {
  return getChip(capability).multiprocessors;
}

/// What a thread needs so as not to spill. The tests hold this against ptxas.
static int64_t estimateRegisters(const KernelSpec &spec) {
  if (spec.activation.isF32())
    return 128 + 8 * spec.tileRows;
  // A row has a sum, a group's sum, and half a register of the input.
  bool isPlain = spec.layout.coding == Coding::Integer &&
                 spec.layout.getSpan() == FragmentLayout::kTileColumns;
  bool isDeep = spec.layout.hasCodedPlane() || spec.layout.book;
  return (isDeep ? 144 : isPlain ? 72 : 104) + 3 * spec.tileRows;
}

int64_t planResidentBlocks(const KernelSpec &spec) {
  // More blocks than the last add partial sums, and hide no more latency.
  constexpr int64_t kRegisters = 1 << 16, kMaxRegisters = 256, kMaxBlocks = 3;
  int64_t registers = std::min(estimateRegisters(spec), kMaxRegisters);
  // The driver keeps 1 KiB for each block.
  int64_t sharedBytes = spec.stages * spec.getStageBytes() + kKiB;
  return std::min({kRegisters / (DeviceBuilder::kThreads * registers),
                   getChip(spec.capability).sharedBytes / sharedBytes,
                   kMaxBlocks});
}

/// The most stages that a block can have on every GPU, since PTX runs on later
/// ones too.
static int64_t getMaxStages(const KernelSpec &spec) {
  return 99 * kKiB / spec.getStageBytes();
}

/// Leaves room for several blocks on a multiprocessor.
static int64_t planStages(const KernelSpec &spec) {
  return std::min(std::clamp<int64_t>(52 * kKiB / spec.getStageBytes(), 3, 4),
                  getMaxStages(spec));
}

/// Splits the `tiles` of K until the GPU has enough blocks.
static int64_t planSplits(const KernelSpec &spec, int64_t maxRows,
                          int64_t outputs, int64_t tiles) {
  constexpr int64_t kMinTiles = 2;
  if (maxRows == kAnyRows)
    return 1;
  int64_t room =
      getChip(spec.capability).multiprocessors * planResidentBlocks(spec);
  int64_t blocks = ceilDiv(outputs, kBlockRows) *
                   std::min<int64_t>(ceilDiv(maxRows, spec.tileRows), 2);
  // The partial sums of a tall tile soon take more memory than its weights.
  int64_t wanted = spec.tileRows == kTallTile
                       ? std::min<int64_t>(room / (2 * blocks), 4)
                       : room / blocks;
  return std::max<int64_t>(std::min(wanted, tiles / kMinTiles), 1);
}

bool canDecode(const KernelSpec &spec, int64_t outputs) {
  // PyTorch's integer product on a GPU takes only multiples of 8.
  return !spec.activation.isInteger() || outputs % 8 == 0;
}

/// Those of the table's that suit this very layout, which may have more planes
/// than the one that was measured.
static SmallVector<Tier> findTuned(KernelSpec spec, int64_t outputs,
                                   int64_t inputs, const Tuning &tuning) {
  if (!spec.activation.isF16() && !spec.activation.isBF16())
    return {};
  SmallVector<Tier> tiers;
  for (Tier tier : tuning.find(getCodesName(spec.layout), outputs, inputs)) {
    spec.tileRows = tier.tileRows;
    tier.stages = std::min(tier.stages, getMaxStages(spec));
    tier.splits = std::min(tier.splits, spec.layout.getNumTiles(inputs));
    if (tier.stages < 2)
      return {};
    tiers.push_back(tier);
  }
  return tiers;
}

Tier planTier(KernelSpec spec, int64_t maxRows, int64_t tileRows,
              int64_t outputs, int64_t inputs) {
  spec.tileRows = tileRows;
  spec.stages = planStages(spec);
  return {maxRows, tileRows, spec.stages,
          planSplits(spec, maxRows, outputs, spec.layout.getNumTiles(inputs))};
}

/// Beside the input's registers, a long table, a book, a third plane or one
/// with codes would spill.
static bool hasRoomForTallTile(const KernelSpec &spec) {
  const FragmentLayout &layout = spec.layout;
  bool isLean = layout.getTableEntries() <= FragmentLayout::kShuffleEntries &&
                llvm::is_contained(layout.planes, PlaneType::Absent) &&
                !layout.hasCodedPlane() && !layout.book;
  return spec.activation.isFloat() && getMaxStages(spec) >= 2 &&
         (isLean || spec.usesWarpgroups());
}

static SmallVector<Tier> guessTiers(KernelSpec spec, int64_t outputs,
                                    int64_t inputs) {
  SmallVector<Tier> tiers = {
      {8, 8}, {16, 16}, {spec.activation.isInteger() ? 128 : 64, 32}};
  // Beyond these, the time to write the weight out is small beside cuBLAS's
  // gain.
  spec.tileRows = kTallTile;
  if (hasRoomForTallTile(spec))
    tiers.append(
        {{128, kTallTile}, {spec.usesWarpgroups() ? 512 : 256, kTallTile}});
  if (spec.activation.isF32())
    tiers = {{1, 1}, {4, 4}, {32, 8}};
  if (!canDecode(spec, outputs))
    tiers.back().maxRows = kAnyRows;
  for (Tier &tier : tiers)
    tier = planTier(spec, tier.maxRows, tier.tileRows, outputs, inputs);
  return tiers;
}

SmallVector<Tier> planTiers(const KernelSpec &spec, int64_t outputs,
                            int64_t inputs, const Tuning &tuning) {
  SmallVector<Tier> tiers = findTuned(spec, outputs, inputs, tuning);
  if (tiers.empty())
    tiers = guessTiers(spec, outputs, inputs);
  if (tiers.back().maxRows != kAnyRows)
    tiers.emplace_back();
  for (Tier &tier : tiers)
    if (tier.splits > 1 &&
        ceilDiv(outputs, kBlockRows) >
            launches::kCounters / ((tier.maxRows - 1) / tier.tileRows + 1))
      tier.splits = 1;
  return tiers;
}

SmallVector<Tier> planTransposedTiers(const KernelSpec &spec) {
  Tier fused = spec.activation.isF32() ? Tier{32, 16} : Tier{128, 64};
  // cuBLAS would leave its result in the order of the stored columns.
  if (spec.layout.hasSources() || spec.layout.hasFactors)
    return {{kAnyRows, fused.tileRows}};
  return {fused, {}};
}

SmallVector<Tier> planRoutedTiers(const KernelSpec &spec, int64_t matrices,
                                  int64_t inputs, bool isTransposed) {
  if (isTransposed)
    return {{kAnyRows, planTransposedTiers(spec).front().tileRows}};
  // The choices of one token are so many groups of one row, and share out K.
  constexpr int64_t kChoices = 8;
  bool isFloat = spec.activation.isF32();
  int64_t outputs = spec.matrixRows * std::min(matrices, kChoices),
          middle = isFloat ? 4 : 16;
  SmallVector<Tier> tiers = {
      planTier(spec, kChoices, isFloat ? 1 : 8, outputs, inputs),
      planTier(spec, kAnyRows, middle, outputs, inputs),
      planTier(spec, kAnyRows, 2 * middle, outputs, inputs)};
  tiers[1].maxRows = middle * matrices + kChoices;
  if (ceilDiv(spec.matrixRows, kBlockRows) >
      launches::kCounters / (2 * kChoices))
    tiers[0].splits = 1;
  return tiers;
}

} // namespace husk::cuda
