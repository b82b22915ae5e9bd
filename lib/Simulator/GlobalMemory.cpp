// Global memory, and what orders the accesses of different threads to it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "GlobalMemory.h"

#include <algorithm>
#include <utility>

namespace husk::simulator {

void GlobalMemory::add(Buffer buffer, bool isSettled) {
  buffers.push_back(buffer);
  if (isSettled)
    settled.push_back(buffer);
}

std::byte *GlobalMemory::find(uint64_t address, size_t size) const {
  auto getOffset = [&](Buffer buffer) {
    return address - reinterpret_cast<uintptr_t>(buffer.data());
  };
  for (Buffer buffer : buffers)
    if (fits(getOffset(buffer), size, buffer.size()))
      return buffer.data() + getOffset(buffer);

  auto nearest = std::ranges::min_element(buffers, {}, [&](Buffer buffer) {
    uint64_t offset = getOffset(buffer);
    return std::min(-offset,
                    offset - std::min<uint64_t>(offset, buffer.size()));
  });
  if (nearest == buffers.end())
    fail("out of bounds: the launch has no global memory");
  return locate(*nearest, getOffset(*nearest), size, "the nearest buffer");
}

bool GlobalMemory::isSettled(uint64_t address) const {
  return std::ranges::any_of(settled, [&](Buffer buffer) {
    return address - reinterpret_cast<uintptr_t>(buffer.data()) < buffer.size();
  });
}

void GlobalMemory::acquire(uint64_t address, const Event &now) {
  if (!acquires.empty() && acquires.back().first.block != now.block)
    acquires.clear();
  acquires.emplace_back(now, address);
}

bool GlobalMemory::isOrdered(const Event &write, const Event &now) const {
  if (write.precedes(now))
    return true;
  for (const auto &[acquired, address] : acquires)
    if (auto found = releases.find(address);
        acquired.precedes(now) && found != releases.end())
      for (const Event &released : found->second)
        if (write.precedes(released) && released.time < acquired.time)
          return true;
  return false;
}

void GlobalMemory::check(Use use, uint64_t address, size_t size,
                         const Event &now) {
  // An access is aligned, and so lies within one page.
  if (use == Use::Read && !pages.contains(address / kPageBytes))
    return;
  uint64_t checked = 0;
  for (Write &last : std::span(pages[address / kPageBytes])
                         .subspan(address % kPageBytes, size)) {
    bool matters = last.event.time != 0 &&
                   std::exchange(checked, last.event.time) != last.event.time &&
                   (!last.isAtomic || use != Use::Update);
    if (matters && !isOrdered(last.event, now))
      fail("race: thread ", last.event.moment.thread, " of ",
           last.event.block == now.block ? "this" : "another",
           " block writes this global memory, with no ",
           last.event.block == now.block ? "barrier" : "release and acquire",
           " in between");
    if (use != Use::Read)
      last = {now, use == Use::Update};
  }
}

} // namespace husk::simulator
