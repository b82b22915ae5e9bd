// The hashes by which a file of tensors is verified.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILES_SEAL_H
#define HUSK_LIB_RUNTIME_FILES_SEAL_H

#include "husk/Runtime/TensorFile.h"

namespace husk::runtime {

using Hashes = std::map<std::string, uint64_t>;

/// XXH3, which unlike zlib's CRC-32 keeps up with a write to the page cache.
uint64_t computeHash(std::string_view bytes);

/// Adds the hashes of the tensors' `values`, of their types, and of Husk's
/// own metadata. The length of what it adds does not depend on `values`.
void seal(TensorFile &file, const Hashes &values);
/// Removes that, and throws if it does not hold. A file may have more than it
/// lists. Says whether it had any.
bool unseal(TensorFile &file, bool checksValues);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILES_SEAL_H
