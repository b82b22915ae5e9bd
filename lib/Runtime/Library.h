// What a program's instructions refer to by name.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_LIBRARY_H
#define HUSK_LIB_RUNTIME_LIBRARY_H

#include "Function.h"
#include "Kernels.h"

#include <mutex>

namespace husk::runtime {

/// Whether a function of kernels agrees with its unfused counterpart, on each
/// device where that is known.
struct Verdicts {
  std::mutex mutex;
  std::unordered_map<c10::Device, bool> agrees;
};

/// Decodes each part when an instruction first asks for it. That all happens
/// while the program is loaded, and `program` must live only as long.
class Library {
public:
  Library(const Json &program, std::string_view image);

  const GPUKernel &getGPUKernel(const std::string &name) const;
  /// `table` is "functions" or "recipes".
  const Function &getFunction(const char *table, const std::string &name);
  Verdicts &getVerdicts(const Function &callee, const Function *unfused) {
    return verdicts[{&callee, unfused}];
  }

  const CodeMapping code;
  /// Why this processor can't run that code, if it can't.
  std::string obstacle;

private:
  const Json &program;
  /// Null while it is being decoded.
  std::map<std::string, std::unique_ptr<Function>> functions;
  std::map<std::pair<const Function *, const Function *>, Verdicts> verdicts;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_LIBRARY_H
