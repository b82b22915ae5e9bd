// Arithmetic on the subscripts of a tensor, which knows their ranges.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_INDICES_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_INDICES_H

#include "mlir/IR/Builders.h"

#include <map>

namespace husk {

/// A sum of multiples of `index` values, and a constant. It is kept apart so
/// that a division can take terms out whole, which undoes most reshapes.
struct Index {
  struct Term {
    mlir::Value value;
    /// The value is from 0 to less than this.
    int64_t end;
    int64_t factor;
  };

  Index(int64_t constant = 0) : constant(constant) {}
  Index(mlir::Value value, int64_t end) : terms(end > 1, {value, end, 1}) {}

  Index operator+(const Index &other) const;
  Index operator*(int64_t factor) const;
  /// The least and the greatest that it can be.
  std::pair<int64_t, int64_t> getRange() const;

  llvm::SmallVector<Term, 2> terms;
  int64_t constant = 0;
};

using Indices = llvm::SmallVector<Index, 4>;

/// Emits each operation once, so that equal indices are one value.
class IndexBuilder {
public:
  explicit IndexBuilder(mlir::ImplicitLocOpBuilder &b) : b(b) {}

  mlir::Value build(const Index &index);

  /// These round down.
  Index divide(const Index &index, int64_t divisor);
  Index wrap(const Index &index, int64_t divisor);

  /// An `i1` that says whether `index`, which is not negative, is less than
  /// `end`. It is a constant if the range decides.
  mlir::Value isBelow(const Index &index, int64_t end);

  /// Between subscripts and the place in row-major order.
  static Index flatten(const Indices &indices, llvm::ArrayRef<int64_t> shape);
  Indices unflatten(const Index &place, llvm::ArrayRef<int64_t> shape);

private:
  mlir::Value getConstant(int64_t number);
  template <typename Op>
  mlir::Value apply(mlir::Value lhs, mlir::Value rhs);

  mlir::ImplicitLocOpBuilder &b;
  std::map<int64_t, mlir::Value> constants;
  llvm::DenseMap<std::tuple<mlir::TypeID, mlir::Value, mlir::Value>,
                 mlir::Value>
      results;
};

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_INDICES_H
