// Gives the bytes of a file as tensors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILES_SOURCE_H
#define HUSK_LIB_RUNTIME_FILES_SOURCE_H

#include "husk/Runtime/TensorFile.h"

namespace husk::runtime {

class Source {
public:
  Source(const std::filesystem::path &path, Loading loading);
  /// The tensors that it gives go on to use `contents`.
  explicit Source(const at::Tensor &contents)
      : contents(contents), size(contents.numel()) {}
  Source(const Source &) = delete;
  Source &operator=(const Source &) = delete;
  ~Source();

  int64_t getSize() const { return size; }
  /// A contiguous tensor with a storage of its own. Its values start at
  /// `begin`, lie within the file, and are there once `finish` has returned.
  at::Tensor request(int64_t begin, c10::IntArrayRef shape,
                     c10::ScalarType dtype);
  void finish();
  /// Bytes that are needed at once.
  at::Tensor take(int64_t begin, int64_t count);

private:
  struct Piece {
    char *target;
    int64_t begin, count;
  };

  /// Undefined if the file is read.
  at::Tensor contents;
  int64_t size = 0;
  int descriptor = -1;
  std::vector<Piece> pending;
  std::vector<at::Tensor> targets;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILES_SOURCE_H
