// Compiles CUDA kernels to PTX.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_TARGET_CUDA_PTX_H
#define HUSK_TARGET_CUDA_PTX_H

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"

#include <map>
#include <string>

namespace husk {

/// A kernel with a text of its own, so that the driver compiles only those that
/// a program comes to use.
struct PTXKernel {
  std::string text;
  /// Of a block.
  int64_t threads = 0, sharedBytes = 0;
  /// Whether it waits by itself for the kernels before it.
  bool awaits = false;
  /// Whether it runs on its own architecture alone.
  bool isSpecific = false;
};

struct PTXKernels {
  /// The least that a GPU must have, such as 90.
  int capability = 0;
  std::map<std::string, PTXKernel> kernels;
};

/// 90 for "sm_90". An error if there are no kernels for `architecture`.
llvm::Expected<int> getCapability(llvm::StringRef architecture);

/// Compiles the `gpu.module` of `module`, which is of the "kernels" stage, if
/// there is one.
mlir::FailureOr<PTXKernels> compileToPTX(mlir::ModuleOp module);

} // namespace husk

#endif // HUSK_TARGET_CUDA_PTX_H
