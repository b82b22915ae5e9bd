// Keeps the machine code of single kernels between runs of the compiler.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_TARGET_CPU_KERNELCACHE_H
#define HUSK_LIB_TARGET_CPU_KERNELCACHE_H

#include "llvm/ADT/StringRef.h"

#include <optional>
#include <string>

namespace husk {

/// Its entries are like those of the programs that Python keeps in the same
/// folder, so Python removes old ones. Where it can't be used, it has nothing.
class KernelCache {
public:
  /// Without a `folder` it keeps nothing.
  KernelCache(llvm::StringRef folder, llvm::StringRef processor);

  /// The key of what this compiler makes of `text` for the processor.
  std::string identify(llvm::StringRef text) const;
  std::optional<std::string> load(llvm::StringRef key) const;
  void store(llvm::StringRef key, llvm::StringRef content) const;

private:
  std::string folder, salt;
};

} // namespace husk

#endif // HUSK_LIB_TARGET_CPU_KERNELCACHE_H
