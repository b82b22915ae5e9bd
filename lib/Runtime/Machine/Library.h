// What a program's instructions refer to by name.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_MACHINE_LIBRARY_H
#define HUSK_LIB_RUNTIME_MACHINE_LIBRARY_H

#include "Devices/Kernels.h"
#include "Machine/Function.h"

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
  explicit Library(const schema::ExecutableT &program);

  const GPUKernel &getGPUKernel(const std::string &name) const;
  const schema::FunctionT &getEncoded(const std::string &name) const;
  const Function &getFunction(const std::string &name);
  Verdicts &getVerdicts(const Function &callee, const Function *unfused) {
    return verdicts[{&callee, unfused}];
  }

  const CodeMapping code;
  /// Why this processor can't run that code, if it can't.
  std::string obstacle;

private:
  const schema::ExecutableT &program;
  std::map<std::string_view, const schema::FunctionT *> encoded;
  /// Null while it is being decoded.
  std::map<std::string, std::unique_ptr<Function>> functions;
  std::map<std::pair<const Function *, const Function *>, Verdicts> verdicts;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_MACHINE_LIBRARY_H
