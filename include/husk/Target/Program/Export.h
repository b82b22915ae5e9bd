// Writes a compiled module as a program for the runtime.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_TARGET_PROGRAM_EXPORT_H
#define HUSK_TARGET_PROGRAM_EXPORT_H

#include "husk/Target/CPU/CodeImage.h"
#include "husk/Target/CUDA/PTX.h"

namespace husk {

/// Writes `module`, of the "kernels" stage, with the `image` and the `ptx` of
/// its kernels. docs/architecture.md describes the format.
mlir::LogicalResult exportProgram(mlir::ModuleOp module, const CodeImage &image,
                                  llvm::raw_ostream &stream,
                                  const PTXKernels &ptx = {});

} // namespace husk

#endif // HUSK_TARGET_PROGRAM_EXPORT_H
