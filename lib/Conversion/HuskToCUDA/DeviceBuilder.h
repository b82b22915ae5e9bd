// What kernels for CUDA are written with: pointers, and the warp's
// instructions.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_DEVICEBUILDER_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_DEVICEBUILDER_H

#include "Common/Expr.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace husk {

/// From this architecture on, a kernel can start while the one before it ends.
inline constexpr int kFirstToOverlap = 90;

/// Builds the body of one kernel, in the form that `husk.gpu_launch` calls.
/// Sizes and offsets are i32, which a GPU computes in one instruction.
class DeviceBuilder : public ExprBuilder {
public:
  static constexpr int64_t kThreads = 128, kWarpSize = 32, kVectorBytes = 16;

  /// Adds to `module` a kernel of the integers `scalars`, and then of
  /// `buffers`, which are pointers to global memory. A routed kernel has the
  /// last integer "groups", and the first buffer "ends".
  DeviceBuilder(mlir::gpu::GPUModuleOp module, llvm::StringRef name,
                llvm::ArrayRef<std::string> scalars,
                llvm::ArrayRef<std::string> buffers, bool isRouted = false);

  Expr integer(int64_t value) {
    return constant(getI32Type(), static_cast<double>(value));
  }
  Expr real(double value) { return constant(getF32Type(), value); }
  Expr getThread();
  Expr getBlock(mlir::gpu::Dimension axis);
  /// From here on, that is the block's place along the first axis.
  void renumberBlock(Expr number) { blockX = number; }
  Expr getNumBlocks(mlir::gpu::Dimension axis);
  /// The start of the block's shared memory, at a multiple of 1024. It has the
  /// most `bytes` that have been asked for.
  Expr allocateShared(int64_t bytes);
  /// Keeps the registers few enough for `count` blocks on a multiprocessor.
  void setResidentBlocks(int64_t count);

  /// From sm_90 on. A kernel that has this may start before the earlier ones of
  /// its stream have ended. Until here it must write nothing, and read nothing
  /// that they write. Every block must get here.
  void awaitEarlierKernels();
  /// Lets such a kernel start once all blocks of this one have got here.
  void releaseLaterKernels();

  /// Both, for a kernel that has nothing to do before.
  void followEarlierKernels() {
    releaseLaterKernels();
    awaitEarlierKernels();
  }
  /// Allows the instructions that only this very architecture has.
  void makeSpecific();

  /// Counts this block at `counter`, and says whether it is the last of
  /// `blocks`. That one sees all that the others have stored, and leaves the
  /// counter at zero. All threads must get here. `flag` is a word of shared
  /// memory, which they may have used until now.
  Expr isLastToArrive(Expr counter, Expr blocks, Expr flag);
  void trapUnless(Expr condition);

  /// The pointer that is `bytes` further on.
  Expr at(Expr pointer, Expr bytes);
  Expr at(Expr pointer, int64_t bytes) { return at(pointer, integer(bytes)); }
  /// The same for `count * bytes`, which may need 64 bits.
  Expr at(Expr pointer, Expr count, Expr bytes);

  /// Loads a scalar, or a vector, that is aligned to its size.
  Expr load(Expr pointer, mlir::Type type);
  Expr load(Expr pointer, mlir::Type element, int64_t lanes) {
    return load(pointer, mlir::VectorType::get(lanes, element));
  }
  void store(Expr value, Expr pointer);
  /// The same for any other alignment.
  Expr loadAligned(Expr pointer, mlir::Type type, int64_t alignment);
  void storeAligned(Expr value, Expr pointer, int64_t alignment);

  /// Starts to copy 16 bytes from global to shared memory. Where `isInside` is
  /// given and false, it reads nothing and writes zeros.
  void copyAsync(Expr to, Expr from, Expr isInside = {});
  /// Closes the group of copies that the thread has started.
  void commitCopies();
  /// Waits until at most `pending` groups of the thread are in flight.
  void waitForCopies(int64_t pending);
  void synchronize();

  /// Four 8 x 8 matrices of 16-bit elements. Each lane points to one row.
  Exprs loadMatrices(Expr row, bool transposes = false);
  /// `sums + a * b` for 16 x 16 by 16 x 8 elements of `type`, whose pairs are
  /// i32. The sums are f32.
  Exprs multiplyMatrices(mlir::Type type, llvm::ArrayRef<Expr> a,
                         llvm::ArrayRef<Expr> b, llvm::ArrayRef<Expr> sums);
  /// What the lane `own ^ distance` passes as `value`.
  Expr exchange(Expr value, int64_t distance) {
    return exchange(value, distance, integer(-1));
  }
  /// The same among those lanes alone that `members` has bits for.
  Expr exchange(Expr value, int64_t distance, Expr members);
  /// The sum of what all lanes pass.
  Expr sumLanes(Expr value);
  void synchronizeLanes(Expr members);
  /// A word with a bit for each lane that passes true.
  Expr ballot(Expr condition);
  /// `exp(x)` for `x <= 0`, to about 2^-22 of 1.
  Expr decay(Expr x);

  /// PTX that NVVM has no op for. Unless `isPure`, no access to memory moves
  /// across it.
  Exprs assemble(llvm::StringRef text, llvm::StringRef constraints,
                 mlir::TypeRange results, llvm::ArrayRef<Expr> operands,
                 bool isPure = false);

  /// `(word & mask) | rest`, or with `flips` the exclusive or, in one
  /// instruction.
  Expr maskInto(Expr word, uint32_t mask, Expr rest, bool flips = false);
  /// The bytes of `low` and `high` that the low nibbles of `selector` number.
  Expr permute(Expr low, Expr high, Expr selector);

  /// Between an i32, and the vector of two `type` in its halves.
  Expr toPair(Expr word, mlir::Type type) {
    return splat(word, 1).bitcast(type);
  }
  Expr toWord(Expr pair) { return pair.bitcast(getI32Type())[0]; }

  const bool isRouted;

private:
  Expr toInteger(mlir::Value index);

  mlir::gpu::GPUFuncOp function;
  Expr blockX;
};

inline int64_t getBytes(mlir::Type type) {
  auto vector = llvm::dyn_cast<mlir::VectorType>(type);
  return vector ? vector.getNumElements() * getBytes(vector.getElementType())
                : type.getIntOrFloatBitWidth() / 8;
}

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_DEVICEBUILDER_H
