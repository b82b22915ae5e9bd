// Feeds libFuzzer's inputs to the readers of tensor files and of programs.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Runtime/Program.h"

#include <ATen/ops/empty.h>

using namespace husk::runtime;

/// Whatever is accepted must be readable. Anything else must be a `FileError`.
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chooses the name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  // A view may repeat its elements any number of times.
  constexpr int64_t kMaxElements = 1 << 16;
  at::Tensor bytes = at::empty({static_cast<int64_t>(size)}, at::kByte);
  std::copy_n(data, size, bytes.mutable_data_ptr<uint8_t>());
  try {
    for (const auto &[name, tensor] : TensorFile::parse(bytes).tensors) {
      if (tensor.numel() == 0 || tensor.numel() > kMaxElements)
        continue;
      int64_t last = 0;
      for (int64_t dim = 0; dim < tensor.dim(); ++dim)
        last += (tensor.size(dim) - 1) * tensor.stride(dim);
      const auto *start =
          static_cast<const volatile char *>(tensor.const_data_ptr());
      static_cast<void>(start[0] +
                        start[(last + 1) * tensor.element_size() - 1]);
    }
    ProgramFile::parse(bytes).findDamage();
  } catch (const FileError &) {
    return 0;
  }
  return 0;
}
