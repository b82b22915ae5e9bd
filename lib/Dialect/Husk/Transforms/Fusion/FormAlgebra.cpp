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

TermValue FormAlgebra::join(ArrayRef<WeightForm> parts, size_t term,
                            int64_t dim) {
  const TermValue &first = parts[0].terms[term];
  int64_t inner = llvm::product_of(ArrayRef(shape).drop_front(dim + 1));
  ArrayRef<int64_t> full = first.shape;
  while (!full.empty() && llvm::product_of(full) > inner)
    full = full.drop_front();
  auto getTail = [&](const TermValue &own) {
    SmallVector<int64_t> tail(full.size(), 1);
    llvm::copy(llvm::reverse(getShape(own.value).take_back(full.size())),
               tail.rbegin());
    return tail;
  };
  auto isAlike = [&](const WeightForm &part) {
    const TermValue &own = part.terms[term];
    return own && ArrayRef(own.shape).take_back(full.size()) == full &&
           getTail(own) == getTail(first) &&
           own.value.getType().getDevice() ==
               first.value.getType().getDevice() &&
           getNumElements(own.value) > 1;
  };
  if (!first || llvm::product_of(full) != inner ||
      llvm::is_contained(shape, 0) || getTail(first) == full ||
      !llvm::all_of(parts, isAlike))
    return {};

  auto append = [](ArrayRef<int64_t> head, ArrayRef<int64_t> tail) {
    return llvm::to_vector_of<int64_t>(llvm::concat<const int64_t>(head, tail));
  };
  SmallVector<int64_t> tail = getTail(first),
                       head(ArrayRef(shape).take_front(dim + 1));
  SmallVector<Value> pieces;
  for (const WeightForm &part : parts) {
    const TermValue &own = part.terms[term];
    ArrayRef<int64_t> outer = ArrayRef(own.shape).drop_back(full.size());
    head[dim] = llvm::product_of(outer) /
                llvm::product_of(ArrayRef(shape).take_front(dim));
    pieces.push_back(builder.reshape(
        builder.expand(builder.convert(own.value, builder.getF32Type()),
                       append(outer, tail)),
        append(head, tail)));
  }
  head[dim] = shape[dim];
  return {builder.callWithList(aten::Cat, pieces,
                               builder.getI64IntegerAttr(dim),
                               cast<husk::TensorType>(pieces[0].getType())
                                   .getView(append(head, tail))),
          append(head, full)};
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
