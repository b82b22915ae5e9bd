// What a program's instructions refer to by name.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Library.h"

#include <nlohmann/json.hpp>

#include <fstream>
#include <set>
#include <sys/utsname.h>

namespace husk::runtime {

/// The extensions of this machine's processor, if Linux tells.
static const std::set<std::string> &getFeatures() {
  static const std::set<std::string> features = [] {
    std::ifstream file("/proc/cpuinfo");
    std::string line;
    while (std::getline(file, line) && !line.starts_with("flags") &&
           !line.starts_with("Features")) {
    }
    std::istringstream words(line);
    return std::set<std::string>(std::istream_iterator<std::string>(words), {});
  }();
  return features;
}

static std::string findObstacle(const std::string &architecture,
                                const std::vector<std::string> &features) {
  utsname machine{};
  uname(&machine);
  if (architecture != machine.machine)
    return c10::str("the program's kernels are for ", architecture,
                    ", but this machine is ", machine.machine);
  std::vector<std::string> missing;
  std::ranges::copy_if(features, std::back_inserter(missing), [](auto &name) {
    return !getFeatures().contains(name);
  });
  if (missing.empty() || getFeatures().empty())
    return "";
  return c10::str("the program's kernels need ", c10::Join(", ", missing),
                  ", which this processor lacks; compile it here, or "
                  "with the option 'cpu' for an older processor");
}

Library::Library(const Json &program, std::string_view image)
    : code(image, program.at("kernels")), program(program) {
  if (!image.empty())
    obstacle = findObstacle(program.at("architecture"), program.at("features"));
}

const GPUKernel &Library::getGPUKernel(const std::string &name) const {
  const Json &fields = program.at("gpu_kernels").at(name);
  return GPUKernel::intern({name, fields.at("ptx"), fields.at("capability"),
                            fields.at("threads"), fields.at("shared_bytes"),
                            fields.value("awaits", false)});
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
