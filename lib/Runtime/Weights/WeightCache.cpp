// Keeps the packed copies of weights for as long as they are current.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/WeightCache.h"
#include "Machine/Instruction.h"
#include "Weights/Contents.h"
#include "Weights/StorageWatch.h"

#include <unordered_set>

namespace husk::runtime {

/// A weight is left unpacked after this many changes, unless it was used this
/// many more times between two of them. A call that has to switch programs uses
/// it twice, which must not count as rest.
static constexpr int64_t kMaxChanges = 4, kRestingUses = 2;

/// How often every copy has been put in doubt.
static std::atomic<uint64_t> epoch;

void invalidatePackedWeights() { ++epoch; }

struct WeightCache::Slot {
  /// Drops the copy if `sources` differ from what it was made of. Being touched
  /// is not enough: some operators ask for a writable pointer only to read.
  /// Returns whether any was touched.
  bool compare(c10::ArrayRef<at::Tensor> sources, uint64_t now) {
    bool isNew = stamps.empty(), isTouched = false, hasChanged = false;
    hashes.resize(sources.size());
    for (size_t position = 0; position < sources.size(); ++position) {
      if (!isNew && stampedIn == now &&
          stamps[position].isCurrent(sources[position]))
        continue;
      size_t hash = hashContents(sources[position]);
      hasChanged |= std::exchange(hashes[position], hash) != hash;
      isTouched = true;
    }
    if (hasChanged) {
      numChanges += !isNew;
      numUses = 0;
      weight.reset();
    }
    return isTouched;
  }
  void warnIfSlow(c10::ArrayRef<at::Tensor> sources) {
    constexpr size_t kSlowBytes = 1 << 20;
    for (size_t position = 0; position < sources.size(); ++position)
      if (stamps[position].isOutside &&
          sources[position].nbytes() >= kSlowBytes &&
          !std::exchange(hasWarned, true))
        warn("a weight is in memory that others can write, so each call "
             "compares it; copy it, or call husk.freeze(model)");
  }
  bool isExpired() const {
    return std::ranges::any_of(storages,
                               [](auto &storage) { return storage.expired(); });
  }

  /// Never changes. It keeps the addresses in the key from being used again.
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages;

  /// Guards the rest, and is held while packing.
  std::mutex mutex;
  std::vector<StorageStamp> stamps;
  uint64_t stampedIn = 0;
  bool hasWarned = false;
  /// Of each source, so that a small one in doubt costs little.
  std::vector<size_t> hashes;
  /// The changes since the last rest, and the uses since the last change.
  int64_t numChanges = 0, numUses = 0;
  std::shared_ptr<const PackedWeight> weight;
};

struct WeightCache::Shared {
  static Shared &get() {
    static Shared instance;
    return instance;
  }

  std::mutex mutex;
  std::unordered_map<std::string, int64_t> recipes;
  Map<std::weak_ptr<Slot>> slots;

  /// Two recipes may give the same bytes, as a forward and a backward pass do
  /// that each decode a weight in their own way. Then they share one copy.
  std::shared_ptr<const PackedWeight> intern(PackedWeight weight);

private:
  /// Guards `copies` alone, since it is taken while a slot is locked.
  std::mutex copiesMutex;
  /// By a hash of their bytes.
  std::unordered_map<size_t, std::weak_ptr<const PackedWeight>> copies;
};

std::shared_ptr<const PackedWeight>
WeightCache::Shared::intern(PackedWeight weight) {
  auto fresh = std::make_shared<const PackedWeight>(std::move(weight));
  if (!fresh->bytes.defined())
    return fresh;
  size_t hash =
      c10::hash_combine(hashContents(fresh->bytes),
                        std::hash<c10::Device>()(fresh->bytes.device()));
  std::scoped_lock lock(copiesMutex);
  std::erase_if(copies, [](auto &entry) { return entry.second.expired(); });
  std::shared_ptr<const PackedWeight> known = copies[hash].lock();
  if (known && known->measurement == fresh->measurement &&
      known->bytes.device() == fresh->bytes.device() &&
      known->bytes.equal(fresh->bytes))
    return known;
  copies[hash] = fresh;
  return fresh;
}

int64_t WeightCache::identifyRecipe(const std::string &description) {
  Shared &shared = Shared::get();
  std::scoped_lock lock(shared.mutex);
  return shared.recipes.try_emplace(description, shared.recipes.size())
      .first->second;
}

std::shared_ptr<WeightCache::Slot>
WeightCache::findSlot(int64_t site, int64_t recipe,
                      c10::ArrayRef<at::Tensor> sources) {
  Key key;
  key.push_back(recipe);
  for (const at::Tensor &source : sources) {
    key.push_back(
        reinterpret_cast<intptr_t>(source.storage().unsafeGetStorageImpl()));
    key.push_back(source.storage_offset());
  }
  std::scoped_lock lock(mutex);
  std::shared_ptr<Slot> &last = latest[site];
  if (auto found = slots.find(key); found != slots.end())
    return last = found->second;

  Shared &shared = Shared::get();
  std::scoped_lock sharedLock(shared.mutex);
  std::erase_if(slots, [](auto &entry) { return entry.second->isExpired(); });
  std::erase_if(shared.slots, [](auto &entry) {
    std::shared_ptr<Slot> slot = entry.second.lock();
    if (!slot || !slot->isExpired())
      return !slot;
    // A program that is no longer called may still hold the slot.
    std::scoped_lock slotLock(slot->mutex);
    slot->weight.reset();
    return true;
  });
  std::shared_ptr<Slot> slot = shared.slots[key].lock();
  if (!slot) {
    shared.slots[key] = slot = std::make_shared<Slot>();
    for (const at::Tensor &source : sources)
      slot->storages.push_back(source.storage().getWeakStorageImpl());
    // New tensors in the place of dead ones are a change too. In the place of
    // living ones they are another weight, such as the next layer's.
    if (last && last->isExpired()) {
      std::scoped_lock lastLock(last->mutex);
      slot->numChanges = last->numChanges + 1;
    }
  }
  return last = slots[key] = slot;
}

std::shared_ptr<const PackedWeight>
WeightCache::get(int64_t site, int64_t recipe,
                 c10::ArrayRef<at::Tensor> sources,
                 c10::function_ref<PackedWeight()> pack) {
  static const auto restless = std::make_shared<const PackedWeight>(
      PackedWeight{Obstacle(Cause::Restless), {}});
  std::shared_ptr<Slot> slot = findSlot(site, recipe, sources);
  std::scoped_lock lock(slot->mutex);
  uint64_t now = epoch;
  bool needsStamps = slot->compare(sources, now);
  if (slot->numUses++ >= kRestingUses)
    slot->numChanges = 0;
  if (!slot->weight && slot->numChanges < kMaxChanges) {
    slot->weight = Shared::get().intern(pack());
    needsStamps = true;
  }
  if (needsStamps) {
    slot->stamps = std::vector<StorageStamp>(sources.begin(), sources.end());
    slot->stampedIn = now;
    slot->warnIfSlow(sources);
  }
  return slot->weight ? slot->weight : restless;
}

size_t WeightCache::getPackedBytes() {
  std::scoped_lock lock(mutex);
  size_t bytes = 0;
  std::unordered_set<const PackedWeight *> counted;
  for (auto &[key, slot] : slots) {
    std::scoped_lock slotLock(slot->mutex);
    if (slot->weight && slot->weight->bytes.defined() &&
        counted.insert(slot->weight.get()).second)
      bytes += slot->weight->bytes.nbytes();
  }
  return bytes;
}

} // namespace husk::runtime
