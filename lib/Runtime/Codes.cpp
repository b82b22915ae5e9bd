// Finds out from their values what a weight's codes are, and numbers them.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Measure.h"
#include "Parallel.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <bit>
#include <mutex>
#include <numeric>
#include <set>
#include <span>

namespace husk::runtime {

/// Every float type holds the integers up to here, so eager has not rounded
/// them. They are also what a byte less a zero point can be.
static constexpr int64_t kMaxExactCode = 256;
static constexpr size_t kMaxLevels = 2 * kMaxExactCode + 1;
/// Rounding a table to 16 bits costs an entry up to 1.5e-5 of the largest. That
/// is within the accuracy contract while the largest is at most this many times
/// the typical one.
static constexpr double kMaxTableSpread = 4;

/// The distinct values of the codes, in ascending order.
using Levels = std::vector<float>;

/// Applies `encode` to each code. It is called about once for each distinct one
/// in each thread, so it may be slow.
static at::Tensor mapCodes(const at::Tensor &codes,
                           c10::function_ref<uint8_t(float)> encode) {
  constexpr int kCacheBits = 12;
  constexpr int64_t kPieceCodes = 1 << 16;
  int64_t columns = codes.size(1), pieceRows = ceilDiv(kPieceCodes, columns);
  at::Tensor result = at::empty(codes.sizes(), at::kByte);
  auto *bytes = result.mutable_data_ptr<uint8_t>();
  at::Tensor source = codes.detach();
  parallelFor(codes.size(0), pieceRows, [&](int64_t begin, int64_t end) {
    // An entry has the bits of a float, and above them its byte and a flag.
    std::vector<uint64_t> cache(1 << kCacheBits);
    for (int64_t row = begin; row < end; row += pieceRows) {
      at::Tensor piece = source.slice(0, row, std::min(row + pieceRows, end))
                             .to(at::kFloat)
                             .contiguous();
      uint8_t *next = bytes + row * columns;
      for (float value :
           std::span(piece.const_data_ptr<float>(), piece.numel())) {
        auto bits = std::bit_cast<uint32_t>(value);
        uint64_t key = uint64_t{bits} << 1 | 1;
        uint64_t &entry = cache[bits * 0x9E3779B1U >> (32 - kCacheBits)];
        if (entry >> 8 != key)
          entry = key << 8 | encode(value + 0.0F); // Minus zero is zero.
        *next++ = static_cast<uint8_t>(entry);
      }
    }
  });
  return result;
}

static Obstacle tooManyLevels() {
  return Obstacle("its codes take more than 256 values; after unpacking or a "
                  "lookup, only multiply by scales and add offsets");
}

static Levels findLevels(const at::Tensor &codes) {
  std::mutex mutex;
  std::set<float> levels;
  std::atomic<bool> isFinite = true, hasRoom = true;
  mapCodes(codes, [&](float value) {
    if (!std::isfinite(value)) {
      isFinite = false;
    } else if (hasRoom) {
      std::scoped_lock lock(mutex);
      levels.insert(value);
      hasRoom = levels.size() <= kMaxLevels;
    }
    return uint8_t{0};
  });
  if (!isFinite)
    throw Obstacle(
        "its codes are not finite; keep infinity and NaN out of them");
  if (!hasRoom)
    throw tooManyLevels();
  return {levels.begin(), levels.end()};
}

/// The bits that number the codes from 0 to `last`.
static int64_t countBits(int64_t last) {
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
    codes = mapCodes(codes, [&](float value) {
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

/// The byte of `coding` that stands for exactly `value`, if there is one.
static std::optional<uint8_t> toFloat8(Coding coding, float value) {
  c10::Half half = value;
  uint16_t spare = coding == Coding::E4M3 ? 0x407F : 0x00FF;
  if (static_cast<float>(half) != value || (half.x & spare))
    return std::nullopt;
  return coding == Coding::E4M3 ? (half.x >> 8 & 0x80) | (half.x >> 7 & 0x7F)
                                : half.x >> 8;
}

/// Floats of 8 bits are converted much faster than a long table is looked up.
static bool encodeFloat8(MeasuredWeight &weight, const Levels &levels) {
  // A power of two brings the largest into the top binade of the coding. The
  // first of each pair leaves the usual types' scales the same for all weights.
  int largest = std::ilogb(std::max(-levels.front(), levels.back()));
  for (auto [coding, exponent] : {std::pair(Coding::E4M3, 8),
                                  {Coding::E4M3, largest},
                                  {Coding::E5M2, 0},
                                  {Coding::E5M2, largest - 15}}) {
    auto encode = [coding, exponent](float value) {
      return toFloat8(coding, std::ldexp(value, -exponent));
    };
    if (std::abs(exponent) > 32 ||
        !std::ranges::all_of(
            levels, [&](float level) { return encode(level).has_value(); }))
      continue;
    weight.layout.coding = coding;
    weight.codes = mapCodes(
        weight.codes, [&](float value) { return encode(value).value_or(0); });
    at::Tensor &scale = weight.planes[Scale], &zero = weight.planes[Zero];
    double unit = std::ldexp(1.0, exponent);
    scale = scale.defined() ? scale.mul(unit)
                            : at::full(weight.shifts.sizes(), unit, at::kFloat);
    if (zero.defined())
      zero = zero.div(unit);
    return true;
  }
  return false;
}

/// Whether the weights, taken together, are large enough beside the table's
/// largest entry for the table to be rounded.
static bool canRoundTable(const MeasuredWeight &weight, const Levels &levels) {
  int64_t columns = weight.codes.size(1), groups = weight.shifts.size(1);
  int64_t width = weight.layout.getGroupColumns(columns);
  std::array<at::Tensor, kPlanes.size()> planes;
  for (Plane plane : kPlanes)
    planes[plane] = weight.planes[plane].defined()
                        ? weight.planes[plane].contiguous()
                        : at::full(weight.shifts.sizes(),
                                   plane == Scale ? 1 : 0, at::kFloat);
  const auto *codes = weight.codes.const_data_ptr<uint8_t>();
  const auto *scales = planes[Scale].const_data_ptr<float>(),
             *zeros = planes[Zero].const_data_ptr<float>(),
             *offsets = planes[Offset].const_data_ptr<float>();

  double signal = 0, noise = 0;
  for (int64_t group = 0; group < weight.shifts.numel(); ++group) {
    std::array<int32_t, PackedLayout::kShuffleEntries> counts = {};
    for (int64_t left = std::min(width, columns - group % groups * width);
         left > 0; --left)
      ++counts[*codes++];
    double scale = scales[group];
    for (size_t code = 0; code < levels.size(); ++code) {
      double value = (levels[code] - zeros[group]) * scale + offsets[group];
      signal += counts[code] * value * value;
      noise += levels[code] == 0 ? 0 : counts[code] * scale * scale;
    }
  }
  double peak = std::max(-levels.front(), levels.back());
  return peak > 1e-10 && peak < 1e10 &&
         peak * std::sqrt(noise) <= kMaxTableSpread * std::sqrt(signal);
}

static void encodeTable(MeasuredWeight &weight, const Levels &levels) {
  PackedLayout &layout = weight.layout;
  layout.bits = countBits(std::ssize(levels) - 1);
  weight.codes = mapCodes(weight.codes, [&](float value) {
    return static_cast<uint8_t>(std::ranges::lower_bound(levels, value) -
                                levels.begin());
  });
  layout.coding = layout.isNarrow() && canRoundTable(weight, levels)
                      ? Coding::Table
                      : Coding::ExactTable;
  weight.table = at::zeros({layout.getTableEntries()}, at::kFloat);
  std::ranges::copy(levels, weight.table.mutable_data_ptr<float>());
}

void encodeCodes(MeasuredWeight &weight) {
  const at::Tensor &codes = weight.codes;
  weight.shifts = at::zeros(
      {codes.size(0), weight.layout.getNumGroups(codes.size(1))}, at::kByte);
  Levels levels = findLevels(codes);

  // Bytes alone may be part of an exact integer product, so they stay integers.
  bool isBare = codes.scalar_type() == at::kChar &&
                std::ranges::none_of(weight.planes, &at::Tensor::defined);
  bool fitsShuffle = std::ssize(levels) <= PackedLayout::kShuffleEntries;
  std::optional<IntegerFit> fit = fitIntegers(weight, levels, isBare);
  if (fit && (fit->bits <= 4 || !fitsShuffle || isBare))
    return encodeIntegers(weight, levels, *fit);
  if (levels.size() > 256)
    throw tooManyLevels();
  if (fitsShuffle || !encodeFloat8(weight, levels))
    encodeTable(weight, levels);
}

} // namespace husk::runtime
