// Global memory, and what orders the accesses of different threads to it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_SIMULATOR_GLOBALMEMORY_H
#define HUSK_LIB_SIMULATOR_GLOBALMEMORY_H

#include "Memory.h"

#include <unordered_map>

namespace husk::simulator {

/// A moment of a thread of some block. `time` counts the launch's events.
struct Event {
  Moment moment;
  uint32_t block = 0;
  uint64_t time = 0;

  /// Whether the block's own barriers put this before `later`.
  bool precedes(const Event &later) const {
    return block == later.block && time <= later.time &&
           !moment.racesWith(later.moment);
  }
};

/// The buffers of a launch. Their addresses are those of the host. It keeps the
/// last write to each byte. An access must come after that through a barrier,
/// or from another block through a release and an acquire at one word.
class GlobalMemory {
public:
  enum class Use : uint8_t { Read, Write, Update };

  /// A buffer is settled if no earlier kernel may still be writing to it.
  void add(Buffer buffer, bool isSettled);
  std::byte *find(uint64_t address, size_t size) const;
  bool isSettled(uint64_t address) const;

  Event getEvent(uint32_t block, const Moment &moment) {
    return {moment, block, ++time};
  }
  void check(Use use, uint64_t address, size_t size, const Event &now);
  void release(uint64_t address, const Event &now) {
    releases[address].push_back(now);
  }
  void acquire(uint64_t address, const Event &now);

private:
  struct Write {
    Event event;
    bool isAtomic = false;
  };
  static constexpr size_t kPageBytes = 256;
  bool isOrdered(const Event &write, const Event &now) const;

  std::vector<Buffer> buffers, settled;
  std::unordered_map<uint64_t, std::array<Write, kPageBytes>> pages;
  std::unordered_map<uint64_t, std::vector<Event>> releases;
  /// Those of the block that is running, with the words that they were at.
  std::vector<std::pair<Event, uint64_t>> acquires;
  uint64_t time = 0;
};

} // namespace husk::simulator

#endif // HUSK_LIB_SIMULATOR_GLOBALMEMORY_H
