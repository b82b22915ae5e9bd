// The safetensors container as its specification has it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILES_SAFETENSORS_H
#define HUSK_LIB_RUNTIME_FILES_SAFETENSORS_H

#include "Files/Source.h"

#include <nlohmann/json_fwd.hpp>

namespace husk::runtime {

/// Whether the container has a name for `dtype`.
bool isStorable(c10::ScalarType dtype);
/// That name, or nothing.
std::string getContainerName(c10::ScalarType dtype);

/// The header, and where the values of the tensors start.
std::pair<nlohmann::json, int64_t> parseHeader(Source &source);
/// Each tensor that it gives is contiguous, and has a storage of its own.
TensorFile parseSafetensors(Source &source);
/// Writes the values of the tensors and, if it `seals`, checksums.
void writeSafetensors(TensorFile file, const std::filesystem::path &path,
                      bool seals);

/// Refuses deep nesting, which would overflow the stack.
nlohmann::json parseJson(std::string_view text);
/// Sizes or strides. None is negative, and their product does not overflow.
std::vector<int64_t> parseSizes(const nlohmann::json &list);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILES_SAFETENSORS_H
