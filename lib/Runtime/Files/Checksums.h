// The CRC-32s of a program's tensors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILES_CHECKSUMS_H
#define HUSK_LIB_RUNTIME_FILES_CHECKSUMS_H

#include "husk/Runtime/TensorFile.h"

namespace husk::runtime {

using Checksums = std::map<std::string, uint32_t>;

/// This copies nothing for a plain tensor on the CPU.
inline at::Tensor getValues(const at::Tensor &tensor) {
  return tensor.resolve_conj().resolve_neg().contiguous().cpu();
}

/// `computeChecksum` of each, on all cores.
Checksums computeChecksums(const NamedTensors &tensors);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILES_CHECKSUMS_H
