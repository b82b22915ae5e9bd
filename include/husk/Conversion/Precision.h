// How kernels may treat activations.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_CONVERSION_PRECISION_H
#define HUSK_CONVERSION_PRECISION_H

#include "llvm/Support/CommandLine.h"

namespace husk {

enum class Precision : uint8_t { Default, Exact, Fast };

/// The values of a command-line option of that type.
inline llvm::cl::ValuesClass getPrecisionValues() {
  return llvm::cl::values(
      clEnumValN(Precision::Default, "default",
                 "Round to 16-bit integers where that is accurate"),
      clEnumValN(Precision::Exact, "exact", "Keep them in floats"),
      clEnumValN(Precision::Fast, "fast",
                 "Round to 8-bit integers where that is faster"));
}

} // namespace husk

#endif // HUSK_CONVERSION_PRECISION_H
