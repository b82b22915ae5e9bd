// Allocates the memory of packed weights.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/WeightMemory.h"
#include "husk/Support/PackedLayout.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include <mutex>
#include <sys/mman.h>
#include <unistd.h>

namespace husk::runtime {

/// Addresses are reserved in pieces of this size, and cost nothing until used.
static constexpr int64_t kReservation = 256 << 20;
/// Rounding a weight of fewer pages up to whole ones would waste too much.
static constexpr int64_t kMinPages = 16;

/// The next `size` bytes, which are whole pages, or null. Each piece is
/// unmapped on its own, so there is nothing else to keep track of.
static char *takePages(int64_t size) {
  static std::mutex mutex;
  static char *next = nullptr, *end = nullptr;
  std::scoped_lock lock(mutex);
  if (end - next < size) {
    int64_t reserved = std::max(size, kReservation);
    void *memory = mmap(nullptr, reserved, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
      return nullptr;
    madvise(memory, reserved, MADV_HUGEPAGE); // Only a hint, which may fail.
    if (next != end)
      munmap(next, end - next);
    next = static_cast<char *>(memory);
    end = next + reserved;
  }
  return std::exchange(next, next + size);
}

at::Tensor allocateWeight(int64_t size) {
  static const int64_t pageSize = sysconf(_SC_PAGESIZE);
  int64_t rounded = ceilDiv(size, pageSize) * pageSize;
  char *memory = size < kMinPages * pageSize ? nullptr : takePages(rounded);
  if (!memory)
    return at::detail::empty_cpu({size}, at::kByte);
  return at::from_blob(
      memory, {size}, [rounded](void *start) { munmap(start, rounded); },
      at::kByte);
}

} // namespace husk::runtime
