// A straight-line list of instructions over registers.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Function.h"
#include "Library.h"
#include "husk/Runtime/Executable.h"

#include <nlohmann/json.hpp>

namespace husk::runtime {

static Action decodeAction(const Encoded &encoded, Library &library) {
  const Json &op = encoded.fields.at("op");
  if (op == "husk.op")
    return decodeOperatorCall(encoded);
  if (op == "husk.alloc")
    return decodeAlloc(encoded);
  if (op == "husk.map_launch")
    return decodeMapLaunch(encoded, library.code);
  if (op == "husk.gpu_launch")
    return decodeGPULaunch(encoded, library);
  if (op == "husk.checked_call")
    return decodeCheckedCall(encoded, library);
  // Its weight has no layout yet, so packing stops the run before it gets here.
  if (op == "husk.dequant_matmul" || op == "husk.dequant_rows" ||
      op == "husk.map")
    return [](Frame &) { TORCH_CHECK(false, "a fused op has no kernel"); };
  return decodeScalarOp(encoded);
}

Function::Function(const Json &function, Library &library)
    : numRegisters(function.at("registers")),
      numArguments(function.at("arguments")),
      prologue(decode(function.at("prologue"), library)),
      body(decode(function.at("body"), library)),
      results(decodeRegisters(function.at("results"))) {}

Registers Function::decodeRegisters(const Json &list) const {
  auto registers = list.get<Registers>();
  for (uint32_t index : registers)
    TORCH_CHECK(index < numRegisters, "the program has no register ", index);
  return registers;
}

std::vector<Function::Instruction> Function::decode(const Json &list,
                                                    Library &library) const {
  std::vector<Instruction> instructions;
  std::vector<Encoded> launches;
  Registers dying;
  for (const Json &fields : list) {
    Encoded encoded{fields, decodeRegisters(fields.at("in")),
                    decodeRegisters(fields.at("out"))};
    std::ranges::copy(decodeRegisters(fields.at("free")),
                      std::back_inserter(dying));
    if (fields.at("op") != "husk.launch") {
      instructions.push_back(
          {decodeAction(encoded, library), std::exchange(dying, {})});
      continue;
    }
    launches.push_back(encoded);
    if (!fields.at("with_next").get<bool>())
      instructions.push_back(
          {decodeLaunches(std::exchange(launches, {}), library.code),
           std::exchange(dying, {})});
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

Frame Function::enter(std::vector<c10::IValue> arguments,
                      Setting setting) const {
  TORCH_CHECK(arguments.size() == numArguments, "the program takes ",
              numArguments, " arguments, but got ", arguments.size());
  Frame frame{std::move(arguments), {}, {}, setting, {}};
  frame.registers.resize(numRegisters);
  run(prologue, frame);
  return frame;
}

c10::IValue Function::call(std::vector<c10::IValue> arguments,
                           Setting setting) const {
  Frame frame = enter(std::move(arguments), setting);
  run(body, frame);
  return std::move(frame[results.at(0)]);
}

std::vector<c10::IValue> Function::finish(Frame frame) const {
  // A run that finds another thread using the buffers makes its own.
  auto swapBuffers = [&] {
    std::scoped_lock lock(mutex);
    std::swap(frame.buffers, spareBuffers);
  };
  swapBuffers();
  try {
    run(body, frame);
  } catch (const NotApplicable &error) {
    TORCH_CHECK(frame.journal.rollBack(),
                "a guard fails after an effect: ", error.what());
    throw;
  } catch (const DeviceError &) {
    // Eager would not fail like this, so it is not asked to try.
    frame.journal.rollBack();
    throw;
  } catch (const std::exception &error) {
    if (!frame.journal.rollBack())
      throw;
    const auto *own = dynamic_cast<const c10::Error *>(&error);
    throw RolledBack(own ? own->what_without_backtrace() : error.what());
  }
  swapBuffers();
  std::vector<c10::IValue> values;
  values.reserve(results.size());
  for (uint32_t index : results)
    values.push_back(frame[index]);
  return values;
}

} // namespace husk::runtime
