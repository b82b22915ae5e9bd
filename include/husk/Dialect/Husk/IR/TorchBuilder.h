// Builds and inspects calls of PyTorch's operators.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_TORCHBUILDER_H
#define HUSK_DIALECT_HUSK_IR_TORCHBUILDER_H

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "mlir/IR/Builders.h"

namespace husk {

class TorchBuilder : public mlir::ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;

  /// Calls `schema`. A view aliases its first argument. A null argument is
  /// `none`.
  TensorValue call(llvm::StringRef schema,
                   llvm::ArrayRef<mlir::OpFoldResult> arguments,
                   TensorType type, bool isView = false);
  /// Calls an operator such as `cat`, which takes a list of tensors and perhaps
  /// a dimension.
  TensorValue callWithList(llvm::StringRef schema, mlir::ValueRange tensors,
                           mlir::Attribute dim, TensorType type);
  /// Calls an operator such as `reshape`, which takes a tensor and i64 sizes.
  TensorValue callWithSizes(llvm::StringRef schema, TensorValue tensor,
                            mlir::ValueRange sizes, TensorType type);

  // These return their operand where it already is what is asked for.
  TensorValue convert(TensorValue tensor, mlir::Type elementType);
  TensorValue expand(TensorValue tensor, llvm::ArrayRef<int64_t> shape);
  TensorValue reshape(TensorValue tensor, llvm::ArrayRef<int64_t> shape);

  /// Calls `schema` for its write to its first argument.
  void write(llvm::StringRef schema,
             llvm::ArrayRef<mlir::OpFoldResult> arguments);

  /// `tensor` at `index` of dimension `dim`.
  TensorValue select(TensorValue tensor, int64_t dim, int64_t index);
  /// The first `size` elements of dimension `dim`.
  TensorValue narrow(TensorValue tensor, int64_t dim, int64_t size);
  /// Swaps the last two dimensions.
  TensorValue transpose(TensorValue matrix);
  /// An f32 tensor of rank 0.
  TensorValue scalar(double value, llvm::StringRef device = "cpu");
  /// `schema`, such as "aten::mul.Tensor", in f32 and with broadcasting.
  TensorValue arithmetic(llvm::StringRef schema, TensorValue lhs,
                         TensorValue rhs);
  /// `torch.where`, in the same way.
  TensorValue where(TensorValue condition, TensorValue lhs, TensorValue rhs);

private:
  TorchOp create(llvm::StringRef schema,
                 llvm::ArrayRef<mlir::OpFoldResult> arguments,
                 mlir::TypeRange results);
};

inline constexpr llvm::StringLiteral kAdd = "aten::add.Tensor";
inline constexpr llvm::StringLiteral kSub = "aten::sub.Tensor";
inline constexpr llvm::StringLiteral kMul = "aten::mul.Tensor";
inline constexpr llvm::StringLiteral kDiv = "aten::div.Tensor";

inline llvm::ArrayRef<int64_t> getShape(mlir::Value tensor) {
  return llvm::cast<TensorType>(tensor.getType()).getShape();
}

/// The shape must be static.
inline int64_t getNumElements(mlir::Value tensor) {
  return llvm::cast<TensorType>(tensor.getType()).getNumElements();
}

/// Whether `op` is some overload of one of `names`, such as "aten::add".
inline bool isOneOf(TorchOp op, std::initializer_list<llvm::StringRef> names) {
  return llvm::is_contained(names, op.getOperatorName());
}

/// Whether `op` gives its first argument's elements in the same row-major
/// order.
bool keepsElementOrder(TorchOp op);

/// Whether `op` swaps the two dimensions of a matrix.
bool isTranspose(TorchOp op);

namespace attention {
inline constexpr llvm::StringLiteral kSchema =
    "aten::_scaled_dot_product_flash_attention_for_cpu";
enum Argument : uint8_t {
  Query,
  Keys,
  Values,
  Dropout,
  IsCausal,
  Mask,
  Factor
};
/// The runtime's own. They take the query, keys, values, mask and factor.
inline constexpr llvm::StringLiteral kBoundedSchema = "husk::attend",
                                     kGroupedSchema = "husk::attend_in_groups";

/// The operator that chooses a kernel for its device when it is called.
namespace portable {
inline constexpr llvm::StringLiteral kSchema =
    "aten::scaled_dot_product_attention";
enum Argument : uint8_t { Mask = 3, Dropout, IsCausal, Factor, HasGroups };
} // namespace portable
} // namespace attention

/// Whether `op` is that operator, and only its first result is used.
bool isPlainAttention(TorchOp op);

/// The constant number at `position` of the schema, or `absent` if that
/// argument is left out. Nothing if it is anything else.
std::optional<double> getNumber(TorchOp op, unsigned position,
                                std::optional<double> absent = std::nullopt);

} // namespace husk

#endif // HUSK_DIALECT_HUSK_IR_TORCHBUILDER_H
