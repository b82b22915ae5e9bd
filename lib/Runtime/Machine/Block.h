// A list of instructions, which may hold branches and loops.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_MACHINE_BLOCK_H
#define HUSK_LIB_RUNTIME_MACHINE_BLOCK_H

#include "Machine/Instruction.h"

namespace husk::runtime {

class Block {
public:
  /// Its function has `numRegisters`.
  Block(const std::vector<std::unique_ptr<Encoded>> &list, size_t numRegisters,
        Library &library);

  void run(Frame &frame) const {
    for (const Instruction &instruction : instructions) {
      instruction.action(frame);
      for (uint32_t index : instruction.dying)
        frame[index] = c10::IValue();
    }
  }

private:
  struct Instruction {
    Action action;
    /// The registers that nothing reads afterwards.
    Registers dying;
  };
  std::vector<Instruction> instructions;
};

/// Gives `registers`, once it has found them all to be below `count`.
Registers checkRegisters(Registers registers, size_t count);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_MACHINE_BLOCK_H
