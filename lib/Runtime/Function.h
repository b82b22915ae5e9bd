// A straight-line list of instructions over registers.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FUNCTION_H
#define HUSK_LIB_RUNTIME_FUNCTION_H

#include "Instruction.h"

#include <mutex>

namespace husk::runtime {

class Function {
public:
  Function(const Json &function, Library &library);

  /// Starts a run, and checks the guards on sizes.
  Frame enter(std::vector<c10::IValue> arguments, Setting setting) const;
  /// Runs the rest.
  std::vector<c10::IValue> finish(Frame frame) const;
  /// Runs all of a function that has one result, and no effect to undo.
  c10::IValue call(std::vector<c10::IValue> arguments, Setting setting) const;

  /// Reads a list of this function's registers.
  Registers decodeRegisters(const Json &list) const;

private:
  struct Instruction {
    Action action;
    /// The registers that nothing reads afterwards.
    Registers dying;
  };
  std::vector<Instruction> decode(const Json &list, Library &library) const;
  static void run(const std::vector<Instruction> &instructions, Frame &frame);

  size_t numRegisters, numArguments;
  std::vector<Instruction> prologue, body;
  Registers results;
  mutable std::mutex mutex;
  mutable std::vector<at::Tensor> spareBuffers;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FUNCTION_H
