// What a program's instructions refer to by name.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Library.h"

#include <nlohmann/json.hpp>

namespace husk::runtime {

Library::Library(const Json &program, std::string_view image)
    : code(image, program.at("kernels")), program(program) {}

const GPUKernel &Library::getGPUKernel(const std::string &name) const {
  const Json &fields = program.at("gpu_kernels").at(name);
  return GPUKernel::intern({name, fields.at("ptx"), fields.at("capability"),
                            fields.at("threads"), fields.at("shared_bytes")});
}

const Function &Library::getFunction(const char *table,
                                     const std::string &name) {
  auto [entry, isNew] = functions.try_emplace(name);
  if (isNew)
    entry->second =
        std::make_unique<Function>(program.at(table).at(name), *this);
  TORCH_CHECK(entry->second, "the function ", name, " calls itself");
  return *entry->second;
}

} // namespace husk::runtime
