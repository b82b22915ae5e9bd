// Finds out from their values what a weight's codes are, and numbers them.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Levels.h"
#include "Weights/Measure.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>

#include <bit>
#include <cfloat>
#include <numeric>

namespace husk::runtime {

/// Every float type holds the integers up to here, so eager has not rounded
/// them. They are also what a byte less a zero point can be.
static constexpr int64_t kMaxExactCode = 256;
static constexpr size_t kMaxLevels = 2 * kMaxExactCode + 1;
/// Rounding a table to 16 bits costs an entry up to 1.5e-5 of the largest. That
/// is within the accuracy contract while the largest is at most this many times
/// the typical one.
static constexpr double kMaxTableSpread = 4;

static at::Tensor mapCodes(const at::Tensor &codes, const Levels &levels,
                           c10::function_ref<uint8_t(float)> encode) {
  return CodeReader::get(codes).map(codes, levels, encode);
}

static NoLayout tooManyLevels() { return {Cause::TooManyValues, Term::Codes}; }

static Levels findLevels(const at::Tensor &codes) {
  std::optional<Levels> levels =
      CodeReader::get(codes).findLevels(codes, kMaxLevels);
  if (!levels)
    throw NoLayout(Cause::NotFinite, Term::Codes);
  if (levels->size() > kMaxLevels)
    throw tooManyLevels();
  return *levels;
}

int64_t countBits(int64_t last) {
  return std::max<int64_t>(1, std::bit_width(static_cast<uint64_t>(last)));
}

/// The least code of each group, and the bits that the widest group spans.
static std::pair<at::Tensor, int64_t>
measureGroups(const at::Tensor &codes, int64_t group, const Levels &levels) {
  int64_t padding = ceilDiv(codes.size(1), group) * group - codes.size(1);
  auto inGroups = [&](float filler) {
    return (padding ? at::constant_pad_nd(codes, {0, padding}, filler) : codes)
        .unflatten(1, {-1, group});
  };
  at::Tensor low = inGroups(levels.back()).amin(2).to(at::kFloat);
  at::Tensor high = inGroups(levels.front()).amax(2).to(at::kFloat);
  return {low, countBits(high.sub(low).max().item<int64_t>())};
}

namespace {
/// A way to store integer codes.
struct IntegerFit {
  int64_t bits = 0, spacing = 0;
  /// If defined, each group counts from its own least code. That undoes a zero
  /// point that was taken off in integer arithmetic.
  at::Tensor groupLow;
};
} // namespace

static std::optional<IntegerFit>
fitIntegers(const MeasuredWeight &weight, const Levels &levels, bool isBare) {
  IntegerFit fit;
  for (float level : levels) {
    if (std::abs(level) > kMaxExactCode || level != std::round(level))
      return std::nullopt;
    fit.spacing =
        std::gcd(fit.spacing, static_cast<int64_t>(level - levels[0]));
  }
  fit.spacing = std::max<int64_t>(fit.spacing, 1);
  fit.bits =
      countBits(static_cast<int64_t>(levels.back() - levels[0]) / fit.spacing);

  // The first row usually shows that groups gain nothing.
  int64_t group = weight.layout.getGroupColumns(weight.codes.size(1));
  if (!isBare && fit.spacing == 1 &&
      measureGroups(weight.codes.slice(0, 0, 1), group, levels).second <
          fit.bits) {
    auto [low, bits] = measureGroups(weight.codes, group, levels);
    if ((fit.bits - bits) * group >= 8 || (fit.bits > 8 && bits <= 8))
      fit = {bits, 1, low};
  }
  return fit.bits <= 8 ? std::optional(fit) : std::nullopt;
}

static void encodeIntegers(MeasuredWeight &weight, const Levels &levels,
                           const IntegerFit &fit) {
  PackedLayout &layout = weight.layout;
  at::Tensor &codes = weight.codes, &zero = weight.planes[Zero];
  layout.bits = fit.bits;
  layout.spacing = fit.spacing;
  auto low = static_cast<int64_t>(levels.front());
  auto high = static_cast<int64_t>(levels.back());

  // Prefer the usual ranges, so that the weights of a model share a kernel.
  int64_t first = low, half = 1 << (fit.bits - 1);
  if (int64_t usual = low < 0 ? -half : 0;
      fit.spacing == 1 && usual <= low && high < usual + 2 * half)
    first = usual;
  if (fit.groupLow.defined()) {
    first = 0;
    zero = zero.defined() ? zero.sub(fit.groupLow) : fit.groupLow.neg();
    weight.inner[Zero] = {};
  }
  layout.base = first;

  // A zero point that is one integer throughout is just part of the base.
  if (zero.defined()) {
    auto common = zero[0][0].item<float>();
    if (common == std::round(common) && zero.eq(common).all().item<bool>() &&
        std::abs(common) + std::abs(first) + 2 * half * fit.spacing <=
            PackedLayout::kMaxValue) {
      layout.base -= static_cast<int64_t>(common);
      zero.reset();
    }
  }

  if (fit.spacing > 1) {
    codes = mapCodes(codes, levels, [&](float value) {
      return static_cast<uint8_t>((static_cast<int64_t>(value) - low) /
                                  fit.spacing);
    });
    return;
  }
  weight.shifts = fit.groupLow.defined()
                      ? fit.groupLow.to(at::kShort).to(at::kByte).contiguous()
                      : weight.shifts.fill_(first & 0xFF);
  if (codes.is_floating_point())
    codes = codes.to(at::kShort);
  if (codes.element_size() > 1)
    codes = codes.to(at::kByte);
  codes = codes.contiguous();
}

std::optional<uint8_t> toFloat8(Coding coding, float value) {
  if (coding == Coding::E8M0) {
    int exponent = value > 0 ? std::ilogb(value) : INT_MIN;
    if (exponent < -127 || value != std::ldexp(1.0F, exponent))
      return std::nullopt;
    return exponent + 127;
  }
  c10::Half half = value;
  uint16_t spare = coding == Coding::E4M3 ? 0x407F : 0x00FF;
  if (static_cast<float>(half) != value || (half.x & spare))
    return std::nullopt;
  return coding == Coding::E4M3 ? (half.x >> 8 & 0x80) | (half.x >> 7 & 0x7F)
                                : half.x >> 8;
}

std::optional<Float8Fit> fitFloat8(const Levels &levels) {
  // A power of two brings the largest into the top binade of the coding. The
  // first of each pair leaves the usual types' scales the same for all weights.
  int largest = std::ilogb(std::max({-levels.front(), levels.back(), FLT_MIN}));
  for (auto [coding, exponent] : {std::pair(Coding::E4M3, 8),
                                  {Coding::E4M3, largest},
                                  {Coding::E5M2, 0},
                                  {Coding::E5M2, largest - 15}}) {
    Float8Fit fit{coding, std::ldexp(1.0, exponent)};
    if (std::abs(exponent) <= 32 &&
        std::ranges::all_of(levels, [&](float level) {
          return toFloat8(fit.coding, static_cast<float>(level / fit.unit))
              .has_value();
        }))
      return fit;
  }
  return std::nullopt;
}

/// Floats of 8 bits are converted much faster than a long table is looked up.
static bool encodeFloat8(MeasuredWeight &weight, const Levels &levels) {
  std::optional<Float8Fit> fit = fitFloat8(levels);
  if (!fit)
    return false;
  weight.layout.coding = fit->coding;
  weight.codes = mapCodes(weight.codes, levels, [own = *fit](float value) {
    return toFloat8(own.coding, static_cast<float>(value / own.unit))
        .value_or(0);
  });
  if (!weight.planes[Scale].defined())
    weight.planes[Scale] =
        weight.shifts.new_ones(weight.shifts.sizes(), at::kFloat);
  weight.multiply(Scale, fit->unit);
  weight.multiply(Zero, 1 / fit->unit);
  return true;
}

/// For each row and group of `codes`, which index `table`: the sums of its
/// entries and of their squares, and how many of them are not zero.
static at::Tensor sumEntries(const at::Tensor &codes, const at::Tensor &table,
                             int64_t width) {
  int64_t rows = getPieceRows(codes), groups = ceilDiv(codes.size(1), width);
  at::Tensor sums = table.new_empty({3, codes.size(0), groups});
  for (int64_t row = 0; row < codes.size(0); row += rows) {
    at::Tensor piece = codes.slice(0, row, row + rows);
    at::Tensor entries =
        table.index_select(0, piece.flatten().to(at::kInt)).view_as(piece);
    if (int64_t padding = groups * width - codes.size(1))
      entries = at::constant_pad_nd(entries, {0, padding});
    entries = entries.unflatten(1, {groups, width});
    sums.slice(1, row, row + rows)
        .copy_(at::stack({entries.sum(2), entries.mul(entries).sum(2),
                          entries.sign().abs_().sum(2)}));
  }
  return sums.to(at::kDouble);
}

/// Whether the weights, taken together, are large enough beside the table's
/// largest entry for the table to be rounded.
static bool canRoundTable(const MeasuredWeight &weight, const Levels &levels) {
  int64_t columns = weight.codes.size(1);
  int64_t width = weight.layout.getGroupColumns(columns);
  at::Tensor sums = sumEntries(
      weight.codes, at::tensor(levels).to(weight.codes.device()), width);
  auto getPlane = [&](Plane plane) {
    return weight.planes[plane].defined()
               ? weight.planes[plane].to(at::kDouble)
               : sums.new_full({}, plane == Scale ? 1 : 0);
  };
  at::Tensor counts = sums.new_full({sums.size(2)}, width);
  counts[-1].fill_(columns - (sums.size(2) - 1) * width);

  // A weight is `entry * scale + shift`.
  at::Tensor scale = getPlane(Scale);
  at::Tensor shift = getPlane(Offset) - getPlane(Zero) * scale;
  auto signal =
      (scale * (scale * sums[1] + 2 * shift * sums[0]) + shift * shift * counts)
          .sum()
          .item<double>();
  auto noise = (scale * scale * sums[2]).sum().item<double>();
  double peak = std::max(-levels.front(), levels.back());
  return peak > 1e-10 && peak < 1e10 &&
         peak * std::sqrt(noise) <= kMaxTableSpread * std::sqrt(signal);
}

static void encodeTable(MeasuredWeight &weight, const Levels &levels,
                        bool mayRound) {
  PackedLayout &layout = weight.layout;
  layout.bits = countBits(std::ssize(levels) - 1);
  weight.codes = mapCodes(weight.codes, levels, [&](float value) {
    return static_cast<uint8_t>(std::ranges::lower_bound(levels, value) -
                                levels.begin());
  });
  layout.coding = mayRound && layout.isNarrow() && canRoundTable(weight, levels)
                      ? Coding::Table
                      : Coding::ExactTable;
  weight.table = at::zeros({layout.getTableEntries()}, at::kFloat);
  std::ranges::copy(levels, weight.table.mutable_data_ptr<float>());
}

void encodeCodes(MeasuredWeight &weight, bool needsFloats) {
  const at::Tensor &codes = weight.codes;
  weight.shifts = codes.new_zeros(
      {codes.size(0), weight.layout.getNumGroups(codes.size(1))}, at::kByte);
  Levels levels = findLevels(codes);

  bool isBare = weight.isBare();
  bool fitsShuffle = std::ssize(levels) <= PackedLayout::kShuffleEntries;
  std::optional<IntegerFit> fit = fitIntegers(weight, levels, isBare);
  if (fit && (fit->bits <= 4 || !fitsShuffle || isBare) &&
      (!needsFloats || levels.size() > 256))
    return encodeIntegers(weight, levels, *fit);
  if (levels.size() > 256)
    throw tooManyLevels();
  if (fitsShuffle || !encodeFloat8(weight, levels))
    encodeTable(weight, levels, !needsFloats);
}

} // namespace husk::runtime
