// The memories of a launch, which check every access.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_SIMULATOR_MEMORY_H
#define HUSK_LIB_SIMULATOR_MEMORY_H

#include "Syntax.h"

namespace husk::simulator {

bool fits(uint64_t offset, size_t size, size_t capacity);

/// `size` bytes from `offset` in `memory`, which is called `name`.
std::byte *locate(Buffer memory, uint64_t offset, size_t size,
                  const char *name);

/// A thread, and the barriers of its block and of its warp that it has passed.
struct Moment {
  static constexpr uint32_t kNobody = ~0U, kWarpSize = 32;
  uint32_t thread = kNobody, blockBarriers = 0, warpBarriers = 0;

  /// Whether nothing puts this before `now`, a moment of another thread.
  bool racesWith(const Moment &now) const {
    bool isSameWarp = thread / kWarpSize == now.thread / kWarpSize;
    return thread != kNobody && thread != now.thread &&
           blockBarriers == now.blockBarriers &&
           (!isSameWarp || warpBarriers >= now.warpBarriers);
  }
};

/// Keeps who has touched each byte since the last barrier, so that it finds a
/// race in whatever order the threads happen to run.
class SharedMemory {
public:
  explicit SharedMemory(size_t size) : bytes(size), histories(size) {}

  std::byte *read(uint64_t offset, size_t size, const Moment &now);
  std::byte *write(uint64_t offset, size_t size, const Moment &now);
  /// Atomic operations do not race with each other.
  std::byte *update(uint64_t offset, size_t size, const Moment &now);
  /// An asynchronous copy may land at any time until `finishCopy`.
  void startCopy(uint64_t offset, size_t size, const Moment &now);
  std::byte *finishCopy(uint64_t offset, size_t size, const Moment &now);
  /// Nobody may write in between.
  std::byte *startLongRead(uint64_t offset, size_t size, const Moment &now);
  void endLongRead(uint64_t offset, size_t size, const Moment &now);

private:
  struct History {
    Moment writer;
    /// The last reader, the last other than it, and the last of another warp.
    /// Whatever races with any reader races with one of these.
    std::array<Moment, 3> readers;
    uint16_t longReads = 0;
    bool isInFlight = false, isAtomic = false;
  };
  enum class Access : uint8_t { Read, Write, Update };
  std::byte *access(Access kind, uint64_t offset, size_t size,
                    const Moment &now);

  std::vector<std::byte> bytes;
  std::vector<History> histories;
};

/// The extra passes for one access by a warp: of `size` bytes at each of
/// `offsets`, which has a negative one for a lane that takes no part.
uint64_t countBankConflicts(std::span<const int64_t> offsets, size_t size);

} // namespace husk::simulator

#endif // HUSK_LIB_SIMULATOR_MEMORY_H
