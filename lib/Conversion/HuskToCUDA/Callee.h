// Builds a callee of `husk.checked_call`.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_CALLEE_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_CALLEE_H

#include "Common/Lowering.h"
#include "husk/Dialect/Husk/IR/OutlinedFunctions.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"

namespace husk::cuda {

/// What all callees of a module share.
struct Target {
  /// `stem` and a number, which is the same for the same `description`.
  std::string nameKernel(llvm::StringRef stem, llvm::StringRef description);

  mlir::gpu::GPUModuleOp kernels;
  int capability;
  OutlinedFunctions functions;
  llvm::StringMap<llvm::StringMap<size_t>> numbers = {};
};

class Callee {
public:
  using Sizes = llvm::ArrayRef<mlir::OpFoldResult>;
  struct Launch {
    Sizes grid, scalars;
    mlir::ValueRange inputs, outputs;
    bool counts = false;
    /// Whether it is given `ends`, if there are any.
    bool routes = false;
  };

  Callee(Target &target, mlir::Location location, mlir::TypeRange arguments);

  mlir::Block::BlockArgListType getArguments() {
    return function->getArguments();
  }
  mlir::OpFoldResult size(int64_t value) { return b.getI64IntegerAttr(value); }
  mlir::Value constant(int64_t value);
  /// The `i64` arithmetic of `Op`.
  template <typename Op>
  mlir::Value compute(mlir::OpFoldResult lhs, mlir::OpFoldResult rhs) {
    return b.createOrFold<Op>(toValue(lhs), toValue(rhs));
  }
  mlir::Value divideUp(mlir::Value count, int64_t divisor);
  /// The most tiles that `rows` rows can take.
  mlir::Value countTiles(mlir::Value rows, int64_t tileRows);

  /// Calls `generate` unless the kernel `name` exists.
  void launch(const llvm::Twine &name,
              llvm::function_ref<void(llvm::StringRef)> generate,
              const Launch &launch);
  /// Adds the function to the module.
  mlir::FlatSymbolRefAttr finish(llvm::StringRef name,
                                 mlir::ValueRange results);

  Target &target;
  TorchBuilder b;
  /// Null unless its product is routed.
  mlir::Value ends;
  /// The one that was launched last.
  mlir::StringAttr kernel;

private:
  mlir::Value toValue(mlir::OpFoldResult size);

  mlir::OwningOpRef<mlir::func::FuncOp> function;
};

/// The text of `op`, in which the values from outside have no names.
std::string describe(mlir::Operation *op);

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_CALLEE_H
