// What the traces of an entry point have relied on, beside the inputs' types.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Conditions.h"
#include "Machine/Instruction.h"

#include <ATen/autocast_mode.h>

namespace husk::runtime {

Conditions::Conditions(const schema::ConditionsT &fields)
    : knowsAutocast(true), contiguous(fields.contiguous),
      usesOffsets(fields.uses_offsets), identities(fields.identities) {
  if (fields.autocast != schema::DType::Absent)
    autocast = decodeDtype(fields.autocast);
}

static std::string describe(std::optional<c10::ScalarType> autocast) {
  return autocast ? c10::str("under autocast to ",
                             c10::getDtypeNames(*autocast).first)
                  : "without autocast";
}

std::optional<std::string>
Conditions::findBroken(const std::vector<Input> &inputs,
                       const std::vector<at::Tensor> &given,
                       c10::DeviceType device) const {
  std::optional<c10::ScalarType> current;
  if (at::autocast::is_autocast_enabled(device))
    current = at::autocast::get_autocast_dtype(device);
  if (knowsAutocast && current != autocast)
    return c10::str("it was saved ", describe(autocast), ", and is called ",
                    describe(current));

  for (size_t position : contiguous)
    if (!given.at(position).is_contiguous())
      return c10::str("its code depends on the strides of ",
                      inputs[position].name, ", so make that contiguous");
  for (size_t position = 0; usesOffsets && position < given.size(); ++position)
    if (given[position].storage_offset())
      return c10::str("its code depends on the storage offset of ",
                      inputs[position].name, ", so clone that");

  for (size_t second = 0; second < identities.size(); ++second)
    for (size_t first = 0; first < second; ++first)
      if (bool wasSame = identities[first] == identities[second];
          wasSame != given.at(first).is_same(given.at(second)))
        return c10::str("its code can tell whether ", inputs[first].name,
                        " and ", inputs[second].name,
                        " are one tensor, and in the example they were",
                        wasSame ? "" : " not; clone one of them");
  return std::nullopt;
}

} // namespace husk::runtime
