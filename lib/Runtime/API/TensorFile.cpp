// Named tensors in a safetensors file.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Errors.h"
#include "Files/Flags.h"
#include "Files/Safetensors.h"
#include "Files/Seal.h"
#include "Machine/Journal.h"

#include <c10/core/InferenceMode.h>

namespace husk::runtime {

static TensorFile load(Source &source, bool checksValues) {
  return expectWellFormed([&] {
    c10::InferenceMode normalTensors(false);
    TensorFile file = parseSafetensors(source);
    applyFlags(file, /*mayBeEdited=*/!unseal(file, checksValues));
    return file;
  });
}

TensorFile TensorFile::parse(const at::Tensor &bytes) {
  Source source(bytes);
  return load(source, /*checksValues=*/true);
}

TensorFile TensorFile::read(const std::filesystem::path &path,
                            Loading loading) {
  return blameFile(path, [&] {
    Source source(path, loading);
    return load(source, loading == Loading::Read);
  });
}

void TensorFile::write(const std::filesystem::path &path) const {
  blameFile(path, [&] {
    auto noAutograd = belowAutograd();
    writeSafetensors(addFlags(*this, /*forOthers=*/true), path, /*seals=*/true);
  });
}

} // namespace husk::runtime
