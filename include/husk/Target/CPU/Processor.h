// The processor that kernels are generated for.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_TARGET_CPU_PROCESSOR_H
#define HUSK_TARGET_CPU_PROCESSOR_H

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <memory>
#include <vector>

namespace llvm {
class TargetMachine;
} // namespace llvm

namespace husk {

/// Multiplies lanes and adds adjacent products.
struct DotInstruction {
  explicit operator bool() const { return !intrinsic.empty(); }

  /// Empty if there is none.
  llvm::StringRef intrinsic;
  /// Whether it also adds to an accumulator, its first operand.
  bool accumulates = false;
};

/// What the kernel generator needs to know about a processor.
struct VectorUnit {
  /// The 32-bit lanes of a register, and the number of registers.
  int64_t lanes = 4;
  int64_t registers = 16;
  /// Multiplies signed 16-bit lanes, into 32-bit sums.
  DotInstruction wordDot;
  /// Multiplies unsigned by signed bytes: into 32-bit sums if it accumulates,
  /// and otherwise into 16-bit ones.
  DotInstruction byteDot;
  /// Looks each byte up in the 16 bytes of a table that lie beside it. Empty if
  /// there is no such intrinsic.
  llvm::StringRef byteLookup;
  /// Takes a register of words, and gives those that the low bits of a second
  /// one number. Empty if there is no such intrinsic.
  llvm::StringRef wordLookup;
  /// Whether it converts between f16 and f32.
  bool convertsHalves = false;
};

/// `cpu` is LLVM's name for a processor of this machine's architecture, or
/// "native" for this machine's own, with just the features that it has. A
/// processor of another architecture is named as in "aarch64:neoverse-n1".
llvm::Expected<std::unique_ptr<llvm::TargetMachine>>
createTargetMachine(llvm::StringRef cpu);

/// The extensions that code for `machine` may use, as /proc/cpuinfo calls them.
std::vector<std::string> listFeatures(const llvm::TargetMachine &machine);

llvm::Expected<VectorUnit> getVectorUnit(llvm::StringRef cpu);

} // namespace husk

#endif // HUSK_TARGET_CPU_PROCESSOR_H
