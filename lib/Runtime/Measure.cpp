// Finds the narrowest layout that holds a weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Measure.h"

namespace husk::runtime {

/// Turns `plane` into the narrowest type that holds it exactly.
static PlaneType narrow(at::Tensor &plane, double neutral) {
  if (!plane.defined() || plane.eq(neutral).all().item<bool>()) {
    plane.reset();
    return PlaneType::Absent;
  }
  plane = plane.resolve_neg().contiguous();
  for (auto [type, dtype] : {std::pair(PlaneType::I8, at::kChar),
                             {PlaneType::U8, at::kByte},
                             {PlaneType::BF16, at::kBFloat16},
                             {PlaneType::F16, at::kHalf}}) {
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
    throw Obstacle(
        "its codes are complex; keep real and imaginary parts apart");
  if (dtype == at::kBool)
    return tensor.to(at::kByte);
  if (c10::isFloat8Type(dtype))
    return tensor.to(at::kBFloat16);
  return c10::isBarebonesUnsignedType(dtype) ? tensor.to(at::kFloat)
                                             : tensor.resolve_neg();
}

std::variant<MeasuredWeight, std::string> measure(WeightTerms terms) {
  try {
    MeasuredWeight weight;
    weight.codes = toCommonType(std::exchange(terms.codes, {}))
                       .reshape({terms.rows, terms.columns});
    findGroups(terms, weight);
    encodeCodes(weight);
    for (Plane plane : kPlanes)
      weight.layout.planes[plane] =
          narrow(weight.planes[plane], plane == Scale ? 1 : 0);
    return weight;
  } catch (const Obstacle &obstacle) {
    return obstacle.what();
  }
}

} // namespace husk::runtime
