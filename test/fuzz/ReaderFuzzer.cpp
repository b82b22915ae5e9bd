// Feeds libFuzzer's inputs to the readers of tensor files and of programs.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Errors.h"
#include "Files/Store.h"
#include "Files/Version1.h"
#include "husk/Runtime/Executable.h"
#include "husk/Runtime/Program.h"

#include <ATen/ops/empty.h>

using namespace husk::runtime;

/// A file's checksums would keep changed bytes from these readers.
static void readParts(std::string_view bytes) {
  auto attempt = [](auto read) {
    try {
      expectWellFormed(read);
    } catch (const FileError &) {
      return;
    }
  };
  attempt([&] { readManifest(bytes); });
  attempt([&] { translateManifest(bytes, {}); });
  // Loading decodes every instruction, and runs none.
  attempt([&] { Executable loaded(bytes); });
  attempt([&] { Executable loaded(translateCode(bytes)); });
}

/// Whatever is accepted must be readable. Anything else must be a `FileError`.
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer chooses the name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  // A view may repeat its elements any number of times.
  constexpr int64_t kMaxElements = 1 << 16;
  readParts({reinterpret_cast<const char *>(data), size});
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
