// Reads a .husk file of version 1, whose manifest and code are JSON.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILES_VERSION1_H
#define HUSK_LIB_RUNTIME_FILES_VERSION1_H

#include "husk/Runtime/TensorFile.h"
#include "husk/Schema/Manifest.h"

#include <nlohmann/json_fwd.hpp>

namespace husk::runtime {

/// Gives the manifest, with the checksums that `text` has, and the types of the
/// `tensors` that match what it says of them.
schema::ManifestT translateManifest(std::string_view text,
                                    const NamedTensors &tensors);

/// Gives the bytes of the schema's `Executable`.
std::string translateCode(std::string_view code);

/// From MLIR's name.
schema::DType translateDtype(const std::string &name);
void translateType(const nlohmann::json &old, schema::TensorTypeT &type);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILES_VERSION1_H
