// Compiles kernels to machine code that the runtime can map and call.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_TARGET_CPU_CODEIMAGE_H
#define HUSK_TARGET_CPU_CODEIMAGE_H

#include "mlir/IR/BuiltinOps.h"

#include <map>
#include <string>

namespace husk {

/// Linked, position-independent code and constants that import nothing. So the
/// runtime needs no linker: it copies `bytes` to a page and calls into it.
///
/// An entry point is `void(const int64_t *words)`. The words are the kernel's
/// arguments in order, with five for a memref: its address twice, 0, its number
/// of elements, and 1.
struct CodeImage {
  std::string bytes;
  /// Where in `bytes` each kernel starts.
  std::map<std::string, uint64_t> entries;
  /// What runs it, in the words of `uname -m` and of /proc/cpuinfo.
  std::string architecture;
  std::vector<std::string> features;
};

/// Compiles the functions of `kernels`, a module of the "kernels" stage.
/// Those that have been compiled before come from `cacheFolder`, if there is
/// one.
mlir::FailureOr<CodeImage> compileToImage(mlir::ModuleOp kernels,
                                          llvm::StringRef cpu,
                                          llvm::StringRef cacheFolder = "");

/// The same code as assembly text, for each kernel.
mlir::FailureOr<std::map<std::string, std::string>>
compileToAssembly(mlir::ModuleOp kernels, llvm::StringRef cpu);

} // namespace husk

#endif // HUSK_TARGET_CPU_CODEIMAGE_H
