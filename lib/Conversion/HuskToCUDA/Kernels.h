// The CUDA kernels that read a packed weight, and what they are specialized on.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_KERNELS_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_KERNELS_H

#include "DeviceBuilder.h"
#include "husk/Support/FragmentLayout.h"

namespace husk::cuda {

/// Each warp of a block multiplies one strip.
inline constexpr int64_t kWarps =
    DeviceBuilder::kThreads / FragmentLayout::kLanes;

/// All that a kernel is specialized on.
struct KernelSpec {
  FragmentLayout layout;
  /// A float type, or i8 for a product that is exact in i32.
  mlir::Type activation;
  /// Of the architecture, such as 90.
  int capability = 0;
  /// The rows of the input that one block multiplies, and the tiles that it has
  /// in shared memory.
  int64_t tileRows = 0, stages = 0;

  /// Whether a kernel can start while the one before it in the stream ends.
  bool canOverlap() const { return capability >= 90; }
  /// Of one stage of shared memory, and of the input's tile within it.
  int64_t getStageBytes() const {
    return getInputBytes() + kWarps * layout.getTileBytes();
  }
  int64_t getInputBytes() const {
    return tileRows * FragmentLayout::kTileColumns * getBytes(getOperand());
  }

  /// The type in which weights and activations meet. Bytes are exact in f16,
  /// and so is the sum over one tile in f32.
  mlir::Type getOperand() const {
    return activation.isInteger()
               ? mlir::Float16Type::get(activation.getContext())
               : activation;
  }
  mlir::Type getSum() const {
    mlir::Builder builder(activation.getContext());
    return activation.isInteger() ? mlir::Type(builder.getI32Type())
                                  : builder.getF32Type();
  }
  mlir::Type getResult() const {
    return activation.isInteger() ? getSum() : activation;
  }
};

using Generator = void(mlir::gpu::GPUModuleOp module, llvm::StringRef name,
                       const KernelSpec &spec);

// In the signatures, the weight has N rows and K columns, and is stored in T
// tiles. The input has M rows.

/// `(K, T, input, weight, prepared)`, on a grid of M by T. It gives the input
/// the weight's stored columns, factors and all, in the operand's type.
Generator generatePrepareKernel;
/// The same in the input's own type, for a product with the decoded weight.
Generator generateGatherKernel;

/// `(M, N, width, T, has bias, input, weight, bias, partial sums, output)`, on
/// a grid of tiles of rows by blocks of strips by splits of K. The input has
/// `width` columns, a whole number of vectors. With several splits it writes
/// partial sums, of splits by M by whole strips, and otherwise the output.
Generator generateMultiplyKernel;

/// `(M, N, splits, has bias, partial sums, bias, output)`, on a grid of M by
/// blocks of columns. It adds the splits in their order.
Generator generateReduceKernel;

/// `(M, N, K, width, T, input, weight, output)`, on a grid of tiles of rows by
/// T. The output is `input @ weight`. The input has N columns, and zeros up to
/// `width`, a whole number of vectors.
Generator generateTransposedKernel;

/// `(N, T, weight, dense)`, on a grid of blocks of strips by T. It writes the
/// stored columns, without their factors.
Generator generateDecodeKernel;

/// The tiles that one block of the kernel below decodes.
inline constexpr int64_t kLookupTiles = DeviceBuilder::kThreads / 4;
/// `(N, K, T, indices, weight, output)`, on a grid of indices by blocks of
/// tiles. It writes rows of the weight.
Generator generateRowsKernel;

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_KERNELS_H
