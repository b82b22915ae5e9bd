// The parts of a program, in the terms of the schema.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_TARGET_PROGRAM_SERIALIZE_H
#define HUSK_LIB_TARGET_PROGRAM_SERIALIZE_H

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "husk/Schema/Boundary.h"
#include "husk/Schema/Buffers.h"
#include "husk/Schema/Executable.h"
#include "husk/Target/Program/Export.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace husk {

/// What the runtime executes for `function`.
mlir::LogicalResult serializeFunction(mlir::func::FuncOp function,
                                      schema::FunctionT &out);

/// The bytes of the `Executable` of `entry`.
mlir::FailureOr<std::string> serializeExecutable(mlir::func::FuncOp entry,
                                                 const CodeImage &image,
                                                 const PTXKernels &ptx);

/// What `op` does, if it has no regions and that needs no analysis.
mlir::LogicalResult serializeAction(mlir::Operation *op,
                                    schema::ActionUnion &out);

/// What the caller needs: how to find the arguments of `entry` and rebuild its
/// results, and what became of its quantized products.
mlir::LogicalResult serializeBoundary(mlir::func::FuncOp entry,
                                      schema::BoundaryT &out);

/// `Absent` if PyTorch has none for `element`.
schema::DType serializeDType(mlir::Type element);
void serializeType(TensorType type, schema::TensorTypeT &out);

/// Sizes or strides, with -1 for an unknown one.
std::vector<int64_t> serializeExtents(llvm::ArrayRef<int64_t> extents);

} // namespace husk

#endif // HUSK_LIB_TARGET_PROGRAM_SERIALIZE_H
