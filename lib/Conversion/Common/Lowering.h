// What the lowerings for the CPU and for CUDA have in common.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_COMMON_LOWERING_H
#define HUSK_LIB_CONVERSION_COMMON_LOWERING_H

#include "husk/Dialect/Husk/IR/TorchBuilder.h"

namespace husk {

/// A `husk.dequant_matmul`, a `husk.routed_matmul` or a `husk.dequant_rows`,
/// and its measured weight. Or a `husk.decode`, which has none.
struct WeightUse {
  TensorValue getInput() const {
    return llvm::cast<TensorValue>(op->getOperand(0));
  }
  TensorType getType() const {
    return llvm::cast<TensorType>(op->getResult(0).getType());
  }
  bool isTransposed() const {
    if (auto routed = llvm::dyn_cast<RoutedMatmulOp>(op))
      return routed.getTransposed();
    auto product = llvm::dyn_cast<DequantMatmulOp>(op);
    return product && product.getTransposed();
  }
  /// The type of a product's input, and of a lookup's result.
  mlir::Type getActivation() const;
  /// The sizes of the result but the last, which are also the input's.
  llvm::SmallVector<mlir::Value>
  getLeadingSizes(mlir::ImplicitLocOpBuilder &builder) const;

  mlir::Operation *op;
  PackOp pack;
};

/// The uses of weights that have a layout, on GPUs or else on the CPU.
llvm::SmallVector<WeightUse> findWeightUses(mlir::ModuleOp module,
                                            bool isOnGPU);

/// Replaces `op` by a call of the runtime's operator `schema`.
void replaceByCall(AttentionOp op, llvm::StringRef schema);

/// `size` as an i64. If it is dynamic, dimension `dim` of `tensor` has it.
mlir::Value materializeSize(mlir::ImplicitLocOpBuilder &builder, int64_t size,
                            mlir::Value tensor, int64_t dim);

/// A tensor without gaps, and the same memory as a contiguous one.
struct Allocation {
  TensorValue view, storage;
};

/// `type` must have an order of dimensions. `getSize` gives its dynamic sizes.
Allocation allocate(TorchBuilder &b, TensorType type,
                    llvm::function_ref<mlir::Value(int64_t)> getSize);

/// The result of `op`, for which `inputs` stand in the place of its own.
Allocation allocateResult(TorchBuilder &b, MapOp op, mlir::ValueRange inputs);

/// The product of `sizes`, which are i64.
mlir::Value multiplySizes(mlir::ImplicitLocOpBuilder &builder,
                          mlir::ValueRange sizes);

/// How the kernel of a `husk.decode` finds the elements of `tensor` in what
/// `getMemory` gives, and how many elements that has.
llvm::SmallVector<int64_t> getMemoryStrides(TensorType tensor);
int64_t getMemorySize(TensorType tensor);
/// A contiguous view of all the memory that `tensor` spans, or `tensor`.
TensorValue getMemory(TorchBuilder &b, TensorValue tensor);

/// The ops on GPUs, or else on the CPU.
llvm::SmallVector<DecodeOp> findDecodings(mlir::ModuleOp module, bool isOnGPU);

/// Equal for the ops that one kernel can serve.
std::string describeKernel(DecodeOp op);

/// Adds to the entry function's report the kernel that `op` has got.
void reportKernel(DecodeOp op, mlir::StringAttr kernel);

/// What a layout's codes are, such as "int4", "table4" or "e4m3".
std::string getCodesName(const PackedLayout &layout);

/// The part of a kernel's name that tells layouts and activations apart.
std::string getKernelName(const PackedLayout &layout, mlir::Type activation);

} // namespace husk

#endif // HUSK_LIB_CONVERSION_COMMON_LOWERING_H
