// The checksums of tensors, and of a file of them.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILE_CHECKSUMS_H
#define HUSK_LIB_RUNTIME_FILE_CHECKSUMS_H

#include "husk/Runtime/TensorFile.h"

namespace husk::runtime {

using Checksums = std::map<std::string, uint32_t>;

/// This copies nothing for a plain tensor on the CPU.
inline at::Tensor getValues(const at::Tensor &tensor) {
  return tensor.resolve_conj().resolve_neg().contiguous().cpu();
}

uint32_t computeChecksum(std::string_view bytes);
/// `computeChecksum` of each, on all cores.
Checksums computeChecksums(const NamedTensors &tensors);

/// Adds the checksums of the tensors' `values`, of their types, and of Husk's
/// own metadata. The length of what it adds does not depend on `values`.
void seal(TensorFile &file, const Checksums &values);
/// Removes that, and throws if it does not hold. A file may have more than it
/// lists. Says whether it had any.
bool unseal(TensorFile &file, bool checksValues);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILE_CHECKSUMS_H
