// The tensors that the entry points of a saved program share.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILES_STORE_H
#define HUSK_LIB_RUNTIME_FILES_STORE_H

#include "husk/Runtime/TensorFile.h"
#include "husk/Schema/Manifest.h"

#include <mutex>
#include <set>

namespace husk::runtime {

/// Throws a `FileError` if `bytes` are none.
schema::ManifestT readManifest(std::string_view bytes);

/// All that a kernel relies on in `tensor`, apart from the values.
schema::TensorTypeT describeStored(const at::Tensor &tensor);

/// The tensors of one session, by their slots.
using Slots = std::vector<at::Tensor>;

class Store {
public:
  Store(const schema::ManifestT &manifest, const NamedTensors &saved);

  /// The slot of the tensor `name`. Call it before the store is placed.
  size_t findSlot(const std::string &name);
  bool hasState() const { return !state.empty(); }

  /// Puts the weights on `device`, for good.
  void place(c10::Device device);
  /// The weights, with a copy of the state of `source`, or else of the saved
  /// one.
  Slots makeSlots(const Slots *source = nullptr) const;

private:
  std::vector<size_t> listSlots(bool isState) const;

  /// State that starts as zeros is here on the meta device.
  NamedTensors saved;
  std::set<std::string> state;
  std::map<std::string, size_t> numbers;
  /// The state is as in `saved`.
  Slots placed;
  std::mutex mutex;
  std::optional<c10::Device> home;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILES_STORE_H
