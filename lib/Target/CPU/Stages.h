// The steps from the "kernels" stage to a code image.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_TARGET_CPU_STAGES_H
#define HUSK_LIB_TARGET_CPU_STAGES_H

#include "husk/Target/CPU/CodeImage.h"
#include "llvm/Support/Error.h"

namespace llvm {
class LLVMContext;
class Module;
} // namespace llvm

namespace husk {

/// Translates a copy of `kernels` to LLVM IR. Emits an error and returns null
/// if that fails.
std::unique_ptr<llvm::Module> lowerToLLVM(mlir::ModuleOp kernels,
                                          llvm::LLVMContext &context);

/// Links one object file, which must import nothing, into an image.
llvm::Expected<CodeImage> linkImage(llvm::StringRef object,
                                    llvm::ArrayRef<std::string> entries);

} // namespace husk

#endif // HUSK_LIB_TARGET_CPU_STAGES_H
