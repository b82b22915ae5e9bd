// A small language for writing kernels in the arith, scf and vector dialects.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCPU_KERNELBUILDER_H
#define HUSK_LIB_CONVERSION_HUSKTOCPU_KERNELBUILDER_H

#include "husk/Target/CPU/Processor.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/IR/Builders.h"

namespace husk {

class KernelBuilder;

inline constexpr int64_t kCacheLine = 64;

/// An SSA value whose operators emit arithmetic: float or signed integer,
/// scalar or vector, as its type says. A number beside it takes that type.
class Expr : public mlir::Value {
public:
  Expr() = default;
  Expr(KernelBuilder &builder, mlir::Value value)
      : mlir::Value(value), builder(&builder) {}

  /// `number` in the type of this value.
  Expr like(double number) const;
  /// The same bits, as elements of `element`.
  Expr bitcast(mlir::Type element) const;
  /// The same signed integers, as elements of `element`: extended, truncated or
  /// made floats.
  Expr convert(mlir::Type element) const;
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
  /// False where either side is NaN.
  Expr operator<(Expr other) const;
  Expr min(Expr other) const;
  Expr max(Expr other) const;

  Expr operator+(int64_t n) const { return *this + like(n); }
  Expr operator*(int64_t n) const { return *this * like(n); }
  Expr operator/(int64_t n) const { return *this / like(n); }
  Expr operator&(int64_t n) const { return *this & like(n); }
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

  KernelBuilder *builder = nullptr;
};

using Exprs = llvm::SmallVector<Expr>;

/// Builds the body of one kernel, in the form that `husk.launch` calls.
class KernelBuilder : public mlir::ImplicitLocOpBuilder {
public:
  /// Adds to `module` a function of `numScalars` indices, the first two being
  /// the ends of its range, and then of buffers of the given element types.
  KernelBuilder(mlir::ModuleOp module, llvm::StringRef name,
                const VectorUnit &unit, unsigned numScalars,
                llvm::ArrayRef<mlir::Type> buffers);

  Expr argument(unsigned position) {
    return wrap(function.getArgument(position));
  }
  Expr wrap(mlir::Value value) { return {*this, value}; }
  template <typename Op, typename... Args>
  Expr emit(Args &&...args) {
    return wrap(createOrFold<Op>(std::forward<Args>(args)...));
  }

  Expr index(int64_t value);
  Expr constant(mlir::Type type, double value);
  Expr words(llvm::ArrayRef<int32_t> values);
  Expr select(Expr condition, Expr ifTrue, Expr ifFalse);
  /// `a * b + c`, for vectors of floats.
  Expr fma(Expr a, Expr b, Expr c);
  Expr splat(Expr scalar, int64_t lanes);

  /// Rounds floats of at most 2^22 to the nearest i32.
  Expr round(Expr floats);
  Expr callIntrinsic(llvm::StringRef name, mlir::Type result,
                     mlir::ValueRange operands);

  /// A buffer of `count` 32-bit words on the stack.
  Expr allocate(int64_t count);
  /// `count` elements of the buffer of bytes `bytes`, from `start` on.
  Expr view(Expr bytes, Expr start, Expr count, mlir::Type element);
  /// The first `valid` of `lanes` lanes.
  Expr mask(int64_t lanes, Expr valid);
  /// The elements at `start + offsets`.
  Expr gather(Expr buffer, Expr start, Expr offsets);
  Expr load(Expr buffer, Expr position);
  Expr load(Expr buffer, Expr position, int64_t lanes);
  /// Loads at most `valid` elements, and fills the other lanes with zeros.
  Expr load(Expr buffer, Expr position, int64_t lanes, Expr valid);
  void store(Expr value, Expr buffer, Expr position);
  /// Stores at most `valid` elements.
  void store(Expr value, Expr buffer, Expr position, Expr valid);

  /// The type in which buffers hold elements of `type`. For floats of 16
  /// bits it is an integer: LLVM would otherwise call a library on some
  /// processors, and a kernel must import nothing.
  static mlir::Type getStorageType(mlir::Type type);
  /// Turns a vector of `type`, as it is stored, into f32.
  Expr widen(Expr stored, mlir::Type type);
  /// The reverse, rounding to nearest even.
  Expr narrow(Expr floats, mlir::Type type);

  /// An `scf.for` that carries `initial` through `body`.
  Exprs loop(Expr from, Expr to, int64_t step, const Exprs &initial,
             llvm::function_ref<Exprs(Expr, Exprs)> body);
  void loop(Expr from, Expr to, int64_t step,
            llvm::function_ref<void(Expr)> body);
  /// An `scf.while` in which `body` gives the next position.
  void walk(Expr from, Expr to, llvm::function_ref<Expr(Expr)> body);
  /// An `scf.if`. Both sides give values of the same types.
  Exprs branch(Expr condition, llvm::function_ref<Exprs()> ifTrue,
               llvm::function_ref<Exprs()> ifFalse);
  void when(Expr condition, llvm::function_ref<void()> body);

private:
  Exprs wrap(mlir::ValueRange values);
  void yield(const Exprs &values);

  mlir::func::FuncOp function;
  bool convertsHalves;
};

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOCPU_KERNELBUILDER_H
