// Named tensors in a safetensors file.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_RUNTIME_TENSORFILE_H
#define HUSK_RUNTIME_TENSORFILE_H

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace husk::runtime {

/// A file can't be read or written, or does not hold what it should.
struct FileError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using NamedTensors = std::map<std::string, at::Tensor>;

enum class Loading : uint8_t {
  /// Reads all of a file, on all cores, and verifies it. Nothing that happens
  /// to the file afterwards has any effect.
  Read,
  /// Maps it, and verifies all but the values of its weights. The file must
  /// stay as it is. A write to a tensor stays in this process.
  Map
};

/// Keeps what safetensors alone would lose: strides, shared storage, and the
/// conj and neg bits. docs/files.md has the format.
struct TensorFile {
  static TensorFile read(const std::filesystem::path &path,
                         Loading loading = Loading::Read);
  /// The same for a file's contents, which the tensors go on to use.
  static TensorFile parse(const at::Tensor &bytes);
  /// Replaces `path` only once all has been written.
  void write(const std::filesystem::path &path) const;

  NamedTensors tensors;
  std::map<std::string, std::string> metadata;
};

/// The CRC-32 of the elements of `tensor`, in row-major order.
uint32_t computeChecksum(const at::Tensor &tensor);

} // namespace husk::runtime

#endif // HUSK_RUNTIME_TENSORFILE_H
