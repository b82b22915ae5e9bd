// Builds loops over builtin tensors, as PyTorch broadcasts and reduces.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOLINALG_LINALGBUILDER_H
#define HUSK_LIB_CONVERSION_HUSKTOLINALG_LINALGBUILDER_H

#include "husk/Dialect/Husk/IR/Elements.h"

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace husk {

using Sizes = llvm::SmallVector<mlir::OpFoldResult>;

inline int64_t getRank(mlir::Value tensor) {
  return llvm::cast<mlir::RankedTensorType>(tensor.getType()).getRank();
}

/// Tensors are builtin ones, and their integers are signless.
class LinalgBuilder : public mlir::ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;
  /// From the elements of the inputs, and then the output's, to its next one.
  using Body = llvm::function_ref<mlir::Value(mlir::ValueRange)>;

  // Sizes and positions.
  Sizes getSizes(mlir::Value tensor);
  /// Of the result of an element-wise op. A size that is not known is taken to
  /// be more than 1, as in a trace.
  Sizes broadcast(llvm::ArrayRef<Sizes> shapes);
  Sizes getCommonSizes(mlir::ValueRange tensors) {
    return broadcast(llvm::map_to_vector(
        tensors, [&](mlir::Value tensor) { return getSizes(tensor); }));
  }
  mlir::Value toIndex(mlir::OpFoldResult number);
  mlir::Value index(int64_t number) { return toIndex(getIndexAttr(number)); }
  /// Within a body: the position in each of the first `count` loops.
  llvm::SmallVector<mlir::Value> getPositions(int64_t count);

  // Elements.
  mlir::Value constant(mlir::Type type, double number) {
    return buildConstant(*this, type, number);
  }
  /// As a cast in PyTorch. Only `from` and `to` may be unsigned types.
  mlir::Value convert(mlir::Value element, mlir::Type from, mlir::Type to) {
    return convertElement(*this, element, from, to);
  }
  /// Checks the integer `position`. If it `wraps`, -1 is the last.
  mlir::Value checkIndex(mlir::Value position, mlir::OpFoldResult size,
                         bool wraps);

  // Tensors.
  mlir::Value fill(const Sizes &sizes, mlir::Value element);
  /// A `linalg.generic` that goes on from `output`. The last map is its own,
  /// and the loops that it lacks are reductions.
  mlir::Value loop(mlir::ValueRange inputs, mlir::Value output,
                   llvm::ArrayRef<mlir::AffineMap> maps, Body body);
  /// A tensor of `sizes`, to which `inputs` are broadcast.
  mlir::Value generate(const Sizes &sizes, mlir::Type element,
                       mlir::ValueRange inputs, Body body);
  mlir::Value map(mlir::Type element, mlir::ValueRange inputs, Body body) {
    return generate(getCommonSizes(inputs), element, inputs, body);
  }
  /// `Op` on each pair of elements.
  template <typename Op>
  mlir::Value apply(mlir::Value lhs, mlir::Value rhs) {
    return map(llvm::cast<mlir::ShapedType>(lhs.getType()).getElementType(),
               {lhs, rhs}, [&](mlir::ValueRange x) -> mlir::Value {
                 return Op::create(*this, x[0], x[1]);
               });
  }
  mlir::Value convertAll(mlir::Value tensor, mlir::Type from, mlir::Type to);
  /// Leaves a size of 1 in the place of each of `dims`.
  mlir::Value reduce(mlir::arith::AtomicRMWKind kind, mlir::Value tensor,
                     llvm::ArrayRef<int64_t> dims);
  /// The same elements in row-major order.
  mlir::Value reshape(mlir::Value tensor, const Sizes &sizes);
  mlir::Value permute(mlir::Value tensor, llvm::ArrayRef<int64_t> order);
  /// Between types that differ in which of their sizes are known.
  mlir::Value castTo(mlir::Value tensor, mlir::Type type);

  /// The subscripts of a tensor of `shape` that is broadcast to the first
  /// `loops` loops.
  llvm::SmallVector<mlir::AffineExpr> align(llvm::ArrayRef<int64_t> shape,
                                            int64_t loops);
};

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOLINALG_LINALGBUILDER_H
