// Runs instructions over registers, and undoes a run that fails.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_MACHINE_FUNCTION_H
#define HUSK_LIB_RUNTIME_MACHINE_FUNCTION_H

#include "Machine/Block.h"

#include <mutex>

namespace husk::runtime {

class Function {
public:
  Function(const schema::FunctionT &function, Library &library);

  /// Starts a run, and checks the guards on sizes.
  Frame enter(std::vector<c10::IValue> arguments, RunContext context) const;
  /// Runs the rest.
  std::vector<c10::IValue> finish(Frame frame) const;
  /// Runs all of a function whose caller undoes its effects.
  std::vector<c10::IValue> call(std::vector<c10::IValue> arguments,
                                RunContext context) const;

private:
  size_t numRegisters, numArguments;
  Block prologue, body;
  Registers results;
  mutable std::mutex mutex;
  mutable std::vector<at::Tensor> spareBuffers;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_MACHINE_FUNCTION_H
