// Keeps the packed copies of weights for as long as they are current.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_WEIGHTS_WEIGHTCACHE_H
#define HUSK_LIB_RUNTIME_WEIGHTS_WEIGHTCACHE_H

#include "husk/Runtime/Executable.h"
#include "husk/Support/PackedLayout.h"

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/hash.h>

#include <mutex>
#include <unordered_map>
#include <variant>

namespace husk::runtime {

/// What packing has found out about a weight, if it has looked.
using Measurement = std::variant<std::monostate, PackedLayout, Obstacle>;

struct PackedWeight {
  Measurement measurement;
  /// Undefined if the measurement is an obstacle.
  at::Tensor bytes;
  /// On a GPU, the stream that its memory belongs to.
  std::optional<c10::Stream> stream = std::nullopt;
};

/// The packed weights that one program has used. All caches share their copies,
/// so a model's programs for prompts and for single tokens hold one between
/// them. A copy goes with the last cache that used it, or at a cache's next
/// miss once its sources are gone.
///
/// Packing costs more than one product without it. So a weight that has been
/// new several times in a row is not packed again until it has come to rest.
class WeightCache {
public:
  /// A number that is the same for equal `descriptions` of how to pack.
  static int64_t identifyRecipe(const std::string &description);

  /// The packed copy of `sources` under `recipe`, for the program's `husk.pack`
  /// number `site`. Calls `pack` if there is none that is current.
  std::shared_ptr<const PackedWeight>
  get(int64_t site, int64_t recipe, c10::ArrayRef<at::Tensor> sources,
      c10::function_ref<PackedWeight()> pack);

  size_t getPackedBytes();

private:
  struct Slot;
  struct Shared;
  /// The recipe, and each source's storage and offset. The rest of a source's
  /// metadata is in the recipe's type.
  using Key = c10::SmallVector<int64_t, 9>;
  struct KeyHash {
    size_t operator()(const Key &key) const {
      return c10::hash<c10::IntArrayRef>()(key);
    }
  };
  template <typename Value>
  using Map = std::unordered_map<Key, Value, KeyHash>;

  std::shared_ptr<Slot> findSlot(int64_t site, int64_t recipe,
                                 c10::ArrayRef<at::Tensor> sources);

  std::mutex mutex;
  Map<std::shared_ptr<Slot>> slots;
  /// The slot that each site has used last.
  std::unordered_map<int64_t, std::shared_ptr<Slot>> latest;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_WEIGHTS_WEIGHTCACHE_H
