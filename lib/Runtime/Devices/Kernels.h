// The generated machine code of a program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_DEVICES_KERNELS_H
#define HUSK_LIB_RUNTIME_DEVICES_KERNELS_H

#include <cstdint>
#include <map>
#include <span>
#include <string>

namespace husk::runtime {

/// A code image in executable memory. See husk/Target/CPU/CodeImage.h.
class CodeMapping {
public:
  using Kernel = void (*)(const int64_t *words);

  CodeMapping(std::span<const uint8_t> image,
              std::map<std::string, size_t> entries);
  CodeMapping(const CodeMapping &) = delete;
  CodeMapping &operator=(const CodeMapping &) = delete;
  ~CodeMapping();

  Kernel find(const std::string &name) const;

private:
  char *start = nullptr;
  size_t size;
  std::map<std::string, size_t> entries;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_DEVICES_KERNELS_H
