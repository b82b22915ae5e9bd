// What kernels for the CPU are written with: buffers, masks and conversions.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCPU_KERNELBUILDER_H
#define HUSK_LIB_CONVERSION_HUSKTOCPU_KERNELBUILDER_H

#include "Common/Expr.h"
#include "husk/Target/CPU/Processor.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace husk {

inline constexpr int64_t kCacheLine = 64;

/// Builds the body of one kernel, in the form that `husk.launch` calls.
class KernelBuilder : public ExprBuilder {
public:
  struct Buffer {
    llvm::StringRef name;
    mlir::Type element;
  };

  /// Adds to `module` a function of indices and then of `buffers`. The indices
  /// are the ends of its range, "first" and "end", and then `scalars`.
  /// A routed kernel has "groups" and "tasks" after those, and the first buffer
  /// "ends".
  KernelBuilder(mlir::ModuleOp module, llvm::StringRef name,
                const VectorUnit &unit, llvm::ArrayRef<llvm::StringRef> scalars,
                llvm::ArrayRef<Buffer> buffers, bool isRouted = false);

  Expr index(int64_t value);
  Expr words(llvm::ArrayRef<int32_t> values);

  Expr round(Expr floats) override;
  Expr callIntrinsic(llvm::StringRef name, mlir::Type result,
                     mlir::ValueRange operands);

  /// A buffer of `count` 32-bit words on the stack.
  Expr allocate(int64_t count);
  /// `count` elements of the buffer of bytes `bytes`, from `start` on.
  Expr view(Expr bytes, Expr start, Expr count, mlir::Type element);
  /// `buffer` without its first `count` elements.
  Expr skip(Expr buffer, Expr count);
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

  const bool isRouted;

private:
  mlir::func::FuncOp function;
  bool convertsHalves;
};

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOCPU_KERNELBUILDER_H
