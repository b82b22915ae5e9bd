// Runs instructions over registers, and undoes a run that fails.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Machine/Function.h"
#include "husk/Runtime/Executable.h"

namespace husk::runtime {

Function::Function(const schema::FunctionT &function, Library &library)
    : numRegisters(function.registers), numArguments(function.arguments),
      prologue(function.prologue, numRegisters, library),
      body(function.body, numRegisters, library),
      results(checkRegisters(function.results, numRegisters)) {}

Frame Function::enter(std::vector<c10::IValue> arguments,
                      RunContext context) const {
  TORCH_CHECK(arguments.size() == numArguments, "the program takes ",
              numArguments, " arguments, but got ", arguments.size());
  Frame frame{std::move(arguments), {}, {}, context, {}, {}};
  frame.registers.resize(numRegisters);
  prologue.run(frame);
  return frame;
}

static std::vector<c10::IValue> collect(Frame &frame,
                                        const Registers &results) {
  std::vector<c10::IValue> values;
  values.reserve(results.size());
  for (uint32_t index : results)
    values.push_back(frame[index]);
  return values;
}

std::vector<c10::IValue> Function::call(std::vector<c10::IValue> arguments,
                                        RunContext context) const {
  Frame frame = enter(std::move(arguments), context);
  body.run(frame);
  return collect(frame, results);
}

std::vector<c10::IValue> Function::finish(Frame frame) const {
  // A run that finds another thread using the buffers makes its own.
  auto swapBuffers = [&] {
    std::scoped_lock lock(mutex);
    std::swap(frame.buffers, spareBuffers);
  };
  swapBuffers();
  try {
    body.run(frame);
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
  return collect(frame, results);
}

} // namespace husk::runtime
