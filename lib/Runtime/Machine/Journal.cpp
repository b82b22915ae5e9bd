// Takes back the effects of a run that fails.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Machine/Journal.h"

#include <ATen/Context.h>
#include <ATen/core/List.h>
#include <ATen/core/Tensor.h>

namespace husk::runtime {

void Journal::saveTensor(const at::Tensor &target, std::string_view name,
                         c10::ArrayRef<c10::IValue> arguments) {
  auto plain = belowAutograd();
  // These touch a small part of a large tensor, such as a cache of keys. Their
  // indices are copied, since the program may go on to overwrite them.
  if (name == "aten::index_copy_" && arguments[1].isInt()) {
    int64_t dim = arguments[1].toInt();
    at::Tensor index = arguments[2].toTensor().clone();
    steps.emplace_back([=, old = target.index_select(dim, index)] {
      target.index_copy_(dim, index, old);
    });
  } else if (name == "aten::index_put_") {
    c10::List<std::optional<at::Tensor>> indices;
    for (const c10::IValue &index : arguments[1].toListRef())
      indices.push_back(index.isNone()
                            ? std::nullopt
                            : std::optional(index.toTensor().clone()));
    steps.emplace_back(
        [=, old = target.index(indices)] { target.index_put_(indices, old); });
  } else {
    // The operator may also resize it, or give it another storage.
    steps.emplace_back([=, view = target.alias(), old = target.clone()] {
      target.unsafeGetTensorImpl()->set_storage_keep_dtype(view.storage());
      target.unsafeGetTensorImpl()->set_sizes_and_strides(
          view.sizes(), view.strides(), view.storage_offset());
      target.copy_(old);
    });
  }
}

void Journal::saveGenerator(c10::Device device) {
  if (device.is_meta() || std::ranges::count(savedGenerators, device))
    return;
  savedGenerators.push_back(device);
  at::Generator generator = at::globalContext().defaultGenerator(device);
  std::scoped_lock lock(generator.mutex());
  steps.emplace_back([generator, state = generator.get_state()]() mutable {
    std::scoped_lock lock(generator.mutex());
    generator.set_state(state);
  });
}

bool Journal::rollBack() {
  auto plain = belowAutograd();
  for (; isComplete && !steps.empty(); steps.pop_back())
    steps.back()();
  return isComplete;
}

} // namespace husk::runtime
