// The threads of one block, and how they take turns.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_SIMULATOR_BLOCK_H
#define HUSK_LIB_SIMULATOR_BLOCK_H

#include "GlobalMemory.h"
#include "Numbers.h"

#include <deque>
#include <functional>
#include <random>

namespace husk::simulator {

inline constexpr uint32_t kWarpSize = Moment::kWarpSize;

class Block;
struct Thread;
/// Constants and special registers are registers too, filled in at the start.
using Register = uint32_t;
using Action = std::function<void(Thread &)>;
/// The threads of a warp by lane, and null for those that take no part.
using Lanes = std::array<Thread *, kWarpSize>;

struct Instruction {
  /// What a thread does alone; or else, once the lanes in `mask` have all come
  /// this far, what they do together.
  Action action;
  std::function<void(const Lanes &)> together;
  Register mask = 0;

  std::optional<Register> predicate;
  bool isNegated = false;
  /// If not 0, the bytes that a thread may access in shared memory.
  size_t sharedSize = 0;
};

struct Kernel {
  std::vector<Instruction> instructions;
  /// What the registers hold at the start, and those that differ by thread.
  std::vector<Bits> registers;
  std::vector<std::pair<Register, std::function<Bits(const Thread &)>>>
      specials;
  size_t sharedBytes = 0, localBytes = 0;
  /// Whether it has a `griddepcontrol.wait`, and a fence.
  bool awaits = false, hasFence = false;
};

struct Thread {
  enum class State : uint8_t { Running, AtWarpOp, AtBarrier, Done };
  struct Copy {
    uint64_t destination = 0;
    std::array<std::byte, 16> data{};
    size_t size = 0;
  };

  Bits &operator[](Register number) { return registers[number]; }
  uint32_t getLane() const { return now.thread % kWarpSize; }
  Counts &getCounts() const;
  /// Checks and counts an access to global memory.
  std::byte *accessGlobal(GlobalMemory::Use use, uint64_t address, size_t size);
  Event getEvent() const;

  Block *block = nullptr;
  Moment now;
  State state = State::Running;
  /// The instruction that is running, and the one that will.
  size_t current = 0, next = 0;
  uint64_t steps = 0;
  /// Which barrier it waits at.
  Bits barrier = 0;
  std::vector<Bits> registers;
  std::vector<std::byte> local;
  /// The groups of asynchronous copies, oldest first. The last is still open.
  std::deque<std::vector<Copy>> copies{1};
  /// The same for `wgmma`: the pieces of shared memory that each still reads.
  std::deque<std::vector<std::pair<uint64_t, size_t>>> products{1};
  bool hasAwaited = false, hasFenced = false;
  /// For each instruction, where each run of it has accessed shared memory.
  std::map<size_t, std::vector<int64_t>> sharedOffsets;
};

/// What the blocks of a launch have in common.
struct Grid {
  const Kernel &kernel;
  const Launch &launch;
  GlobalMemory global;
  Buffer parameters;
  std::vector<Counts> counts;
  std::mt19937_64 random;
};

/// Each thread runs alone until it must wait, in a random order.
class Block {
public:
  Block(Grid &grid, std::array<uint32_t, 3> index);

  void run();

  Grid &grid;
  const std::array<uint32_t, 3> index;
  SharedMemory shared;

private:
  void advance(Thread &thread);
  bool releaseLanes(Thread &thread);
  bool releaseBarrier();
  void countBankConflicts();
  [[noreturn]] void blame(const Thread &thread, std::string_view problem) const;

  std::vector<Thread> threads;
};

inline Counts &Thread::getCounts() const { return block->grid.counts[current]; }

} // namespace husk::simulator

#endif // HUSK_LIB_SIMULATOR_BLOCK_H
