// A compile-time model of the entries of Python objects.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Heap.h"
#include "mlir/IR/Builders.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace husk;

bool husk::isInside(Value value, Operation *op) {
  return op->isAncestor(value.getParentBlock()->getParentOp());
}

LogicalResult husk::emitPathDependent(Location loc, const Twine &what,
                                      Location branch) {
  InFlightDiagnostic error =
      emitError(loc, what + " depends on a run-time condition");
  error.attachNote(branch) << "the paths join here";
  return error;
}

std::string husk::describeEntry(Attribute key) {
  return llvm::formatv("the entry {0}", key);
}

Heap::Object &Heap::get(Value value) {
  auto [entry, isNew] = objects.try_emplace(value);
  Object &object = entry->second;
  if (auto input = value.getDefiningOp<InputOp>(); input && isNew) {
    object.snapshot = symbols->lookup<InstanceOp>(input.getInstance());
    for (auto [key, held] :
         llvm::zip(object.snapshot.getKeys(), object.snapshot.getValues()))
      object.entries[key] = held;
  }
  return object;
}

void Heap::erase(Place place) {
  Object &object = get(place.first);
  if (object.snapshot &&
      llvm::is_contained(object.snapshot.getKeys(), place.second))
    object.erased.insert(place.second);
  object.entries.erase(place.second);
}

bool Heap::hasEntries(Value value) const {
  const auto *found = objects.find(value);
  return found != objects.end() && !found->second.entries.empty();
}

/// Whether the keys that both have are in the same order.
static bool agreeOnOrder(const Heap::Object &a, const Heap::Object &b) {
  auto common = [](const Heap::Object &own, const Heap::Object &other) {
    return llvm::filter_to_vector(own.entries.keys(), [&](Attribute key) {
      return other.entries.contains(key);
    });
  };
  return common(a, b) == common(b, a);
}

SmallVector<Heap::Place> Heap::compare(Heap &other, Operation *branch) {
  for (Value value : other.objects.keys())
    get(value);
  objects.remove_if([&](auto &entry) { return isInside(entry.first, branch); });

  SmallVector<Place> places;
  for (auto &[value, own] : objects) {
    Object &theirs = other.get(value);
    for (auto [key, entry] : own.entries) {
      auto stored = dyn_cast<Value>(entry);
      if (entry != theirs.entries.lookup(key) ||
          (stored && isInside(stored, branch)))
        places.emplace_back(value, key);
    }
    for (Attribute key : theirs.entries.keys())
      if (!own.entries.contains(key))
        places.emplace_back(value, key);
    own.erased.set_union(theirs.erased);
    if (theirs.orderDecidedAt || !agreeOnOrder(own, theirs))
      own.orderDecidedAt = branch->getLoc();
  }
  return places;
}

LogicalResult Heap::emitChanges(OpBuilder &builder, ValueRange returned,
                                Location loc) {
  SetVector<Value> outliving;
  for (auto &[value, object] : objects)
    if (object.snapshot || isa<BlockArgument>(value))
      outliving.insert(value);
  outliving.insert_range(returned);

  for (size_t next = 0; next < outliving.size(); ++next) {
    auto *found = objects.find(outliving[next]);
    if (found == objects.end())
      continue;
    auto &[value, object] = *found;
    if (object.orderDecidedAt)
      return emitPathDependent(loc,
                               "the order of the entries that outlive the call",
                               object.orderDecidedAt);
    for (Attribute key : object.erased)
      EraseOp::create(builder, loc, value, key);
    for (auto [key, entry] : object.entries) {
      if (auto stored = dyn_cast<Value>(entry)) {
        StoreOp::create(builder, loc, value, key, stored);
        outliving.insert(stored);
      } else if (auto branch = dyn_cast<LocationAttr>(cast<Attribute>(entry))) {
        return emitPathDependent(
            loc, describeEntry(key) + " outlives the call and", branch);
      }
    }
  }
  return success();
}
