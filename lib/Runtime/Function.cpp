// A straight-line list of instructions over registers.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Function.h"
#include "husk/Runtime/Executable.h"

#include <nlohmann/json.hpp>

namespace husk::runtime {

static Action decodeAction(const Encoded &encoded, const CodeMapping &code) {
  const Json &op = encoded.fields.at("op");
  if (op == "husk.op")
    return decodeOperatorCall(encoded);
  if (op == "husk.alloc")
    return decodeAlloc(encoded);
  if (op == "husk.launch")
    return decodeLaunch(encoded, code);
  // Its weight has no layout yet, so packing stops the run before it gets here.
  if (op == "husk.dequant_matmul" || op == "husk.dequant_rows")
    return [](Frame &) { TORCH_CHECK(false, "a product has no kernel"); };
  return decodeScalarOp(encoded);
}

Function::Function(const Json &function, const CodeMapping &code)
    : numRegisters(function.at("registers")),
      numArguments(function.at("arguments")),
      prologue(decode(function.at("prologue"), code)),
      body(decode(function.at("body"), code)),
      results(decodeRegisters(function.at("results"))) {}

Registers Function::decodeRegisters(const Json &list) const {
  auto registers = list.get<Registers>();
  for (uint32_t index : registers)
    TORCH_CHECK(index < numRegisters, "the program has no register ", index);
  return registers;
}

std::vector<Function::Instruction>
Function::decode(const Json &list, const CodeMapping &code) const {
  std::vector<Instruction> instructions;
  for (const Json &fields : list) {
    Encoded encoded{fields, decodeRegisters(fields.at("in")),
                    decodeRegisters(fields.at("out"))};
    instructions.push_back(
        {decodeAction(encoded, code), decodeRegisters(fields.at("free"))});
  }
  return instructions;
}

void Function::run(const std::vector<Instruction> &instructions, Frame &frame) {
  for (const Instruction &instruction : instructions) {
    instruction.action(frame);
    for (uint32_t index : instruction.dying)
      frame[index] = c10::IValue();
  }
}

Frame Function::enter(std::vector<c10::IValue> arguments) const {
  TORCH_CHECK(arguments.size() == numArguments, "the program takes ",
              numArguments, " arguments, but got ", arguments.size());
  Frame frame{std::move(arguments), {}, {}};
  frame.registers.resize(numRegisters);
  run(prologue, frame);
  return frame;
}

std::vector<c10::IValue> Function::finish(Frame frame) const {
  try {
    run(body, frame);
  } catch (const NotApplicable &error) {
    TORCH_CHECK(frame.journal.rollBack(),
                "a guard fails after an effect: ", error.what());
    throw;
  } catch (const std::exception &error) {
    if (!frame.journal.rollBack())
      throw;
    const auto *own = dynamic_cast<const c10::Error *>(&error);
    throw RolledBack(own ? own->what_without_backtrace() : error.what());
  }
  std::vector<c10::IValue> values;
  values.reserve(results.size());
  for (uint32_t index : results)
    values.push_back(frame[index]);
  return values;
}

} // namespace husk::runtime
