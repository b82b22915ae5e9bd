// Finds the narrowest layout that holds a weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_WEIGHTS_MEASURE_H
#define HUSK_LIB_RUNTIME_WEIGHTS_MEASURE_H

#include "husk/Support/PackedLayout.h"

#include <ATen/core/Tensor.h>

#include <variant>

namespace husk::runtime {

/// What a recipe returns: tensors of `rows * columns` elements, in any shape.
struct WeightTerms {
  int64_t rows = 0, columns = 0;
  at::Tensor codes;
  /// Indexed by `Plane`, and undefined where absent.
  std::array<at::Tensor, kPlanes.size()> planes;
  /// Whether its kernel decodes, and scales its input, in 16-bit floats.
  bool isForGPU = false;
};

/// A weight in the terms of its layout. All tensors are contiguous, and those
/// that the layout lacks are undefined. The table is on the CPU, and the others
/// are where the terms were.
struct MeasuredWeight {
  /// Bytes alone may be part of an exact integer product, so they stay
  /// integers.
  bool isBare() const {
    return codes.scalar_type() == at::kChar &&
           std::ranges::none_of(planes, &at::Tensor::defined);
  }

  PackedLayout layout;
  /// Rows by columns, and rows by groups, of bytes. What is stored is their
  /// difference, modulo 256.
  at::Tensor codes, shifts;
  /// Rows by groups, in the layout's types.
  std::array<at::Tensor, kPlanes.size()> planes;
  /// In f32, in i32 and in f32. The last two have an element for each column of
  /// `codes`: the input that it multiplies, and by what else.
  at::Tensor table, order, factors;
};

std::variant<MeasuredWeight, Obstacle> measure(WeightTerms terms);

struct NoLayout : std::exception {
  NoLayout(Cause cause, Term term) : obstacle(cause, term) {}
  Obstacle obstacle;
};

// The steps of `measure`, which may throw `NoLayout`.

/// Finds groups of columns over which all of `terms.planes` are constant. Sets
/// the group, the order, the factors, and the planes in f32.
void findGroups(WeightTerms &terms, MeasuredWeight &weight);

/// Gives the columns that are all zeros the factor zero. Says whether the CPU
/// may then round the inputs to integers.
bool allowRounding(MeasuredWeight &weight);

/// Turns the codes from any numbers into bytes. Sets the coding and what
/// belongs to it, and may adjust the planes. With `needsFloats` it prefers a
/// coding whose kernel keeps the inputs as floats.
void encodeCodes(MeasuredWeight &weight, bool needsFloats);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_WEIGHTS_MEASURE_H
