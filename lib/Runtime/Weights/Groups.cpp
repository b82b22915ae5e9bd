// Finds the groups of columns over which a weight's planes are constant.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Measure.h"

#include <ATen/ops/arange.h>

#include <numeric>

namespace husk::runtime {

/// A group of fewer columns than this would be mostly padding and planes.
static constexpr int64_t kMinGroup = 4;
/// What dividing a factor out of a plane again can be wrong by.
static constexpr double kQuotientError = 1e-6;

static bool isTooFine(int64_t period) {
  return period != 0 && period < kMinGroup;
}

/// Whether each column but the first differs from the one before.
static at::Tensor findChanges(const at::Tensor &values, double tolerance = 0) {
  at::Tensor left = values.slice(1, 0, -1), right = values.slice(1, 1);
  if (tolerance == 0)
    return left.ne(right).any(0);
  return left.sub(right).abs_().gt(left.abs().mul_(tolerance)).any(0);
}

/// The columns at which runs of equal ones start, and then their number.
static std::vector<int64_t> findStarts(const at::Tensor &changes) {
  at::Tensor flags = changes.cpu().contiguous();
  const bool *changed = flags.const_data_ptr<bool>();
  std::vector<int64_t> starts = {0};
  for (int64_t position = 0; position < flags.numel(); ++position)
    if (changed[position])
      starts.push_back(position + 1);
  starts.push_back(flags.numel() + 1);
  return starts;
}

/// What divides all of `starts` but the end. 0 if there is a single run.
static int64_t findPeriod(const std::vector<int64_t> &starts) {
  return std::accumulate(starts.begin(), starts.end() - 1, int64_t{0},
                         std::gcd<int64_t, int64_t>);
}

int64_t findPeriod(const at::Tensor &values) {
  return findPeriod(findStarts(findChanges(values)));
}

namespace {

/// A plane that is constant on runs of `run` columns.
struct Runs {
  static Runs find(at::Tensor plane, int64_t rows, int64_t columns);

  /// The value of each row at the start of each of `count` groups.
  at::Tensor sample(int64_t group, int64_t count) const {
    if (group == run && count == values.size(1))
      return values;
    return values.index_select(
        1, at::arange(count, values.device()).mul(group).floor_divide(run));
  }

  /// Rows by runs, in f32.
  at::Tensor values;
  int64_t run = 0;
  /// What divides every column at which a value changes. 0 if none does.
  int64_t period = 0;
};

/// An order of the columns that brings equal ones together.
struct Grouping {
  /// Undefined if they are together already.
  at::Tensor order;
  int64_t group = 0;
};

} // namespace

Runs Runs::find(at::Tensor plane, int64_t rows, int64_t columns) {
  // Broadcast dimensions at the end are runs that need no reading.
  int64_t run = 1;
  while (plane.dim() > 0 && (plane.stride(-1) == 0 || plane.size(-1) == 1)) {
    run *= plane.size(-1);
    plane = plane.select(-1, 0);
  }
  if (plane.scalar_type() != at::kBFloat16 && plane.scalar_type() != at::kHalf)
    plane = plane.to(at::kFloat);
  int64_t aligned = std::gcd(run, columns);
  at::Tensor values = plane.reshape({-1, 1})
                          .expand({-1, run / aligned})
                          .reshape({rows, columns / aligned});
  int64_t period = aligned * findPeriod(values);

  // Keep one value for each period, and let the rest go.
  run = period ? period : columns;
  values = Runs{values, aligned, period}.sample(run, ceilDiv(columns, run));
  return {values.to(at::kFloat), run, period};
}

/// Groups the columns of `planes`, each of which has a value for every code.
static std::optional<Grouping>
groupColumns(const Planes &planes, const at::Tensor &codes, double tolerance) {
  int64_t columns = codes.size(1);
  auto findRuns = [&](const at::Tensor &order) {
    at::Tensor changes = codes.new_zeros({columns - 1}, at::kBool);
    for (const at::Tensor &plane : planes)
      if (plane.defined())
        changes |= findChanges(
            order.defined() ? plane.index_select(1, order) : plane, tolerance);
    return findStarts(changes);
  };
  if (int64_t period = findPeriod(findRuns({})); !isTooFine(period))
    return Grouping{{}, period};

  // Equal columns have equal sums under any weighting of the rows, and others
  // hardly ever do. Sorting by the sums only proposes; comparing decides.
  at::Tensor sums = codes.new_zeros({columns}, at::kDouble);
  for (Plane plane : kPlanes) {
    if (!planes[plane].defined())
      continue;
    int64_t stride = ceilDiv(planes[plane].size(0), 256);
    at::Tensor rows = planes[plane].slice(0, 0, {}, stride).to(at::kDouble);
    at::Tensor weights = at::arange(rows.size(0), rows.options())
                             .add(1 + static_cast<int>(plane));
    sums += rows.t().mv(weights.square().sin());
  }
  at::Tensor order = sums.argsort(/*stable=*/true, /*dim=*/0);
  std::vector<int64_t> starts = findRuns(order);

  // A short group has to be the last.
  size_t shortest = 0;
  for (size_t run = 0; run + 1 < starts.size(); ++run)
    if (starts[run + 1] - starts[run] < starts[shortest + 1] - starts[shortest])
      shortest = run;
  int64_t group = 0;
  for (size_t run = 0; run + 1 < starts.size(); ++run)
    if (run != shortest)
      group = std::gcd(group, starts[run + 1] - starts[run]);
  if (isTooFine(group))
    return std::nullopt;
  at::Tensor tail = order.slice(0, starts[shortest]);
  tail.copy_(tail.roll(starts[shortest] - starts[shortest + 1]));
  return Grouping{order, group};
}

/// Divides each column of the scale and the offset by a factor, which it gives.
/// That makes columns equal if they differ by a factor alone.
static at::Tensor divideByFactors(Planes &planes) {
  if (!planes[Scale].defined())
    return {};
  at::Tensor least = planes[Scale].abs().amin(1);
  int64_t row = least.argmax().item<int64_t>();
  if (least[row].item<float>() == 0)
    return {};
  at::Tensor factors = planes[Scale][row].clone();
  for (Plane plane : {Scale, Offset})
    if (planes[plane].defined())
      planes[plane] = planes[plane].div(factors);
  return factors;
}

/// Handles planes that change from column to column because the columns are
/// permuted, or each has a factor. Both then move onto the activations.
static bool groupByValue(Planes planes, MeasuredWeight &weight) {
  int64_t columns = weight.codes.size(1);
  std::optional<Grouping> found = groupColumns(planes, weight.codes, 0);
  if (!found)
    weight.factors = divideByFactors(planes);
  if (weight.factors.defined())
    found = groupColumns(planes, weight.codes, kQuotientError);
  if (!found)
    return false;

  PackedLayout &layout = weight.layout;
  layout.group = found->group;
  layout.hasOrder = found->order.defined();
  layout.hasFactors = weight.factors.defined();
  at::Tensor firsts = at::arange(0, columns, layout.getGroupColumns(columns),
                                 weight.codes.device());
  if (layout.hasOrder) {
    firsts = found->order.index_select(0, firsts);
    weight.codes = weight.codes.index_select(1, found->order);
    weight.order = found->order.to(at::kInt);
    if (layout.hasFactors)
      weight.factors = weight.factors.index_select(0, found->order);
  }
  for (Plane plane : kPlanes)
    if (planes[plane].defined())
      weight.planes[plane] = planes[plane].index_select(1, firsts);
  return true;
}

/// Takes what each plane is computed from at the first column of each group.
static void sampleInnerTerms(WeightTerms &terms, MeasuredWeight &weight) {
  if (!weight.layout.group || weight.layout.hasFactors)
    return;
  at::Tensor firsts =
      at::arange(0, terms.columns, weight.layout.group, weight.codes.device());
  if (weight.layout.hasOrder)
    firsts = weight.order.index_select(0, firsts);
  auto sample = [&](at::Tensor &term) {
    if (!term.defined())
      return at::Tensor();
    Runs runs = Runs::find(std::exchange(term, {}), terms.rows, terms.columns);
    return runs.values.index_select(1, firsts.floor_divide(runs.run));
  };
  for (Plane plane : kPlanes) {
    if (!weight.planes[plane].defined())
      continue;
    weight.inner[plane].codes = sample(terms.inner[plane].codes);
    std::ranges::transform(terms.inner[plane].planes,
                           weight.inner[plane].planes.begin(), sample);
  }
}

void findGroups(WeightTerms &terms, MeasuredWeight &weight) {
  std::array<Runs, kPlanes.size()> runs;
  for (Plane plane : kPlanes) {
    if (!terms.planes[plane].defined())
      continue;
    runs[plane] =
        Runs::find(std::move(terms.planes[plane]), terms.rows, terms.columns);
    if (!runs[plane].values.isfinite().all().item<bool>())
      throw NoLayout(Cause::NotFinite, toTerm(plane));
  }

  int64_t group = std::gcd(runs[Scale].period, runs[Offset].period);
  Runs &zero = runs[Zero];
  if (isTooFine(std::gcd(group, zero.period)) && zero.values.defined() &&
      (!isTooFine(group) || zero.values.equal(zero.values.round()))) {
    // Such a zero point is a second source of code bits.
    weight.codes = weight.codes.sub(zero.sample(1, terms.columns));
    zero = {};
  }
  group = std::gcd(group, zero.period);

  PackedLayout &layout = weight.layout;
  layout.group = isTooFine(group) ? 1 : group;
  Planes planes;
  for (Plane plane : kPlanes)
    if (runs[plane].values.defined())
      planes[plane] = runs[plane].sample(layout.getGroupColumns(terms.columns),
                                         layout.getNumGroups(terms.columns));
  if (!isTooFine(group))
    weight.planes = planes;
  else if (!groupByValue(planes, weight))
    throw NoLayout(Cause::SmallGroups,
                   isTooFine(runs[Scale].period) ? Term::Scale : Term::Offset);
  sampleInnerTerms(terms, weight);
}

} // namespace husk::runtime
