// Writes a compiled module as a program for the runtime.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_TARGET_PROGRAM_EXPORT_H
#define HUSK_TARGET_PROGRAM_EXPORT_H

#include "husk/Target/CPU/CodeImage.h"
#include "husk/Target/CUDA/PTX.h"

namespace husk {

// These take `module` at the executable level, with the `image` and the `ptx`
// of its kernels.

/// Writes the schema's `Compiled`.
mlir::LogicalResult exportProgram(mlir::ModuleOp module, const CodeImage &image,
                                  const PTXKernels &ptx,
                                  llvm::raw_ostream &stream);

/// Writes a .husk file that stores no tensor: each argument is an input.
mlir::LogicalResult exportFile(mlir::ModuleOp module, const CodeImage &image,
                               const PTXKernels &ptx,
                               llvm::raw_ostream &stream);

} // namespace husk

#endif // HUSK_TARGET_PROGRAM_EXPORT_H
