// The table of PyTorch's operators.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_OPERATORS_H
#define HUSK_DIALECT_HUSK_IR_OPERATORS_H

#include "llvm/ADT/StringRef.h"

namespace husk {

/// What an operator computes.
enum class Meaning : uint8_t {
  // clang-format off
  Unknown,
  // Each element from the same elements of the operands, with broadcasting.
  // From `Exp` to `Gelu`, and in `Pow`, implementations differ in the last bits.
  Add, Sub, Rsub, Mul, Div, Addcmul, Addcdiv, Lerp, Ldexp, Pow, Neg, Abs, Sign,
  CopySign, Sqrt, Rsqrt, Reciprocal, Exp, Exp2, Expm1, Log, Log2, Log10, Log1p,
  Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Asinh, Atanh, Erf, Erfc,
  Erfinv, Logit, Sigmoid, Softplus, Elu, Silu, Gelu, Relu, LeakyRelu, Hardtanh,
  Round, Ceil, Trunc, Frac, Floor, Minimum, Maximum, Clamp, ClampAbove, Where,
  MaskedFill, Equal, Unequal, Less, AtMost, Greater, AtLeast, And, Or, Xor, Not,
  LogicalAnd, LogicalOr, LogicalXor, LogicalNot, ShiftLeft, ShiftRight,
  FloorDivide, Remainder, Convert, Assign, Bitcast,
  // Along dimensions.
  Sum, Mean, Max, Min, All, Any, RunningSum, Softmax, SafeSoftmax, LayerNorm,
  // Movement. `Squeeze` adds or drops sizes of one, or does nothing.
  Reshape, ReshapeAs, Squeeze, Transpose, Permute, Expand, Slice, Select, Split,
  Cat, Stack, SliceScatter, SelectScatter, Repeat, Index, IndexSelect, Gather,
  Embedding, IndexCopy, Tril, Triu,
  // New tensors.
  Arange, Full, Ones, Zeros,
  // `AddProduct` takes what it adds first.
  Product, AddProduct, Attention
  // clang-format on
};

struct Operator {
  enum Trait : uint16_t {
    /// The row also stands for the overloads that have none of their own.
    AnyOverload = 1 << 0,
    /// It scales or shifts each of its operands, given the others.
    Affine = 1 << 1,
    /// It gives its first argument's elements in the same row-major order.
    KeepsOrder = 1 << 2,
    /// It is a view that starts where its operand does.
    KeepsStart = 1 << 3,
    /// Whether it gives a view depends on the strides.
    MayCopy = 1 << 4,
    /// It picks elements of its first argument, by rule or by index.
    Picks = 1 << 5,
    /// Each element of its result is one of some operand.
    Joins = 1 << 6,
    /// It is arithmetic that also exists without its last underscore.
    HasPlainTwin = 1 << 7,
    /// It makes one tensor use the storage of another.
    Rebinds = 1 << 8,
    Resizes = 1 << 9,
    /// It is a matrix product that composite operators come down to.
    Primitive = 1 << 10,
    /// It is attention in which several heads may share their keys.
    TakesGroups = 1 << 11,
    /// On the CPU, and along the last dimension, its `out` may be its first
    /// argument: it sums a row before it writes it.
    MayOverwriteFirst = 1 << 12,
    /// It changes the elements of its first argument that indices pick, by the
    /// values in its last tensor.
    Patches = 1 << 13,
  };

  /// The row for `schema`, or one that says nothing.
  static const Operator &find(llvm::StringRef schema);

  /// Without the overload, such as "aten::add".
  llvm::StringRef getName() const { return schema.split('.').first; }
  bool has(Trait trait) const { return traits & trait; }
  constexpr operator llvm::StringRef() const { return schema; }

  llvm::StringLiteral schema = "";
  Meaning meaning = Meaning::Unknown;
  unsigned traits = 0;
};

/// Whether some values make the operator called `name` raise, whatever its
/// other arguments are.
bool mayRefuseValues(llvm::StringRef name);

namespace aten {
using enum Operator::Trait;
#define ATEN(Name, Schema, Computes, Traits)                                   \
  inline constexpr Operator Name{"aten::" Schema, Meaning::Computes, Traits};
#include "husk/Dialect/Husk/IR/Operators.def"
} // namespace aten

/// The runtime's own, which lib/Runtime/Machine/Operators.h describes.
namespace own {
inline constexpr llvm::StringLiteral kAttend = "husk::attend",
                                     kAttendInGroups = "husk::attend_in_groups",
                                     kGroupedMm = "husk::grouped_mm",
                                     kIntMm = "husk::int_mm",
                                     kUnpackInt4 = "husk::unpack_int4";
} // namespace own

} // namespace husk

#endif // HUSK_DIALECT_HUSK_IR_OPERATORS_H
