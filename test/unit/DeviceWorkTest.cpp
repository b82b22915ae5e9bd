// What the runtime does to weights on a GPU, here with tensors on the CPU.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Contents.h"
#include "Weights/Levels.h"

#include <ATen/ops/arange.h>
#include <gtest/gtest.h>

#include <set>

using namespace husk::runtime;

namespace {

/// Three pieces, of which only the last has the largest code.
at::Tensor makeCodes() {
  at::Tensor codes = at::arange(150'000).remainder(13).sub(6).view({-1, 100});
  codes[-1][-1].fill_(100);
  return codes;
}

TEST(CodeReader, OperatorsAgreeWithLoops) {
  const CodeReader &loops = CodeReader::getWithLoops(),
                   &operators = CodeReader::getWithOperators();
  at::Tensor integers = makeCodes();
  for (const at::Tensor &codes :
       {integers, integers.to(at::kChar), integers.t(),
        integers.to(at::kBFloat16).div(-3)}) {
    Levels levels = loops.findLevels(codes, 14).value_or(Levels());
    ASSERT_EQ(levels.size(), 14U);
    EXPECT_EQ(operators.findLevels(codes, 14), levels);
    auto encode = [](float value) {
      return static_cast<uint8_t>(std::signbit(value) +
                                  static_cast<int>(value * 4));
    };
    EXPECT_TRUE(operators.map(codes, levels, encode)
                    .equal(loops.map(codes, levels, encode)));
  }
}

TEST(CodeReader, OperatorsReportWhatHasNoLayout) {
  const CodeReader &operators = CodeReader::getWithOperators();
  at::Tensor codes = makeCodes().to(at::kFloat);
  EXPECT_GT(operators.findLevels(codes, 5).value_or(Levels()).size(), 5U);
  codes[-1][0].fill_(std::nanf(""));
  EXPECT_EQ(operators.findLevels(codes, 20), std::nullopt);
}

TEST(HashWithOperators, EveryBitAndItsPlaceCount) {
  // It starts and ends in the middle of a word.
  at::Tensor bytes = at::arange(30).to(at::kByte).slice(0, 3);
  std::set<size_t> hashes = {hashWithOperators(bytes),
                             hashWithOperators(bytes.roll(8))};
  for (int64_t bit = 0; bit < 8 * bytes.numel(); ++bit) {
    bytes[bit / 8].bitwise_xor_(1 << bit % 8);
    hashes.insert(hashWithOperators(bytes));
  }
  EXPECT_EQ(std::ssize(hashes), 2 + 8 * bytes.numel());
  EXPECT_EQ(hashWithOperators(bytes), hashWithOperators(bytes.clone()));
}

} // namespace
