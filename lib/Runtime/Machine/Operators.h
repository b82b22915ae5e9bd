// The operators that programs need and PyTorch lacks.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_MACHINE_OPERATORS_H
#define HUSK_LIB_RUNTIME_MACHINE_OPERATORS_H

namespace husk::runtime {

/// Registers with the dispatcher, if that has not been done:
///
///     husk::unpack_int4(Tensor packed) -> Tensor
///
/// the inverse of `aten::_convert_weight_to_int4pack_for_cpu`, giving bytes;
///
///     husk::attend(Tensor query, Tensor keys, Tensor values, Tensor? mask,
///                  float? scale) -> Tensor
///
/// PyTorch's attention, over the keys up to the last that `mask` lets count;
///
///     husk::attend_in_groups(the same arguments) -> Tensor
///
/// the same for any device and over all keys, where several heads of the query
/// share each head of the keys;
///
///     husk::grouped_mm(Tensor input, Tensor weights, Tensor ends) -> Tensor
///
/// `aten::_grouped_mm` of a matrix and a stack, for any types and strides, and
/// with zeros after the last end; and
///
///     husk::int_mm(Tensor left, Tensor right) -> Tensor
///
/// `aten::_int_mm`, also for the sizes and strides that a GPU refuses.
void registerOperators();

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_MACHINE_OPERATORS_H
