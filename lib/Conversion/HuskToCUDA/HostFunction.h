// The function that allocates and launches for one use of a weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_HOSTFUNCTION_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_HOSTFUNCTION_H

#include "Common/Lowering.h"
#include "Plan.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace husk::cuda {

/// Builds a callee of `husk.checked_call`, and adds the kernels that it needs.
class HostFunction {
public:
  /// `arguments` are the types of the input, the weight and any bias.
  HostFunction(mlir::gpu::GPUModuleOp kernels, WeightUse use,
               const KernelSpec &spec, mlir::TypeRange arguments);

  /// Call one of these, once.
  void lookUp();
  void multiply(Tier tier);
  void decodeAndMultiply();
  void multiplyTransposed(Tier tier);

  mlir::OwningOpRef<mlir::func::FuncOp> function;
  /// The kernel that reads the weight's codes.
  mlir::StringAttr mainKernel;

private:
  using Sizes = llvm::ArrayRef<mlir::OpFoldResult>;
  mlir::OpFoldResult size(int64_t value) { return b.getI64IntegerAttr(value); }
  /// A matrix with a row for each of the input's.
  TensorValue allocate(int64_t width, mlir::Type element);
  mlir::StringAttr launch(const llvm::Twine &name, Generator *generate,
                          Sizes grid, Sizes scalars, mlir::ValueRange inputs,
                          mlir::ValueRange outputs);
  TensorValue prepare(mlir::Type element);
  /// The weight's rows, in its first `width` stored columns.
  TensorValue decode(int64_t width);
  mlir::Value countRowTiles(Tier tier);
  void finish(llvm::StringRef name, mlir::Value result);

  mlir::gpu::GPUModuleOp kernels;
  TorchBuilder b;
  KernelSpec spec;
  /// The end of the names of kernels that depend on the layout.
  std::string suffix;
  int64_t outputs, columns, tiles;
  TensorValue input, bias;
  mlir::Value weight, rows;
};

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_HOSTFUNCTION_H
