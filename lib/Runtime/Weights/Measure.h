// Finds the narrowest layout that holds a weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_WEIGHTS_MEASURE_H
#define HUSK_LIB_RUNTIME_WEIGHTS_MEASURE_H

#include "husk/Support/PackedLayout.h"

#include <ATen/core/Tensor.h>

#include <variant>

namespace husk::runtime {

/// Indexed by `Plane`, and undefined where absent.
using Planes = std::array<at::Tensor, kPlanes.size()>;

/// What a plane is computed from, if it has codes.
struct PlaneTerms {
  at::Tensor codes;
  Planes planes;
};

/// What a recipe returns: tensors of `rows * columns` elements, in any shape.
struct WeightTerms {
  int64_t rows = 0, columns = 0;
  at::Tensor codes;
  Planes planes;
  /// Whether its kernel decodes, and scales its input, in 16-bit floats.
  bool isForGPU = false;
  std::array<PlaneTerms, kPlanes.size()> inner = {};
  /// Of the tensors that the codes come from.
  int64_t sourceBits = INT64_MAX;
};

/// A plane in the terms of its `CodedPlane`.
struct MeasuredPlane {
  /// Bytes, rows by groups.
  at::Tensor codes;
  /// Rows by runs.
  at::Tensor scale, offset;
  /// In f32, on the CPU.
  at::Tensor key;
};

/// A weight in the terms of its layout. All tensors are contiguous, and those
/// that the layout lacks are undefined. The table and the book are on the CPU,
/// and the others are where the terms were.
struct MeasuredWeight {
  /// Bytes alone may be part of an exact integer product, so they stay
  /// integers.
  bool isBare() const {
    return codes.scalar_type() == at::kChar &&
           std::ranges::none_of(planes, &at::Tensor::defined);
  }

  /// Multiplies `plane`, which may be absent, by a power of two.
  void multiply(Plane plane, double unit);

  PackedLayout layout;
  /// Rows by columns, and rows by groups, of bytes. What is stored is their
  /// difference, modulo 256.
  at::Tensor codes, shifts;
  /// Rows by groups, in the layout's types.
  Planes planes;
  /// Rows by groups in f32, while they still give those planes.
  std::array<PlaneTerms, kPlanes.size()> inner;
  std::array<MeasuredPlane, kPlanes.size()> coded;
  /// In i32. There is a field for each row and step.
  at::Tensor book, fields;
  /// In f32, in i32 and in f32. The last two have an element for each column of
  /// `codes`: the input that it multiplies, and by what else.
  at::Tensor table, order, factors;
  /// For the CPU alone: bytes, and panels by classes in bfloat16.
  at::Tensor strengths, energies;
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

/// Gives the columns that are all zeros the factor zero, and sets the
/// strengths and the energies. Says whether it pays for the CPU to round the
/// inputs to integers.
bool allowRounding(MeasuredWeight &weight);

/// Turns the codes from any numbers into bytes. Sets the coding and what
/// belongs to it, and may adjust the planes. With `needsFloats` it prefers a
/// coding whose kernel keeps the inputs as floats.
void encodeCodes(MeasuredWeight &weight, bool needsFloats);

/// Keeps the planes as codes and coarser planes, if that saves enough.
void encodePlanes(MeasuredWeight &weight);

/// Numbers whole vectors of codes, if that saves anything.
void findBook(MeasuredWeight &weight);

/// Turns `plane` into the narrowest type that holds it exactly.
PlaneType narrow(at::Tensor &plane, double neutral);

/// What divides every column at which a row of `values` changes. 0 if none
/// does.
int64_t findPeriod(const at::Tensor &values);

/// The byte of `coding` that stands for exactly `value`, if there is one.
std::optional<uint8_t> toFloat8(Coding coding, float value);

/// A coding of 8-bit floats, and what one of them is worth.
struct Float8Fit {
  Coding coding;
  double unit;
};

/// The first that holds all of `levels`, which ascend.
std::optional<Float8Fit> fitFloat8(const std::vector<float> &levels);

/// The bits that number the codes from 0 to `last`.
int64_t countBits(int64_t last);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_WEIGHTS_MEASURE_H
