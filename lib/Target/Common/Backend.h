// What the CPU and CUDA targets ask of LLVM.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_TARGET_COMMON_BACKEND_H
#define HUSK_LIB_TARGET_COMMON_BACKEND_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/CodeGen.h"
#include "llvm/Support/Error.h"

namespace llvm {
class Module;
class TargetMachine;
} // namespace llvm

namespace husk {

/// Registers X86, AArch64 and NVPTX, where this LLVM has them. A static link
/// then leaves out the other targets, which are most of LLVM.
void initializeTargets();

/// The generators have already vectorized and unrolled, so only scalar clean-up
/// is left. The full pipeline takes longer and gives the same inner loops.
llvm::Error optimize(llvm::Module &module, llvm::TargetMachine &machine);

llvm::Expected<std::string> emit(llvm::Module &module,
                                 llvm::TargetMachine &machine,
                                 llvm::CodeGenFileType type);

/// The assembly of the function `name` alone, which is among `names`.
llvm::Expected<std::string> emitListing(llvm::Module &module,
                                        llvm::TargetMachine &machine,
                                        llvm::StringRef name,
                                        llvm::ArrayRef<std::string> names);

} // namespace husk

#endif // HUSK_LIB_TARGET_COMMON_BACKEND_H
