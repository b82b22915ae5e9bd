// A tensor as `(codes - zero) * scale + offset`, and arithmetic on that form.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_FORMALGEBRA_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_FORMALGEBRA_H

#include "husk/Dialect/Husk/IR/TorchBuilder.h"

namespace husk {

/// One of the four tensors of a form. Its elements are, in row-major order,
/// those of `value` broadcast to `shape`. So a reshape changes no term, and a
/// scale is not written out for each code unless some other movement needs it.
struct TermValue {
  TermValue() = default;
  TermValue(TensorValue value, llvm::ArrayRef<int64_t> shape)
      : value(value), shape(shape) {}

  explicit operator bool() const { return bool(value); }

  TensorValue value;
  llvm::SmallVector<int64_t> shape;
};

struct WeightForm {
  /// The position of the codes among `terms`. The planes are at their `Plane`.
  static constexpr size_t kCodes = kPlanes.size();
  /// What an absent term stands for.
  static double getNeutral(size_t term) { return term == Scale ? 1 : 0; }

  /// The form whose codes are `value` itself.
  static WeightForm of(TensorValue value) {
    WeightForm form;
    form.terms[kCodes] = {value, getShape(value)};
    return form;
  }

  /// Whether some plane is more than one number.
  bool hasVaryingPlane() const {
    return llvm::any_of(kPlanes, [&](Plane plane) {
      return terms[plane] && getNumElements(terms[plane].value) > 1;
    });
  }

  std::array<TermValue, kPlanes.size() + 1> terms;
};

/// Emits the ops that compute the terms of a result from those of its operands.
/// All forms are of tensors of one shape, to which plain tensors broadcast.
class FormAlgebra {
public:
  FormAlgebra(TorchBuilder &builder, llvm::ArrayRef<int64_t> shape)
      : builder(builder), shape(shape) {}

  /// A tensor that broadcasts to the shape, and then has the elements of a
  /// term.
  TensorValue get(const WeightForm &form, size_t term);

  void multiply(WeightForm &form, TensorValue factor);
  void add(WeightForm &form, TensorValue addend);
  /// Makes `form` that of the tensor broadcast to `wider`, or transposed.
  void broadcast(WeightForm &form, llvm::ArrayRef<int64_t> wider);
  void transpose(WeightForm &form);
  /// A term of the concatenation of `parts` along `dim`, which stays broadcast
  /// along the later dimensions. Null unless all are broadcast alike there.
  TermValue join(llvm::ArrayRef<WeightForm> parts, size_t term, int64_t dim);

  // Where both operands have codes, the result gets new ones. These are few and
  // exact if the two scales are multiples of each other, as they are for the
  // pieces of one code. Otherwise measuring will refuse them.

  /// Neither may have an offset.
  void multiply(WeightForm &form, const WeightForm &other);
  void add(WeightForm &form, const WeightForm &other);
  /// Takes the elements of `other` where `condition` is `when`.
  void replace(WeightForm &form, const WeightForm &other, TensorValue condition,
               bool when);

private:
  void set(WeightForm &form, size_t term, TensorValue value) {
    form.terms[term] = {value, shape};
  }
  /// `codes - zero`.
  TensorValue getCentered(const WeightForm &form);
  /// `value` in units of the scale of `form`. Zero is zero in any unit.
  TensorValue inUnitsOf(const WeightForm &form, TensorValue value);

  TorchBuilder &builder;
  llvm::SmallVector<int64_t> shape;
};

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_FORMALGEBRA_H
