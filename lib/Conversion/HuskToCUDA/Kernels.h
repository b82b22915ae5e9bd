// The CUDA kernels that read a packed weight, and what they are specialized on.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_KERNELS_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_KERNELS_H

#include "DeviceBuilder.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "husk/Support/FragmentLayout.h"

namespace husk::cuda {

/// Each warp of a block multiplies one strip.
inline constexpr int64_t kWarps =
    DeviceBuilder::kThreads / FragmentLayout::kLanes;
/// The rows of a weight that a block multiplies.
inline constexpr int64_t kBlockRows = kWarps * FragmentLayout::kStripRows;
/// With a tile of so many rows, half of a thread's registers are sums.
inline constexpr int64_t kTallTile = 128;

/// The map that a kernel applies to its products.
struct Epilogue {
  MapOp map;
  /// For each of its inputs: the number of the product, or -1 for a tensor.
  llvm::SmallVector<int64_t> products;
};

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
  /// The weights that one launch multiplies the input by.
  int64_t weights = 1;
  std::optional<Epilogue> epilogue = std::nullopt;
  /// Whether it has the arguments that `enterGroup` needs. Then its launch
  /// needs the rows of one matrix.
  bool isRouted = false;
  int64_t matrixRows = 0;

  /// Whether the four warps multiply together, through `wgmma`.
  bool usesWarpgroups() const {
    return capability == 90 && tileRows == kTallTile;
  }
  /// Whether a kernel can start while the one before it in the stream ends.
  /// A routed one would not know which weights to fetch.
  bool canOverlap() const { return capability >= kFirstToOverlap && !isRouted; }
  /// Of one stage of shared memory, and of the input's tile within it.
  int64_t getStageBytes() const {
    int64_t bytes = getInputBytes() + kWarps * layout.getTileBytes();
    // The swizzle that `wgmma` knows goes by addresses, and repeats after that.
    return usesWarpgroups() ? ceilDiv(bytes, 1024) * 1024 : bytes;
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

/// `(M, width, T, N and has bias for each weight; input, weight and bias for
/// each, the epilogue's tensors, partial sums, outputs, counters)`, on a grid
/// of tiles of rows by all weights' blocks of strips by splits of K. The input
/// has `width` columns, a whole number of vectors. Partial sums are splits by M
/// by all the blocks' rows, and are not used with one split and no epilogue.
Generator generateMultiplyKernel;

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

/// `(N, K, input, weight, output)` for a sparse weight, on a grid of M times
/// the blocks that have a warp for each output.
Generator generateSparseKernel;

// These are for a `husk.decode`, and take its tensors after the input.

using DecodingGenerator = void(mlir::gpu::GPUModuleOp module,
                               llvm::StringRef name, DecodeOp op);

/// `(input, ..., output)`, on a grid of blocks with a warp for each output, by
/// M.
DecodingGenerator generateDecodingRowKernel;

/// The rows of the input that share what the kernel below decodes.
inline int64_t getDecodingTileRows(mlir::Type activation) {
  return activation.isF32() ? 16 : 64;
}

/// `(M, input, ..., output)`, on a grid of tiles of rows by blocks of outputs.
/// The input's rows are filled up with zeros to whole vectors.
DecodingGenerator generateDecodingTileKernel;

/// `(indices, ..., output)`, with a block for each index.
DecodingGenerator generateDecodingLookupKernel;

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_KERNELS_H
