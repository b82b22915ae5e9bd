// What all sessions of a saved program share.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_API_MODEL_H
#define HUSK_LIB_RUNTIME_API_MODEL_H

#include "Files/Entry.h"

namespace husk::runtime {

struct Model {
  Model(ProgramFile file, const schema::ManifestT &manifest);

  const Entry &find(const std::string &name) const;
  /// Puts the weights where `inputs` are, unless they are there.
  c10::Device place(const std::vector<at::Tensor> &inputs, Driver *driver);

  ProgramFile file;
  bool isForGPU;
  Store store;
  std::vector<Entry> entries;
  /// Of tokens in the state. It is 0 if no entry point appends any.
  int64_t sequences = 0;
  /// The slot with their lengths, if lowering one forgets the last tokens.
  std::optional<size_t> lengths;
  /// The slots with sequences in their first dimension and tokens in the third.
  std::vector<size_t> histories;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_API_MODEL_H
