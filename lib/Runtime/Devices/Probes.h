// The random inputs on which a kernel is checked, and the measure of its error.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_DEVICES_PROBES_H
#define HUSK_LIB_RUNTIME_DEVICES_PROBES_H

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

namespace husk::runtime {

/// The real inputs may be zeros, as in a warm-up, and would then prove nothing.
/// The user's random numbers are left alone.
class Probes {
public:
  Probes();

  /// An input for a weight of `weightRows` rows, with at least the rows of
  /// `input`.
  at::Tensor drawRows(const at::Tensor &input, int64_t weightRows);
  /// With the sizes and the strides of `tensor`, and its integers, which may be
  /// indices. With `keepsMask` it also has its truths and its minus infinities.
  at::Tensor drawLike(const at::Tensor &tensor, bool keepsMask);

private:
  at::Generator generator;
};

/// The error in norm, over the elements that should be finite and that are no
/// longer as they were `before`, if that is defined.
double measureError(const at::Tensor &actual, const at::Tensor &expected,
                    const at::Tensor &before = {});

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_DEVICES_PROBES_H
