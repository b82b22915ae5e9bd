// What the traces of an entry point have relied on, beside the inputs' types.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILES_CONDITIONS_H
#define HUSK_LIB_RUNTIME_FILES_CONDITIONS_H

#include "husk/Runtime/Program.h"
#include "husk/Schema/Manifest.h"

namespace husk::runtime {

/// Those of one trace. A file of version 1, or from IR, has none.
class Conditions {
public:
  Conditions() = default;
  explicit Conditions(const schema::ConditionsT &fields);

  /// The first that a call on `device` breaks, as a sentence.
  std::optional<std::string> findBroken(const std::vector<Input> &inputs,
                                        const std::vector<at::Tensor> &given,
                                        c10::DeviceType device) const;

  std::optional<c10::ScalarType> autocast;

private:
  bool knowsAutocast = false;
  /// The inputs on whose strides the code depends.
  std::vector<uint32_t> contiguous;
  /// Whether it depends on where its inputs start in their storages.
  bool usesOffsets = false;
  /// If the code can tell: for each input, the first that is the same tensor.
  std::vector<uint32_t> identities;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILES_CONDITIONS_H
