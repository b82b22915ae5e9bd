// The CPU rounds each block of inputs to a fraction of its largest, unless few
// are that large. That is too coarse if many large ones meet weights that are
// next to nothing, as in a pruned layer. Where the large ones meet strong
// weights, it is fine enough even if they are few.
//
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Measure.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>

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

/// For each column, the sum of the squares of what `decode` would give. This
/// reads too much of a weight to go through PyTorch's operators.
static std::vector<float> sumSquares(const MeasuredWeight &weight,
                                     int64_t begin, int64_t end, int64_t step) {
  auto sample = [&](const at::Tensor &all) {
    return all.defined()
               ? all.slice(0, begin, end, step).to(at::kFloat).contiguous()
               : all;
  };
  at::Tensor codes = sample(weight.codes);
  Planes planes;
  std::ranges::transform(weight.planes, planes.begin(), sample);
  int64_t columns = codes.size(1),
          group = weight.layout.getGroupColumns(columns);
  std::vector<float> squares(columns);
  const float *values = codes.const_data_ptr<float>();
  for (int64_t row = 0, place = 0; row < codes.size(0);
       ++row, values += columns) {
    for (int64_t first = 0; first < columns; first += group, ++place) {
      auto get = [&](Plane plane) -> float {
        return planes[plane].defined()
                   ? planes[plane].const_data_ptr<float>()[place]
                   : plane == Scale;
      };
      float scale = get(Scale), zero = get(Zero), offset = get(Offset);
      for (int64_t at = first, last = std::min(first + group, columns);
           at < last; ++at) {
        float value = (values[at] - zero) * scale + offset;
        squares[at] += value * value;
      }
    }
  }
  return squares;
}

/// Slab by slab, since the weight may be a stack of experts.
static at::Tensor findStrengths(const MeasuredWeight &weight) {
  constexpr int64_t kSlabRows = PackedLayout::kSlabRows, kMaxUnsampled = 1024;
  int64_t rows = weight.codes.size(0), step = rows <= kMaxUnsampled ? 1 : 5;
  std::vector<std::pair<int64_t, int64_t>> blocks = listBlocks(weight);
  std::vector<float> least(weight.codes.size(1), INT8_MAX);
  for (int64_t row = 0; row < rows; row += kSlabRows) {
    // A short last slab takes some rows of the one before.
    int64_t begin = std::min(row, rows - kSlabRows);
    std::vector<float> squares =
        sumSquares(weight, begin, begin + kSlabRows, step);
    for (auto [first, width] : blocks) {
      float sum =
          std::accumulate(&squares[first], &squares[first] + width, 0.0F);
      float unit =
          sum / static_cast<float>(width * PackedLayout::kMeanStrength);
      for (int64_t at = first; at < first + width; ++at)
        least[at] =
            std::isnormal(unit) ? std::min(least[at], squares[at] / unit) : 0;
    }
  }
  return at::tensor(least).to(at::kChar);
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
  if (weight.isBare())
    return true;
  at::Tensor dead = findDeadColumns(weight);
  if (dead.numel() >= kMinDead && dead.numel() < weight.codes.size(1)) {
    if (!weight.factors.defined())
      weight.factors = dead.new_ones({weight.codes.size(1)}, at::kFloat);
    weight.factors.index_fill_(0, dead, 0);
    weight.layout.hasFactors = true;
  }
  // With few outputs, the error of a row strays far from its mean.
  if (weight.codes.size(0) >= PackedLayout::kSlabRows)
    weight.strengths = findStrengths(weight);
  return !hasWeakColumns(weight, dead);
}

} // namespace husk::runtime
