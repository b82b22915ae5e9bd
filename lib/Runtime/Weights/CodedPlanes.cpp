// Keeps scales, zeros and offsets as the small codes that they are made from.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Levels.h"
#include "Weights/Measure.h"

#include <ATen/ops/zeros.h>

#include <numeric>

namespace husk::runtime {

/// Decoding a plane takes time, so it must make the weight this much smaller.
static constexpr double kMinGain = 1.04;

namespace {

/// A plane as `codes * scale + offset`, all of them rows by groups.
struct Candidate {
  static std::optional<Candidate> find(const PlaneTerms &terms,
                                       PlaneType plain);

  /// For each row and group.
  double getBits(int64_t run) const {
    return static_cast<double>(layout.bits) +
           8.0 * static_cast<double>(layout.getCoarseBytes()) /
               static_cast<double>(run ? run : measured.codes.size(1)) +
           32.0 *
               static_cast<double>(layout.getKeyFloats() -
                                   CodedPlane::Entries) /
               static_cast<double>(measured.codes.numel());
  }

  CodedPlane layout;
  MeasuredPlane measured;
  /// The groups over which its coarser planes are constant, or 0 for a row.
  int64_t period = 0;

private:
  bool encode(const at::Tensor &codes, bool mayLookUp);
  void addCoarsePlanes(const at::Tensor &scale, at::Tensor offset);
  float &getKey(int64_t position) const {
    return measured.key.mutable_data_ptr<float>()[position];
  }
};

} // namespace

static std::optional<float> findOnlyValue(const at::Tensor &plane) {
  auto first = plane[0][0].item<float>();
  return plane.eq(first).all().item<bool>() ? std::optional(first)
                                            : std::nullopt;
}

/// The distance of which all those between `levels` are multiples, if there are
/// at most 256 such steps from the first to the last.
static std::optional<double> findStep(const Levels &levels) {
  double step = 0, range = double{levels.back()} - levels.front();
  for (float level : levels) {
    // Euclid's algorithm is exact on floats.
    for (double rest = double{level} - levels.front(); rest != 0;)
      rest = std::fmod(std::exchange(step, rest), rest);
  }
  if (range > UINT8_MAX * step)
    return std::nullopt;
  return step == 0 ? 1 : step;
}

bool Candidate::encode(const at::Tensor &codes, bool mayLookUp) {
  const CodeReader &reader = CodeReader::get(codes);
  Levels levels = reader.findLevels(codes, UINT8_MAX + 1).value_or(Levels());
  if (levels.empty() || levels.size() > UINT8_MAX + 1)
    return false;
  auto finish = [&](double step, c10::function_ref<uint8_t(float)> number) {
    measured.codes = reader.map(codes, levels, number);
    measured.key = at::zeros({layout.getKeyFloats()}, at::kFloat);
    getKey(CodedPlane::Step) = static_cast<float>(step);
  };

  bool arePowers = std::ranges::all_of(levels, [](float level) {
    return toFloat8(Coding::E8M0, level).has_value();
  });
  std::optional<Float8Fit> fit =
      arePowers ? Float8Fit{Coding::E8M0, 1} : fitFloat8(levels);
  // A few powers of two are evenly spaced only by chance, and the weights of a
  // model should share a kernel.
  if (double step = arePowers ? 0 : findStep(levels).value_or(0)) {
    auto number = [&](float value) {
      return static_cast<uint8_t>((double{value} - levels.front()) / step);
    };
    layout.bits = countBits(number(levels.back()));
    finish(step, number);
    getKey(CodedPlane::First) = levels.front();
  } else if (fit) {
    layout = {8, fit->coding};
    finish(fit->unit, [own = *fit](float value) {
      return toFloat8(own.coding, static_cast<float>(value / own.unit))
          .value_or(0);
    });
  } else if (mayLookUp) {
    layout = {countBits(std::ssize(levels) - 1), Coding::ExactTable};
    finish(1, [&](float value) {
      return static_cast<uint8_t>(std::ranges::lower_bound(levels, value) -
                                  levels.begin());
    });
    std::ranges::copy(levels, &getKey(CodedPlane::Entries));
  }
  return measured.codes.defined();
}

/// What is one number throughout goes into the key.
void Candidate::addCoarsePlanes(const at::Tensor &scale, at::Tensor offset) {
  if (scale.defined()) {
    std::optional<double> unit = findOnlyValue(scale);
    if (!unit) {
      // A float16 that has been multiplied by a power of two becomes one again.
      unit = std::ldexp(1.0, std::ilogb(scale.abs().max().item<float>()) - 15);
      measured.scale = scale.to(at::kDouble).div(*unit).to(at::kFloat);
    }
    for (int64_t position : {CodedPlane::Step, CodedPlane::First})
      getKey(position) = static_cast<float>(getKey(position) * *unit);
  }
  if (offset.defined()) {
    std::optional<float> addend = findOnlyValue(offset);
    getKey(CodedPlane::Addend) = addend.value_or(0);
    measured.offset = addend ? at::Tensor() : std::move(offset);
  }
  for (const at::Tensor &plane : {measured.scale, measured.offset})
    period = std::gcd(period, plane.defined() ? findPeriod(plane) : 0);
  layout.scale = narrow(measured.scale, 1);
  layout.offset = narrow(measured.offset, 0);
}

std::optional<Candidate> Candidate::find(const PlaneTerms &terms,
                                         PlaneType plain) {
  if (!terms.codes.defined() || getBytes(plain) < 2 ||
      std::ranges::any_of(terms.planes, [](const at::Tensor &plane) {
        return plane.defined() && !plane.isfinite().all().item<bool>();
      }))
    return std::nullopt;
  at::Tensor codes = terms.codes;
  auto [scale, zero, offset] = terms.planes;
  if (zero.defined() && findOnlyValue(zero)) {
    codes = codes.sub(zero);
  } else if (zero.defined()) {
    at::Tensor shift = scale.defined() ? zero.mul(scale) : zero;
    offset = offset.defined() ? offset.sub(shift) : shift.neg();
  }
  // A lookup in each group is too slow for the one byte that it would save.
  Candidate candidate;
  if (!candidate.encode(codes, /*mayLookUp=*/plain == PlaneType::F32))
    return std::nullopt;
  candidate.addCoarsePlanes(scale, offset);
  if (!std::isnormal(candidate.getKey(CodedPlane::Step)) ||
      candidate.getBits(candidate.period) >=
          8.0 * static_cast<double>(getBytes(plain)))
    return std::nullopt;
  return candidate;
}

void encodePlanes(MeasuredWeight &weight) {
  PackedLayout &layout = weight.layout;
  std::array<Candidate, kPlanes.size()> found;
  int64_t run = 0;
  for (Plane plane : kPlanes) {
    found[plane] = Candidate::find(std::exchange(weight.inner[plane], {}),
                                   layout.planes[plane])
                       .value_or(Candidate());
    run = std::gcd(run, found[plane].period);
  }

  // The bits of one group of one row.
  double before = static_cast<double>(layout.group * layout.getStepBits()) /
                  PackedLayout::kStepColumns;
  double after = before;
  for (Plane plane : kPlanes) {
    auto plain = static_cast<double>(8 * getBytes(layout.planes[plane]));
    before += plain;
    after += found[plane].layout ? found[plane].getBits(run) : plain;
  }
  if (before <= kMinGain * after)
    return;

  layout.run = run;
  for (Plane plane : kPlanes) {
    if (!found[plane].layout)
      continue;
    MeasuredPlane &own = weight.coded[plane] = found[plane].measured;
    for (at::Tensor *coarse : {&own.scale, &own.offset})
      if (coarse->defined())
        *coarse =
            coarse->slice(1, 0, {}, run ? run : coarse->size(1)).contiguous();
    layout.coded[plane] = found[plane].layout;
    layout.planes[plane] = PlaneType::Absent;
    weight.planes[plane].reset();
  }
}

} // namespace husk::runtime
