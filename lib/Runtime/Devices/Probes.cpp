// The random inputs on which a kernel is checked, and the measure of its error.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Devices/Probes.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

namespace husk::runtime {

Probes::Probes() : generator(at::detail::createCPUGenerator()) {}

at::Tensor Probes::drawRows(const at::Tensor &input, int64_t weightRows) {
  // So that even a weight with one output gives a norm that means something. In
  // version 1 files an integer product is the GPU's own, which needs over 16.
  constexpr int64_t kRows = 8, kIntegerRows = 17;
  c10::DimVector sizes(input.sizes());
  sizes[0] = std::max(sizes[0],
                      input.scalar_type() == at::kChar ? kIntegerRows : kRows);
  at::Tensor probe;
  if (input.is_floating_point())
    probe = at::randn(sizes, generator, at::kFloat).div(4);
  else if (input.scalar_type() == at::kLong)
    probe = at::randint(weightRows, sizes, generator, at::kLong);
  else
    probe = at::randint(INT8_MIN, INT8_MAX, sizes, generator, at::kLong);
  return probe.to(input.device(), input.scalar_type());
}

at::Tensor Probes::drawLike(const at::Tensor &tensor, bool keepsMask) {
  bool isTruth = tensor.scalar_type() == at::kBool;
  if (!tensor.is_floating_point() && (!isTruth || keepsMask))
    return tensor;
  // A large tensor repeats its numbers, after a prime number of them.
  constexpr int64_t kPeriod = 1000003;
  int64_t count = std::min(tensor.numel(), kPeriod);
  at::Tensor numbers = at::randn({count}, generator, at::kFloat).div(2);
  numbers = (isTruth ? numbers.gt(0) : numbers)
                .to(tensor.device(), tensor.scalar_type());
  at::Tensor probe =
      numbers.repeat({tensor.numel() / std::max<int64_t>(count, 1) + 1})
          .slice(0, 0, tensor.numel())
          .view(tensor.sizes());
  if (keepsMask)
    probe = tensor.where(tensor.isneginf(), probe);
  return tensor.is_non_overlapping_and_dense()
             ? tensor.new_empty_strided(tensor.sizes(), tensor.strides())
                   .copy_(probe)
             : probe;
}

double measureError(const at::Tensor &actual, const at::Tensor &expected,
                    const at::Tensor &before) {
  // Few operators take floats of 8 bits.
  if (c10::isFloat8Type(expected.scalar_type()))
    return measureError(actual.to(at::kFloat), expected.to(at::kFloat),
                        before.defined() ? before.to(at::kFloat) : before);
  at::Tensor isCounted = expected.isfinite();
  if (before.defined())
    isCounted = isCounted.logical_and(
        expected.ne(before).logical_or(actual.ne(before)));
  auto take = [&](const at::Tensor &values) {
    return values.masked_select(isCounted).cpu().to(at::kDouble);
  };
  at::Tensor wanted = take(expected);
  auto difference = take(actual).sub(wanted).norm().item<double>();
  return difference == 0 ? 0 : difference / wanted.norm().item<double>();
}

} // namespace husk::runtime
