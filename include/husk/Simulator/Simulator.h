// Runs PTX on the CPU, and checks what a GPU would let pass.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_SIMULATOR_SIMULATOR_H
#define HUSK_SIMULATOR_SIMULATOR_H

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace husk::simulator {

/// The text is not PTX that the simulator knows, or the kernel is at fault.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Global memory. A kernel is given its address, and may touch no other.
using Buffer = std::span<std::byte>;
using Argument = std::variant<int64_t, double, Buffer>;

struct Launch {
  std::array<uint32_t, 3> grid = {1, 1, 1}, block = {1, 1, 1};
  /// The size of the `.extern .shared` array.
  size_t sharedBytes = 0;
  std::vector<Argument> arguments;
  /// The positions of those that it may read before any `griddepcontrol.wait`.
  std::vector<uint32_t> settled = {};
  /// Decides the order in which blocks and threads run.
  uint64_t seed = 0;
  /// A thread that runs more instructions is taken never to end.
  uint64_t maxSteps = 10'000'000;
};

/// What one instruction of the text did, summed over all threads.
struct Counts {
  size_t line = 0;
  /// With its modifiers, such as "ld.global.v4.b32".
  std::string opcode;
  /// Threads count even where a predicate turns the instruction off.
  uint64_t executed = 0;
  uint64_t globalBytesRead = 0, globalBytesWritten = 0;
  /// The extra passes that a warp's accesses to shared memory would take.
  uint64_t bankConflicts = 0;
};

/// The kernels of one PTX text.
class Module {
public:
  explicit Module(std::string_view ptx);
  ~Module();

  /// Runs a whole grid, and gives the counts of each instruction.
  std::vector<Counts> launch(const std::string &kernel,
                             const Launch &launch) const;

private:
  struct Impl;
  std::unique_ptr<Impl> impl;
};

} // namespace husk::simulator

#endif // HUSK_SIMULATOR_SIMULATOR_H
