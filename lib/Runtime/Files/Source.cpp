// Gives the bytes of a file as tensors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Source.h"
#include "Devices/Parallel.h"
#include "Files/Disk.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/error.h>

#include <atomic>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace husk::runtime {

/// A huge page, and what a thread reads at a time.
static constexpr int64_t kPiece = 2 << 20;

static void check(bool succeeded) {
  if (!succeeded)
    throw FileError("can't be read: " + c10::utils::str_error(errno));
}

static at::Tensor map(int descriptor, int64_t size) {
  void *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
  check(memory != MAP_FAILED);
  madvise(memory, size, MADV_HUGEPAGE); // Only a hint, which may fail.
  return at::from_blob(
      memory, {size}, [size](void *start) { munmap(start, size); }, at::kByte);
}

Source::Source(const std::filesystem::path &path, Loading loading)
    : descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  check(descriptor >= 0);
  auto closer = c10::make_scope_exit([&] { close(descriptor); });
  struct stat status{};
  check(fstat(descriptor, &status) == 0);
  if (!S_ISREG(status.st_mode))
    throw FileError("is not a regular file");
  size = status.st_size;
  if (loading == Loading::Map && size > 0)
    contents = map(descriptor, size);
  closer.release();
}

Source::~Source() {
  if (descriptor >= 0)
    close(descriptor);
}

/// Huge pages take fewer faults to fill, and kernels read them faster.
static void preferHugePages(char *start, int64_t count) {
  auto skipped =
      static_cast<int64_t>(-reinterpret_cast<uintptr_t>(start) % kPiece);
  if (int64_t pages = (count - skipped) / kPiece; pages > 0)
    madvise(start + skipped, pages * kPiece, MADV_HUGEPAGE);
}

at::Tensor Source::request(int64_t begin, c10::IntArrayRef shape,
                           c10::ScalarType dtype) {
  char *start = contents.defined()
                    ? const_cast<char *>(getBytes(contents).data()) + begin
                    : nullptr;
  if (start && c10::multiply_integers(shape) &&
      reinterpret_cast<uintptr_t>(start) % c10::elementSize(dtype) == 0)
    // With a closure for a deleter it would pass for another library's memory.
    return at::for_blob(start, shape)
        .options(dtype)
        .context(new at::Tensor(contents),
                 [](void *owner) { delete static_cast<at::Tensor *>(owner); })
        .make_tensor();

  at::Tensor tensor = at::detail::empty_cpu(shape, dtype);
  auto *target = static_cast<char *>(tensor.mutable_data_ptr());
  auto count = static_cast<int64_t>(tensor.nbytes());
  if (start) {
    std::copy_n(start, count, target);
    return tensor;
  }
  preferHugePages(target, count);
  for (int64_t done = 0; done < count; done += kPiece)
    pending.push_back(
        {target + done, begin + done, std::min(kPiece, count - done)});
  return targets.emplace_back(tensor);
}

void Source::finish() {
  constexpr int kHasEnded = -1;
  std::atomic<int> failure = 0;
  parallelFor(std::ssize(pending), 1, [&](int64_t first, int64_t last) {
    for (Piece piece : c10::ArrayRef(pending).slice(first, last - first)) {
      while (piece.count > 0 && !failure) {
        ssize_t count =
            pread(descriptor, piece.target, piece.count, piece.begin);
        if (count > 0)
          piece = {piece.target + count, piece.begin + count,
                   piece.count - count};
        else if (count == 0 || errno != EINTR)
          failure = count ? errno : kHasEnded;
      }
    }
  });
  pending.clear();
  targets.clear();
  if (failure == kHasEnded)
    throw FileError("was truncated while it was read");
  errno = failure;
  check(!failure);
}

at::Tensor Source::take(int64_t begin, int64_t count) {
  at::Tensor bytes = request(begin, {count}, at::kByte);
  finish();
  return bytes;
}

} // namespace husk::runtime
