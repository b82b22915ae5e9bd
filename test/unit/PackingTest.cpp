// Measuring finds the narrowest layout, and packing loses nothing.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Packing.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/full.h>
#include <gtest/gtest.h>

using namespace husk;
using namespace husk::runtime;

namespace {

constexpr int64_t kRows = 19, kColumns = 100;

/// Codes that go round and round from `low` to `high`, and differ along each
/// column.
WeightTerms makeTerms(int64_t low, int64_t high) {
  at::Tensor codes = at::arange(kRows * (kColumns + 1))
                         .view({kRows, -1})
                         .narrow(1, 0, kColumns)
                         .flatten();
  return {kRows, kColumns, codes.remainder(high - low + 1).add(low), {}};
}

/// A plane that is `unit` times the number of its group, counted from 1.
at::Tensor makePlane(int64_t group, double unit) {
  return at::arange(kColumns).floor_divide(group).add(1).mul(unit).expand(
      {kRows, kColumns});
}

/// A plane with unrelated values for each row and each of `groups`.
at::Tensor makeIrregularPlane(const at::Tensor &groups) {
  return at::arange(kRows).unsqueeze(1).mul(kColumns).add(groups).sin().add(2);
}

/// The fields of the layout that differ from their defaults, or the obstacle.
std::string describe(WeightTerms terms) {
  auto measured = measure(std::move(terms));
  if (auto *obstacle = std::get_if<Obstacle>(&measured))
    return c10::str(EnumNameCause(obstacle->cause), " in ",
                    EnumNameTerm(obstacle->term));
  const PackedLayout &layout = std::get<MeasuredWeight>(measured).layout;
  std::string text =
      c10::str("bits = ", layout.bits, ", group = ", layout.group);
  auto addIf = [&](bool holds, const auto &...parts) {
    text += holds ? c10::str(", ", parts...) : "";
  };
  addIf(layout.base != 0, "base = ", layout.base);
  addIf(layout.spacing != 1, "spacing = ", layout.spacing);
  addIf(layout.coding != Coding::Integer, "coding = \"", getName(layout.coding),
        '"');
  for (Plane plane : kPlanes)
    addIf(layout.planes[plane] != PlaneType::Absent, kPlaneNames[plane], " = ",
          getName(layout.planes[plane]));
  addIf(layout.hasOrder, "order = true");
  addIf(layout.hasFactors, "factors = true");
  return text;
}

std::string describeCodes(const at::Tensor &codes) {
  return describe({kRows, kColumns, codes, {}});
}

TEST(Measure, WidthFollowsTheValues) {
  EXPECT_EQ(describe(makeTerms(0, 1)), "bits = 1, group = 0");
  EXPECT_EQ(describe(makeTerms(-3, 3)), "bits = 3, group = 0, base = -4");
  EXPECT_EQ(describe(makeTerms(100, 115)), "bits = 4, group = 0, base = 100");
  EXPECT_EQ(describe(makeTerms(-127, 127)), "bits = 8, group = 0, base = -128");
  EXPECT_EQ(describe(makeTerms(0, 1000)), "TooManyValues in Codes");
}

TEST(Measure, CodingFollowsTheValues) {
  at::Tensor nibbles = makeTerms(0, 15).codes, bytes = makeTerms(0, 255).codes;
  EXPECT_EQ(describeCodes(nibbles.mul(2).sub(15)),
            "bits = 4, group = 0, base = -15, spacing = 2");
  EXPECT_EQ(describeCodes(nibbles.sin()),
            R"(bits = 4, group = 0, coding = "table")");
  EXPECT_EQ(describeCodes(bytes.sin()),
            R"(bits = 8, group = 0, coding = "exact_table")");
  at::Tensor reals = bytes.sub(128).mul(0.37);
  EXPECT_EQ(describeCodes(reals.to(at::kFloat8_e4m3fn)),
            R"(bits = 8, group = 0, coding = "e4m3", scale = bf16)");
  EXPECT_EQ(describeCodes(bytes.div(10).sub(12).exp2().to(at::kFloat8_e5m2)),
            R"(bits = 8, group = 0, coding = "e5m2")");
}

TEST(Measure, ATableWithARareLargeEntryIsNotRounded) {
  at::Tensor codes = makeTerms(0, 7).codes.sin();
  codes[0] = 1000;
  EXPECT_EQ(describeCodes(codes),
            R"(bits = 4, group = 0, coding = "exact_table")");
}

TEST(Measure, PlanesShareTheLargestGroupAndKeepTheNarrowestType) {
  WeightTerms terms = makeTerms(0, 15);
  terms.planes = {makePlane(20, 0.5), makePlane(50, 1), makePlane(100, 0.1)};
  EXPECT_EQ(describe(terms),
            "bits = 4, group = 10, scale = bf16, zero = i8, offset = f32");
}

TEST(Measure, ConstantZeroPointJoinsTheBase) {
  WeightTerms terms = makeTerms(0, 15);
  terms.planes[Zero] = at::full({kRows, kColumns}, 8);
  EXPECT_EQ(describe(terms), "bits = 4, group = 0, base = -8");
}

TEST(Measure, ZeroPointsTakenOffInIntegersAreFoundAgain) {
  WeightTerms terms = makeTerms(0, 15);
  terms.codes = terms.codes.view({kRows, kColumns}).sub(makePlane(20, 3));
  terms.planes[Scale] = makePlane(20, 0.5);
  EXPECT_EQ(describe(terms), "bits = 4, group = 20, scale = bf16, zero = i8");
}

TEST(Measure, ColumnsMoveOntoTheActivations) {
  at::Tensor columns = at::arange(kColumns), factors = columns.cos().add(3);
  at::Tensor shuffled = columns.mul(37).remainder(kColumns).floor_divide(16);
  WeightTerms terms = makeTerms(0, 15);
  terms.planes[Scale] = makeIrregularPlane(shuffled);
  EXPECT_EQ(describe(terms), "bits = 4, group = 16, scale = f32, order = true");
  terms.planes[Scale] =
      makeIrregularPlane(columns.floor_divide(16)).mul(factors);
  EXPECT_EQ(describe(terms),
            "bits = 4, group = 16, scale = f32, factors = true");
  terms.planes[Scale] = makeIrregularPlane(shuffled).mul(factors);
  EXPECT_EQ(describe(terms),
            "bits = 4, group = 16, scale = f32, order = true, factors = true");
  terms.planes[Scale] = makeIrregularPlane(columns);
  EXPECT_EQ(describe(terms), "SmallGroups in Scale");
}

TEST(Measure, RefusesWhatIsNotFinite) {
  WeightTerms terms = makeTerms(0, 15);
  EXPECT_EQ(describeCodes(terms.codes.log()), "NotFinite in Codes");
  terms.planes[Scale] = makePlane(20, INFINITY);
  EXPECT_EQ(describe(terms), "NotFinite in Scale");
}

/// Reads a code back by the rules of PackedLayout.h.
int64_t readCode(const PackedLayout &layout, const uint8_t *bytes, int64_t row,
                 int64_t column) {
  constexpr int64_t kPanelRows = PackedLayout::kPanelRows;
  int64_t group = layout.getGroupColumns(kColumns), within = column % group;
  bytes += row / kPanelRows * layout.getPanelBytes(kColumns) +
           column / group * layout.getGroupBytes(kColumns) +
           layout.getCodesStart() +
           within / PackedLayout::kStepColumns * layout.getStepBytes();
  int64_t place =
      layout.getPlace(row % kPanelRows, within % PackedLayout::kStepColumns);
  int64_t code = 0, lowerBits = 0;
  for (int64_t bits : PackedLayout::kSliceBits) {
    if (!(layout.bits & bits))
      continue;
    int64_t size = kPanelRows * bits;
    code |= (bytes[place % size] >> place / size * bits) % (1 << bits)
            << lowerBits;
    bytes += size;
    lowerBits += bits;
  }
  return layout.base + code;
}

TEST(Pack, EveryCodeIsWhereTheLayoutSays) {
  for (int64_t bits = 1; bits <= 8; ++bits) {
    int64_t low = -(1 << (bits - 1)), count = std::max(2, (1 << bits) - 1);
    WeightTerms terms = makeTerms(low, low + count - 1);
    terms.planes[Scale] = makePlane(36, 0.1);
    auto weight = std::get<MeasuredWeight>(measure(terms));
    ASSERT_EQ(weight.layout.bits, bits);
    at::Tensor packed = pack(weight);
    packed = packed.slice(0, weight.layout.getPanelsStart(kColumns));
    ASSERT_EQ(packed.numel(), 2 * weight.layout.getPanelBytes(kColumns));
    for (int64_t at = 0; at < kRows * kColumns; ++at)
      ASSERT_EQ(readCode(weight.layout, packed.const_data_ptr<uint8_t>(),
                         at / kColumns, at % kColumns),
                low + (at + at / kColumns) % count);
  }
}

} // namespace
