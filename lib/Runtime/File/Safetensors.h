// The safetensors container as its specification has it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILE_SAFETENSORS_H
#define HUSK_LIB_RUNTIME_FILE_SAFETENSORS_H

#include "husk/Runtime/TensorFile.h"

#include <nlohmann/json_fwd.hpp>

namespace husk::runtime {

/// Whether the container has a name for `dtype`.
bool isStorable(c10::ScalarType dtype);

/// Each tensor that it gives is contiguous, and has a storage of its own.
TensorFile parseSafetensors(const at::Tensor &bytes);
/// Writes the values of the tensors, and nothing else about them.
void writeSafetensors(const TensorFile &file,
                      const std::filesystem::path &path);

/// Refuses deep nesting, which would overflow the stack.
nlohmann::json parseJson(std::string_view text);
/// Sizes or strides. None is negative, and their product does not overflow.
std::vector<int64_t> parseSizes(const nlohmann::json &list);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILE_SAFETENSORS_H
