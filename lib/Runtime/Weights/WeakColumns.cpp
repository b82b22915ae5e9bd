// Measures what the CPU needs to round a weight's inputs. It rounds each block
// of them to a fraction of its largest, which is too coarse if large ones meet
// weights that are next to nothing, as in a pruned layer. Where they meet
// strong weights, it is fine enough even if they are few.
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Devices/Parallel.h"
#include "Weights/Measure.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <numeric>

namespace husk::runtime {

/// The weights in every `step`th row from `begin` to `end`, in `columns`.
static at::Tensor decode(const MeasuredWeight &weight,
                         const at::Tensor &columns, int64_t begin, int64_t end,
                         int64_t step) {
  at::Tensor values = weight.codes.slice(0, begin, end, step)
                          .index_select(1, columns)
                          .to(at::kFloat);
  at::Tensor groups =
      columns.floor_divide(weight.layout.getGroupColumns(weight.codes.size(1)));
  auto getPlane = [&](Plane plane) {
    return weight.planes[plane].defined()
               ? weight.planes[plane]
                     .slice(0, begin, end, step)
                     .index_select(1, groups)
               : values.new_full({}, plane == Scale ? 1 : 0);
  };
  return values.sub_(getPlane(Zero))
      .mul_(getPlane(Scale))
      .add_(getPlane(Offset));
}

/// The columns whose weights are all zero. The first rows rule out most.
static at::Tensor findDeadColumns(const MeasuredWeight &weight) {
  at::Tensor dead = at::arange(weight.codes.size(1));
  constexpr int64_t kFirstRows = 16, kPieceRows = 256;
  for (int64_t row = 0, end = kFirstRows;
       row < weight.codes.size(0) && dead.numel();
       row = std::exchange(end, end + kPieceRows))
    dead = dead.masked_select(decode(weight, dead, row, end, 1).eq(0).all(0));
  return dead;
}

/// The first column and the width of each.
static std::vector<std::pair<int64_t, int64_t>>
listBlocks(const MeasuredWeight &weight) {
  int64_t columns = weight.codes.size(1),
          group = weight.layout.getGroupColumns(columns),
          width = weight.layout.getBlockColumns();
  std::vector<std::pair<int64_t, int64_t>> blocks;
  for (int64_t first = 0, end = 0; first < columns; first = end) {
    end = std::min({first + width, (first / group + 1) * group, columns});
    blocks.emplace_back(first, end - first);
  }
  return blocks;
}

/// Adds the square of each weight in `row` to its column's. This reads too much
/// of a weight to go through PyTorch's operators.
template <typename Code>
static void addSquares(const MeasuredWeight &weight, int64_t row,
                       float *__restrict squares) {
  int64_t columns = weight.codes.size(1),
          group = weight.layout.getGroupColumns(columns);
  const Code *codes = weight.codes.const_data_ptr<Code>() + row * columns;
  std::array<const float *, kPlanes.size()> planes = {};
  for (Plane plane : kPlanes)
    if (const at::Tensor &own = weight.planes[plane]; own.defined())
      planes[plane] = own.const_data_ptr<float>() + row * own.size(1);
  for (int64_t first = 0; first < columns; first += group) {
    auto next = [&](Plane plane) -> float {
      return planes[plane] ? *planes[plane]++ : plane == Scale;
    };
    float scale = next(Scale), zero = next(Zero), offset = next(Offset);
    for (int64_t at = first, last = std::min(first + group, columns); at < last;
         ++at) {
      float value = (static_cast<float>(codes[at]) - zero) * scale + offset;
      squares[at] += value * value;
    }
  }
}

/// Sets the energies of the panels of `slab`, and the strengths that it has.
static void weighSlab(const MeasuredWeight &weight, int64_t slab,
                      float *energies, int8_t *strengths) {
  using Layout = PackedLayout;
  int64_t columns = weight.codes.size(1),
          end = std::min(weight.codes.size(0), (slab + 1) * Layout::kSlabRows);
  std::vector<std::pair<int64_t, int64_t>> blocks = listBlocks(weight);
  std::vector<float> inSlab(columns), inPanel;
  for (int64_t top = slab * Layout::kSlabRows; top < end;
       top += Layout::kPanelRows) {
    inPanel.assign(columns, 0);
    AT_DISPATCH_ALL_TYPES_AND2(
        at::kHalf, at::kBFloat16, weight.codes.scalar_type(), "weighSlab", [&] {
          for (int64_t row = top; row < std::min(end, top + Layout::kPanelRows);
               ++row)
            addSquares<scalar_t>(weight, row, inPanel.data());
        });
    float *own = energies + top / Layout::kPanelRows * Layout::kClasses;
    for (int64_t block = 0; auto [first, width] : blocks) {
      float &most = own[block++ % Layout::kClasses];
      most =
          std::max(most, std::reduce(&inPanel[first], &inPanel[first] + width));
    }
    std::ranges::transform(inSlab, inPanel, inSlab.begin(), std::plus());
  }
  for (auto [first, width] : blocks) {
    float unit = std::reduce(&inSlab[first], &inSlab[first] + width) /
                 static_cast<float>(width * Layout::kMeanStrength);
    for (int64_t at = first; at < first + width && std::isnormal(unit); ++at)
      strengths[at] =
          static_cast<int8_t>(std::min<float>(INT8_MAX, inSlab[at] / unit));
  }
}

/// Strengths go slab by slab, since the weight may be a stack of experts. With
/// fewer outputs, the error of a row strays far from its mean.
static void weigh(MeasuredWeight &weight) {
  weight.codes = weight.codes.contiguous();
  for (at::Tensor &plane : weight.planes)
    plane = plane.defined() ? plane.contiguous() : plane;
  int64_t rows = weight.codes.size(0), columns = weight.codes.size(1),
          slabs = ceilDiv(rows, PackedLayout::kSlabRows);
  at::Tensor energies = at::zeros({ceilDiv(rows, PackedLayout::kPanelRows),
                                   PackedLayout::kClasses},
                                  at::kFloat),
             strengths = at::zeros({slabs, columns}, at::kChar);
  auto *allEnergies = energies.mutable_data_ptr<float>();
  auto *allStrengths = strengths.mutable_data_ptr<int8_t>();
  parallelFor(slabs, /*grain=*/1, [&](int64_t begin, int64_t end) {
    for (int64_t slab = begin; slab < end; ++slab)
      weighSlab(weight, slab, allEnergies, allStrengths + slab * columns);
  });
  weight.energies = energies.to(at::kBFloat16);
  if (int64_t whole = rows / PackedLayout::kSlabRows)
    weight.strengths = strengths.narrow(0, 0, whole).amin(0);
}

/// Whether in some block a quarter of the columns that count are far weaker
/// than the block as a whole. `silenced` ones do not count.
static bool hasWeakColumns(const MeasuredWeight &weight,
                           const at::Tensor &silenced) {
  constexpr int64_t kSampledRows = 64, kMinWeak = 4;
  constexpr double kMaxSpread = 12;
  int64_t rows = weight.codes.size(0), columns = weight.codes.size(1);
  // An odd step does not fall in with a pattern of rows.
  at::Tensor squares =
      decode(weight, at::arange(columns), 0, rows, rows / kSampledRows | 1)
          .to(at::kDouble)
          .square_()
          .sum(0);
  squares.index_fill_(0, silenced, -1);
  c10::ArrayRef<double> all(squares.const_data_ptr<double>(), columns);
  for (auto [first, width] : listBlocks(weight)) {
    std::vector<double> block;
    std::ranges::copy_if(all.slice(first, width), std::back_inserter(block),
                         [](double own) { return own >= 0; });
    std::ranges::sort(block);
    int64_t weak = std::max(std::ssize(block) / 4, kMinWeak);
    auto getMean = [&](int64_t count) {
      return std::accumulate(block.begin(), block.begin() + count, 0.0) /
             static_cast<double>(count);
    };
    if (weak < std::ssize(block) &&
        getMean(weak) * kMaxSpread * kMaxSpread < getMean(std::ssize(block)))
      return true;
  }
  return false;
}

bool allowRounding(MeasuredWeight &weight) {
  // A few are dead by chance in a weight of few rows.
  constexpr int64_t kMinDead = 4;
  weigh(weight);
  if (weight.isBare())
    return true;
  at::Tensor dead = findDeadColumns(weight);
  if (dead.numel() >= kMinDead && dead.numel() < weight.codes.size(1)) {
    if (!weight.factors.defined())
      weight.factors = dead.new_ones({weight.codes.size(1)}, at::kFloat);
    weight.factors.index_fill_(0, dead, 0);
    weight.layout.hasFactors = true;
  }
  return !hasWeakColumns(weight, dead);
}

} // namespace husk::runtime
