// Finds the narrowest layout that holds a weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Measure.h"

#include <ATen/ops/ones_like.h>

namespace husk::runtime {

void MeasuredWeight::multiply(Plane plane, double unit) {
  Planes &own = inner[plane].planes;
  if (inner[plane].codes.defined() && !own[Scale].defined())
    own[Scale] = at::ones_like(inner[plane].codes);
  for (at::Tensor *tensor : {&planes[plane], &own[Scale], &own[Offset]})
    if (tensor->defined())
      *tensor = tensor->mul(unit);
}

PlaneType narrow(at::Tensor &plane, double neutral) {
  if (!plane.defined() || plane.eq(neutral).all().item<bool>()) {
    plane.reset();
    return PlaneType::Absent;
  }
  plane = plane.resolve_neg().contiguous();
  for (auto [type, dtype] : {std::pair(PlaneType::I8, at::kChar),
                             {PlaneType::U8, at::kByte},
                             {PlaneType::BF16, at::kBFloat16},
                             {PlaneType::F16, at::kHalf}}) {
    // The first row rules out most types.
    if (at::Tensor first = plane[0];
        !first.to(dtype).to(at::kFloat).equal(first))
      continue;
    if (at::Tensor narrowed = plane.to(dtype);
        narrowed.to(at::kFloat).equal(plane)) {
      plane = narrowed;
      return type;
    }
  }
  return PlaneType::F32;
}

/// `tensor` in a type that PyTorch has all operators for.
static at::Tensor toCommonType(const at::Tensor &tensor) {
  c10::ScalarType dtype = tensor.scalar_type();
  if (tensor.is_complex())
    throw NoLayout(Cause::Complex, Term::Codes);
  if (dtype == at::kBool)
    return tensor.to(at::kByte);
  if (c10::isFloat8Type(dtype))
    return tensor.to(at::kBFloat16);
  return c10::isBarebonesUnsignedType(dtype) ? tensor.to(at::kFloat)
                                             : tensor.resolve_neg();
}

/// Moves powers of two from the table and the factors to the planes, which
/// changes no product. Then no entry and no scaled input overflows in float16,
/// and as few as possible lose bits.
static void balance(MeasuredWeight &weight) {
  auto getUnit = [](const at::Tensor &values) {
    auto largest = values.abs().max().item<double>();
    return largest == 0 ? 1 : std::exp2(std::ceil(std::log2(largest)));
  };
  if (weight.factors.defined()) {
    double unit = getUnit(weight.factors);
    weight.factors = weight.factors.div(unit);
    weight.multiply(Scale, unit);
    weight.multiply(Offset, unit);
  }
  if (!weight.table.defined() || !weight.planes[Scale].defined())
    return;
  if (double unit = getUnit(weight.table); unit < 1 || unit > 0x1p15) {
    weight.table = weight.table.mul(0x1p8 / unit);
    weight.multiply(Zero, 0x1p8 / unit);
    weight.multiply(Scale, unit / 0x1p8);
  }
}

/// Without a base, one subtraction in bfloat16 takes off both an 8-bit zero
/// point and the number that has made the code a float.
static void moveBaseToZero(MeasuredWeight &weight) {
  at::Tensor &zero = weight.planes[Zero];
  if (!zero.defined() || weight.layout.base == 0)
    return;
  at::Tensor moved = zero.sub(weight.layout.base);
  if (!zero.equal(zero.round()) ||
      !moved.equal(moved.clamp(INT8_MIN, INT8_MAX)))
    return;
  zero = moved;
  weight.inner[Zero] = {};
  weight.layout.base = 0;
}

std::variant<MeasuredWeight, Obstacle> measure(WeightTerms terms) {
  try {
    MeasuredWeight weight;
    weight.codes = toCommonType(std::exchange(terms.codes, {}))
                       .reshape({terms.rows, terms.columns});
    findGroups(terms, weight);
    encodeCodes(weight,
                /*needsFloats=*/!terms.isForGPU && !allowRounding(weight));
    if (terms.isForGPU) {
      balance(weight);
      moveBaseToZero(weight);
    }
    for (Plane plane : kPlanes)
      weight.layout.planes[plane] =
          narrow(weight.planes[plane], plane == Scale ? 1 : 0);
    // Looking up a vector takes longer than reading its codes. So it is only
    // for weights that the user has stored in fewer bits.
    int64_t bits = weight.layout.bits * weight.codes.numel();
    if (bits - bits / 20 > terms.sourceBits)
      findBook(weight);
    encodePlanes(weight);
    return weight;
  } catch (const NoLayout &refusal) {
    return refusal.obstacle;
  }
}

} // namespace husk::runtime
