// Finds and numbers the distinct values of a weight's codes.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_WEIGHTS_LEVELS_H
#define HUSK_LIB_RUNTIME_WEIGHTS_LEVELS_H

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace husk::runtime {

/// Distinct values in ascending order. Minus zero is zero.
using Levels = std::vector<float>;

/// Goes over a matrix of codes, on the device where it is.
class CodeReader {
public:
  /// The first is faster on the CPU, and the second runs anywhere.
  static const CodeReader &getWithLoops(), &getWithOperators();
  static const CodeReader &get(const at::Tensor &codes) {
    return codes.is_cpu() ? getWithLoops() : getWithOperators();
  }
  virtual ~CodeReader() = default;

  /// Gives more than `limit` if there are more, though perhaps not all of them.
  /// Gives nothing if a code is not finite.
  virtual std::optional<Levels> findLevels(const at::Tensor &codes,
                                           size_t limit) const = 0;
  /// The byte of each code, which must be one of `levels`.
  virtual at::Tensor map(const at::Tensor &codes, const Levels &levels,
                         c10::function_ref<uint8_t(float)> encode) const = 0;
};

/// The rows of `codes` to work on at a time: few enough for a CPU's cache, or
/// enough to fill a GPU.
int64_t getPieceRows(const at::Tensor &codes);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_WEIGHTS_LEVELS_H
