// The husk dialect, with its types, attributes and ops.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_IR_HUSKOPS_H
#define HUSK_DIALECT_HUSK_IR_HUSKOPS_H

#include "husk/Dialect/Husk/IR/Operators.h"
#include "husk/Support/PackedLayout.h"
#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

#include "husk/Dialect/Husk/IR/HuskDialect.h.inc"
#include "husk/Dialect/Husk/IR/HuskEnums.h.inc"
#include "husk/Dialect/Husk/IR/HuskInterfaces.h.inc"

#define GET_TYPEDEF_CLASSES
#include "husk/Dialect/Husk/IR/HuskTypes.h.inc"

#define GET_ATTRDEF_CLASSES
#include "husk/Dialect/Husk/IR/HuskAttrs.h.inc"

#define GET_OP_CLASSES
#include "husk/Dialect/Husk/IR/HuskOps.h.inc"

namespace husk {

using TensorValue = mlir::TypedValue<TensorType>;

/// On an argument of a traced entry function: the instance or literal it is.
inline constexpr llvm::StringLiteral kInstanceAttr = "husk.instance";
/// On an argument of a desugared entry function: the guard that finds it, or,
/// for a number, its position among the arguments of the call.
inline constexpr llvm::StringLiteral kSourceAttr = "husk.source";
/// On an argument of a desugared entry function whose instance was `state`.
inline constexpr llvm::StringLiteral kStateAttr = "husk.state";
/// On a desugared entry function: what the call is given and what it returns.
inline constexpr llvm::StringLiteral kArgumentsAttr = "husk.arguments";
inline constexpr llvm::StringLiteral kReturnsAttr = "husk.returns";
/// On the entry function of a forward pass: the results that have tangents, and
/// those that the backward pass takes before them.
inline constexpr llvm::StringLiteral kOutputsAttr = "husk.outputs";
inline constexpr llvm::StringLiteral kSavedAttr = "husk.saved";
/// On an argument of a backward pass: it is the gradient of an output, or the
/// forward pass has computed it.
inline constexpr llvm::StringLiteral kTangentAttr = "husk.tangent";
inline constexpr llvm::StringLiteral kActivationAttr = "husk.activation";
/// On a `husk.op` that computes a weight from something that gets a gradient.
inline constexpr llvm::StringLiteral kTrainedAttr = "husk.trained";
/// On a product with what is left of a weight once a correction, or a rotation,
/// has become a product of its own.
inline constexpr llvm::StringLiteral kCorrectedAttr = "husk.corrected";
inline constexpr llvm::StringLiteral kRotatedAttr = "husk.rotated";
/// On a product with a weight that is all zeros, but for at most so many.
inline constexpr llvm::StringLiteral kSparseAttr = "husk.sparse";
/// On the module: for each quantized product, its `#husk.layout`, its
/// `#husk.obstacle`, or `unit` until it is measured.
inline constexpr llvm::StringLiteral kLayoutsAttr = "husk.layouts";
/// On the entry function: what became of each quantized product.
inline constexpr llvm::StringLiteral kProductsAttr = "husk.products";
/// On a `husk.pack`: the name of the kernel that reads it.
inline constexpr llvm::StringLiteral kKernelAttr = "husk.kernel";
/// On an argument of a frozen entry function: the `husk.pack` that it replaces.
inline constexpr llvm::StringLiteral kPackAttr = "husk.pack";
/// On an entry function that is to run without the model that it was traced
/// from.
inline constexpr llvm::StringLiteral kFrozenAttr = "husk.frozen";
/// On an argument or a result that has left the dialect: what it is called.
inline constexpr llvm::StringLiteral kNameAttr = "husk.name";
/// The nested module that holds the generated kernels.
inline constexpr llvm::StringLiteral kKernelModule = "kernels";
/// The `gpu.module` that holds those for CUDA.
inline constexpr llvm::StringLiteral kGPUKernelModule = "gpu_kernels";
/// On a `gpu.func`: the shared memory that a block of it needs.
inline constexpr llvm::StringLiteral kSharedBytesAttr = "husk.shared_bytes";
/// On a `gpu.func`: it has instructions that later architectures lack.
inline constexpr llvm::StringLiteral kSpecificAttr = "husk.specific";

/// Whether the device of a type is a GPU.
inline bool isGPU(llvm::StringRef device) {
  return device.split(':').first == "cuda";
}

/// The size of the last dimension, and 1 if there is none.
inline int64_t getWidth(TensorType type) {
  return type.getRank() ? type.getShape().back() : 1;
}

/// Whether kernels take activations of this element type.
bool isActivationType(mlir::Type type);
/// Whether they take quantized activations of it.
inline bool isCodeType(mlir::Type type) {
  return type.isSignlessInteger(8) ||
         llvm::isa<mlir::Float8E4M3FNType, mlir::Float8E5M2Type>(type);
}
inline bool isRowElement(mlir::Type type) {
  return isActivationType(type) || isCodeType(type);
}

} // namespace husk

#endif // HUSK_DIALECT_HUSK_IR_HUSKOPS_H
