// Replaces files atomically.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILES_DISK_H
#define HUSK_LIB_RUNTIME_FILES_DISK_H

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <string_view>

namespace husk::runtime {

/// A new file that takes the place of `path` on `commit`. Until then it has no
/// name, where the file system allows, so not even a kill leaves a trace of it.
class Replacement {
public:
  explicit Replacement(const std::filesystem::path &path);
  Replacement(const Replacement &) = delete;
  Replacement &operator=(const Replacement &) = delete;
  ~Replacement();

  void append(std::string_view bytes);
  /// Goes back, so that `append` overwrites.
  void rewind();
  void commit();

private:
  void check(bool succeeded) const;

  std::filesystem::path path, temporary;
  int descriptor = -1;
  bool isNamed = false;
};

/// The memory of a contiguous tensor on the CPU.
inline std::string_view getBytes(const at::Tensor &tensor) {
  return {static_cast<const char *>(tensor.const_data_ptr()), tensor.nbytes()};
}

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILES_DISK_H
