// Stores what safetensors does not know about a tensor, as flags.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILES_FLAGS_H
#define HUSK_LIB_RUNTIME_FILES_FLAGS_H

#include "husk/Runtime/TensorFile.h"

namespace husk::runtime {

/// Gives tensors of which only the values matter. `forOthers` also gives an
/// entry to each that shows a part of a shared storage, so that any reader sees
/// it.
TensorFile addFlags(const TensorFile &file, bool forOthers);
/// The reverse. If the file `mayBeEdited`, an entry that differs from the view
/// that it is a copy of stands alone.
void applyFlags(TensorFile &file, bool mayBeEdited);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILES_FLAGS_H
