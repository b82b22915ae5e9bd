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
  /// One of the sizes may be dynamic.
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

inline llvm::ArrayRef<int64_t> getShape(mlir::Value tensor) {
  return llvm::cast<TensorType>(tensor.getType()).getShape();
}

/// The shape must be static.
inline int64_t getNumElements(mlir::Value tensor) {
  return llvm::cast<TensorType>(tensor.getType()).getNumElements();
}

/// Whether `op` is some overload of one of `operators`.
inline bool isOneOf(TorchOp op, std::initializer_list<Operator> operators) {
  return llvm::any_of(operators, [&](const Operator &row) {
    return row.getName() == op.getOperatorName();
  });
}

/// Whether `op` gives its first argument's elements in the same row-major
/// order.
bool keepsElementOrder(TorchOp op);
/// Whether `op` is a view that changes nothing, as `x[:]` is.
bool isIdleView(TorchOp op);

/// Whether `op` swaps the two dimensions of a matrix.
bool isTranspose(TorchOp op);

/// If `op` only reorders dimensions: for each of its result's, which of its
/// operand's that is.
std::optional<llvm::SmallVector<int64_t>> findPermutation(TorchOp op);

/// The dimensions of a dense tensor, outermost first. Nothing if its type does
/// not tell, or if its rows are not contiguous.
std::optional<llvm::SmallVector<int64_t>> findDimOrder(TensorType type);

/// The indices, if `op` picks along the first dimension of its first argument.
TensorValue findRowIndices(TorchOp op);

/// Leaves of such an op, whose result is unused, only that it raises PyTorch's
/// own error for a bad index.
void keepOnlyCheck(TorchOp op);

namespace attention {
/// The first arguments of every attention operator.
enum Argument : uint8_t { Query, Keys, Values };
/// Where the others are in the schema.
struct Places {
  unsigned mask, dropout, isCausal, factor;
};
/// For `aten::Attention`, which chooses a kernel for its device when it is
/// called, or for one that it can choose.
inline Places getPlaces(TorchOp op) {
  constexpr unsigned kAbsent = ~0U;
  llvm::StringRef schema = op.getSchema();
  return schema == aten::CPUAttention         ? Places{5, 3, 4, 6}
         : schema == aten::FlashAttention     ? Places{kAbsent, 3, 4, 6}
         : schema == aten::EfficientAttention ? Places{3, 5, 6, 7}
         : schema == aten::CuDNNAttention     ? Places{3, 5, 6, 8}
                                              : Places{3, 4, 5, 6};
}
} // namespace attention

/// Whether `op` is `aten::CPUAttention`, and only its first result is used.
bool isPlainAttention(TorchOp op);

/// The constant dimension at `position` of the schema, counted from the first
/// of `rank`, or `absent`. Nothing if it is anything else, or out of range.
std::optional<int64_t> getDim(TorchOp op, unsigned position, int64_t rank,
                              int64_t absent = 0);

/// The constant number at `position` of the schema, or `absent` if that
/// argument is left out. Nothing if it is anything else.
std::optional<double> getNumber(TorchOp op, unsigned position,
                                std::optional<double> absent = std::nullopt);

} // namespace husk

#endif // HUSK_DIALECT_HUSK_IR_TORCHBUILDER_H
