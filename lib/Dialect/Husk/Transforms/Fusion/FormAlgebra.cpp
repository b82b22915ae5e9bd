// A tensor as `(codes - zero) * scale + offset`, and arithmetic on that form.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "FormAlgebra.h"

using namespace mlir;
using namespace husk;

static constexpr size_t kCodes = WeightForm::kCodes;

TensorValue FormAlgebra::get(const WeightForm &form, size_t term) {
  const TermValue &found = form.terms[term];
  if (!found)
    return builder.scalar(WeightForm::getNeutral(term));
  if (found.shape == shape)
    return found.value;
  if (getNumElements(found.value) == 1)
    return builder.reshape(found.value, {});
  return builder.reshape(builder.expand(found.value, found.shape), shape);
}

void FormAlgebra::multiply(WeightForm &form, TensorValue factor) {
  auto times = [&](Plane plane) {
    return builder.arithmetic(aten::Mul, get(form, plane), factor);
  };
  set(form, Scale, form.terms[Scale] ? times(Scale) : factor);
  if (form.terms[Offset])
    set(form, Offset, times(Offset));
}

void FormAlgebra::add(WeightForm &form, TensorValue addend) {
  // Before any scale, an addend moves the zero point, which packs narrower.
  if (!form.terms[Scale])
    set(form, Zero, builder.arithmetic(aten::Sub, get(form, Zero), addend));
  else if (form.terms[Offset])
    set(form, Offset, builder.arithmetic(aten::Add, get(form, Offset), addend));
  else
    set(form, Offset, addend);
}

void FormAlgebra::broadcast(WeightForm &form, ArrayRef<int64_t> wider) {
  for (auto [position, term] : llvm::enumerate(form.terms))
    if (term && wider != ArrayRef(shape))
      term = {get(form, position), wider};
}

void FormAlgebra::transpose(WeightForm &form) {
  for (auto [position, term] : llvm::enumerate(form.terms))
    if (term)
      term = {builder.transpose(builder.expand(get(form, position), shape)),
              {shape[1], shape[0]}};
}

TensorValue FormAlgebra::getCentered(const WeightForm &form) {
  TensorValue codes = get(form, kCodes);
  return form.terms[Zero]
             ? builder.arithmetic(aten::Sub, codes, get(form, Zero))
             : codes;
}

TensorValue FormAlgebra::inUnitsOf(const WeightForm &form, TensorValue value) {
  TensorValue ratio = builder.arithmetic(aten::Div, value, get(form, Scale));
  return builder.where(builder.convert(value, builder.getI1Type()), ratio,
                       builder.scalar(0));
}

void FormAlgebra::multiply(WeightForm &form, const WeightForm &other) {
  TensorValue own = getCentered(form);
  set(form, kCodes, builder.arithmetic(aten::Mul, own, getCentered(other)));
  form.terms[Zero] = {};
  if (other.terms[Scale])
    multiply(form, get(other, Scale));
}

void FormAlgebra::add(WeightForm &form, const WeightForm &other) {
  TensorValue ratio = inUnitsOf(form, get(other, Scale));
  TensorValue extra = builder.arithmetic(aten::Mul, getCentered(other), ratio);
  set(form, kCodes, builder.arithmetic(aten::Add, get(form, kCodes), extra));
  if (other.terms[Offset])
    add(form, get(other, Offset));
}

void FormAlgebra::replace(WeightForm &form, const WeightForm &other,
                          TensorValue condition, bool when) {
  TensorValue ratio = inUnitsOf(form, get(other, Scale));
  TensorValue theirs = builder.arithmetic(aten::Mul, getCentered(other), ratio);
  if (form.terms[Offset] || other.terms[Offset]) {
    TensorValue offset = get(other, Offset);
    offset = builder.arithmetic(aten::Sub, offset, get(form, Offset));
    theirs = builder.arithmetic(aten::Add, theirs, inUnitsOf(form, offset));
  }
  TensorValue own = getCentered(form);
  set(form, kCodes,
      builder.where(condition, when ? theirs : own, when ? own : theirs));
  form.terms[Zero] = {};
}
