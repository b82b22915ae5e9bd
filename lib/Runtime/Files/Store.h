// The tensors that the entry points of a saved program share.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILES_STORE_H
#define HUSK_LIB_RUNTIME_FILES_STORE_H

#include "husk/Runtime/TensorFile.h"
#include "husk/Schema/Manifest.h"

#include <set>

namespace husk::runtime {

/// Throws a `FileError` if `bytes` are none.
schema::ManifestT readManifest(std::string_view bytes);

/// All that a kernel relies on in `tensor`, apart from the values.
schema::TensorTypeT describeStored(const at::Tensor &tensor);

class Store {
public:
  Store(const schema::ManifestT &manifest, const NamedTensors &saved);

  /// Where the tensor `name` is, once the store has been placed.
  at::Tensor &getSlot(const std::string &name);
  bool hasState() const { return !state.empty(); }
  bool isState(const std::string &name) const { return state.contains(name); }

  /// Puts the tensors on `device`, for good.
  void place(c10::Device device);
  void reset();

private:
  void fill(const std::string &name,
            std::map<const void *, c10::Storage> &copies);

  /// State that starts as zeros is here on the meta device.
  NamedTensors saved, current;
  std::set<std::string> state;
  std::optional<c10::Device> home;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILES_STORE_H
