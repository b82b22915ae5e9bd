// What a program's instructions refer to by name.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Machine/Library.h"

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

static std::map<std::string, size_t>
listKernels(const schema::ExecutableT &program) {
  std::map<std::string, size_t> starts;
  for (const auto &kernel : program.kernels)
    starts[kernel->name] = kernel->start;
  return starts;
}

Library::Library(const schema::ExecutableT &program)
    : code(program.image, listKernels(program)), program(program) {
  if (!program.image.empty())
    obstacle = findObstacle(program.architecture, program.features);
  for (const auto &function : program.functions)
    encoded[function->name] = function.get();
}

const GPUKernel &Library::getGPUKernel(const std::string &name) const {
  for (const auto &own : program.gpu_kernels)
    if (own->name == name)
      return GPUKernel::intern(
          {name, own->ptx, static_cast<int>(own->capability), own->threads,
           own->shared_bytes, own->awaits, own->is_specific});
  TORCH_CHECK(false, "the program has no kernel ", name);
}

const schema::FunctionT &Library::getEncoded(const std::string &name) const {
  TORCH_CHECK(encoded.contains(name), "the program has no function ", name);
  return *encoded.at(name);
}

const Function &Library::getFunction(const std::string &name) {
  auto [entry, isNew] = functions.try_emplace(name);
  if (isNew)
    entry->second = std::make_unique<Function>(getEncoded(name), *this);
  TORCH_CHECK(entry->second, "the function ", name, " calls itself");
  return *entry->second;
}

} // namespace husk::runtime
