// A small language for writing kernels in the arith, scf and vector dialects.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_COMMON_EXPR_H
#define HUSK_LIB_CONVERSION_COMMON_EXPR_H

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Builders.h"
#include "llvm/ADT/StringMap.h"

namespace husk {

class ExprBuilder;

/// An SSA value whose operators emit arithmetic: float or signed integer,
/// scalar or vector, as its type says. A number beside it takes that type.
class Expr : public mlir::Value {
public:
  Expr() = default;
  Expr(ExprBuilder &builder, mlir::Value value)
      : mlir::Value(value), builder(&builder) {}

  /// `number` in the type of this value.
  Expr like(double number) const;
  /// The same bits, as elements of `element`.
  Expr bitcast(mlir::Type element) const;
  /// The same signed integers or floats, as elements of `element`.
  Expr convert(mlir::Type element) const;
  /// An element of this vector.
  Expr operator[](int64_t position) const;
  /// The elements at `places` of this vector followed by `other`.
  Expr shuffle(Expr other, llvm::ArrayRef<int64_t> places) const;
  /// This vector, over and over until there are `count` elements.
  Expr repeat(int64_t count) const;

  Expr operator+(Expr other) const;
  Expr operator-(Expr other) const;
  Expr operator*(Expr other) const;
  Expr operator/(Expr other) const;
  Expr operator&(Expr other) const;
  Expr operator|(Expr other) const;
  Expr operator^(Expr other) const;
  /// False where either side is NaN.
  Expr operator<(Expr other) const;
  Expr min(Expr other) const;
  Expr max(Expr other) const;

  Expr operator+(int64_t n) const { return *this + like(n); }
  Expr operator*(int64_t n) const { return *this * like(n); }
  Expr operator/(int64_t n) const { return *this / like(n); }
  Expr operator&(int64_t n) const { return *this & like(n); }
  Expr operator<(int64_t n) const { return *this < like(n); }
  Expr operator<<(int64_t bits) const;
  /// Shifts in copies of the sign bit.
  Expr operator>>(int64_t bits) const;
  /// Shifts in zeros.
  Expr shiftDown(int64_t bits) const { return shiftDown(like(bits)); }
  Expr shiftDown(Expr bits) const;
  Expr ceilDiv(int64_t n) const { return (*this + (n - 1)) / n; }

private:
  Expr like(int64_t number) const { return like(static_cast<double>(number)); }
  template <typename IntegerOp, typename FloatOp = IntegerOp>
  Expr apply(Expr other) const;

  ExprBuilder *builder = nullptr;
};

using Exprs = llvm::SmallVector<Expr>;

/// Builds arithmetic and control flow.
class ExprBuilder : public mlir::ImplicitLocOpBuilder {
public:
  using ImplicitLocOpBuilder::ImplicitLocOpBuilder;
  ExprBuilder(const ExprBuilder &) = delete;
  ExprBuilder &operator=(const ExprBuilder &) = delete;
  virtual ~ExprBuilder() = default;

  Expr wrap(mlir::Value value) { return {*this, value}; }
  template <typename Op, typename... Args>
  Expr emit(Args &&...args) {
    return wrap(createOrFold<Op>(std::forward<Args>(args)...));
  }

  /// The argument of the kernel that is called `name`.
  Expr argument(llvm::StringRef name);
  /// From here on, that argument is `value`.
  void rebind(llvm::StringRef name, Expr value) { arguments[name] = value; }

  Expr constant(mlir::Type type, double value);
  Expr select(Expr condition, Expr ifTrue, Expr ifFalse);
  /// `a * b + c`, for floats.
  Expr fma(Expr a, Expr b, Expr c);
  Expr splat(Expr scalar, int64_t lanes);
  /// Rounds floats of at most 2^22 to the nearest i32.
  virtual Expr round(Expr floats);
  /// The vector of `scalars`.
  Expr join(llvm::ArrayRef<Expr> scalars);

  /// An `scf.for` that carries `initial` through `body`.
  Exprs loop(Expr from, Expr to, int64_t step, const Exprs &initial,
             llvm::function_ref<Exprs(Expr, Exprs)> body);
  void loop(Expr from, Expr to, int64_t step,
            llvm::function_ref<void(Expr)> body);
  /// An `scf.while` in which `body` gives the next position.
  void walk(Expr from, Expr to, llvm::function_ref<Expr(Expr)> body);
  /// Goes down from `from` in steps while it is above `to`, and gives where it
  /// is once `stops` holds for the next place.
  Expr descend(Expr from, Expr to, int64_t step,
               llvm::function_ref<Expr(Expr)> stops);
  /// An `scf.if`. Both sides give values of the same types.
  Exprs branch(Expr condition, llvm::function_ref<Exprs()> ifTrue,
               llvm::function_ref<Exprs()> ifFalse);
  void when(Expr condition, llvm::function_ref<void()> body);

protected:
  /// Gives the next argument of `body` its name, which is also its location.
  void nameArgument(mlir::Block &body, llvm::StringRef name);

private:
  llvm::StringMap<mlir::Value> arguments;

  Exprs wrap(mlir::ValueRange values);
  void yield(const Exprs &values);
};

} // namespace husk

#endif // HUSK_LIB_CONVERSION_COMMON_EXPR_H
