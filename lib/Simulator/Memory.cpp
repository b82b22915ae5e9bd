// The memories of a launch, which check every access.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Memory.h"

#include <algorithm>

namespace husk::simulator {

bool fits(uint64_t offset, size_t size, size_t capacity) {
  return offset <= capacity && size <= capacity - offset;
}

std::byte *locate(Buffer memory, uint64_t offset, size_t size,
                  const char *name) {
  if (!fits(offset, size, memory.size()))
    fail("out of bounds: ", size, " bytes at ", static_cast<int64_t>(offset),
         " in ", name, ", which has ", memory.size());
  return memory.data() + offset;
}

std::byte *SharedMemory::access(Access kind, uint64_t offset, size_t size,
                                const Moment &now) {
  std::byte *data = locate(bytes, offset, size, "shared memory");
  for (uint64_t byte = offset; byte < offset + size; ++byte) {
    History &history = histories[byte];
    auto check = [&](const Moment &earlier, const char *verb) {
      if (earlier.racesWith(now))
        fail("race: thread ", earlier.thread, " ", verb, " shared byte ", byte,
             ", with no barrier in between");
    };
    if (history.isInFlight)
      fail("missing wait: thread ", history.writer.thread,
           " is still copying to shared byte ", byte);
    if (kind != Access::Write && history.writer.thread == Moment::kNobody)
      fail("shared byte ", byte,
           " is read before any write, perhaps for lack of a barrier");
    if (kind != Access::Update || !history.isAtomic)
      check(history.writer, "writes");

    auto &[last, other, foreign] = history.readers;
    if (kind == Access::Read) {
      if (last.thread / Moment::kWarpSize != now.thread / Moment::kWarpSize)
        foreign = last;
      if (last.thread != now.thread)
        other = last;
      last = now;
      continue;
    }
    if (history.longReads)
      fail("missing wait: a wgmma is still reading shared byte ", byte);
    for (const Moment &reader : history.readers)
      check(reader, "reads");
    history.writer = now;
    history.isAtomic = kind == Access::Update;
  }
  return data;
}

std::byte *SharedMemory::read(uint64_t offset, size_t size, const Moment &now) {
  return access(Access::Read, offset, size, now);
}

std::byte *SharedMemory::write(uint64_t offset, size_t size,
                               const Moment &now) {
  return access(Access::Write, offset, size, now);
}

std::byte *SharedMemory::update(uint64_t offset, size_t size,
                                const Moment &now) {
  return access(Access::Update, offset, size, now);
}

void SharedMemory::startCopy(uint64_t offset, size_t size, const Moment &now) {
  write(offset, size, now);
  for (History &history : std::span(histories).subspan(offset, size))
    history.isInFlight = true;
}

std::byte *SharedMemory::finishCopy(uint64_t offset, size_t size,
                                    const Moment &now) {
  for (History &history : std::span(histories).subspan(offset, size))
    history.isInFlight = false;
  return write(offset, size, now);
}

std::byte *SharedMemory::startLongRead(uint64_t offset, size_t size,
                                       const Moment &now) {
  std::byte *data = read(offset, size, now);
  for (History &history : std::span(histories).subspan(offset, size))
    ++history.longReads;
  return data;
}

void SharedMemory::endLongRead(uint64_t offset, size_t size,
                               const Moment &now) {
  read(offset, size, now);
  for (History &history : std::span(histories).subspan(offset, size))
    --history.longReads;
}

uint64_t countBankConflicts(std::span<const int64_t> offsets, size_t size) {
  constexpr size_t kBanks = 32, kBankBytes = 4;
  // One pass serves as many lanes as fill the banks once.
  size_t words = std::max<size_t>(size / kBankBytes, 1), lanes = kBanks / words;
  uint64_t conflicts = 0;
  for (size_t first = 0; first < offsets.size(); first += lanes) {
    std::vector<size_t> touched;
    for (int64_t offset :
         offsets.subspan(first, std::min(lanes, offsets.size() - first)))
      for (size_t word = 0; offset >= 0 && word < words; ++word)
        touched.push_back(offset / kBankBytes + word);
    // Lanes that want the same word share one read of it.
    std::ranges::sort(touched);
    touched.erase(std::unique(touched.begin(), touched.end()), touched.end());
    std::array<uint64_t, kBanks> depths{};
    for (size_t word : touched)
      ++depths[word % kBanks];
    conflicts += std::max<uint64_t>(std::ranges::max(depths), 1) - 1;
  }
  return conflicts;
}

} // namespace husk::simulator
