// A compile-time model of the entries of Python objects.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_RESOLUTION_HEAP_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_RESOLUTION_HEAP_H

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

namespace husk {

/// The state of every object at one point of a program. An object is known by
/// its SSA value, and there is one such value for each object.
class Heap {
public:
  /// What an object has under a key: nothing; a value that has been stored; the
  /// literal or symbol that its `husk.instance` holds; or, if that depends on
  /// the path in a way that no value can carry, the location of the branch.
  using Entry = mlir::OpFoldResult;
  /// An object and a key.
  using Place = std::pair<mlir::Value, mlir::Attribute>;

  struct Object {
    InstanceOp snapshot;
    llvm::MapVector<mlir::Attribute, Entry> entries;
    /// The keys of the snapshot that have been erased at some time.
    llvm::SetVector<mlir::Attribute> erased;
    /// If set, the branch that decides the order of the entries.
    mlir::LocationAttr orderDecidedAt;
  };

  explicit Heap(const mlir::SymbolTable &symbols) : symbols(&symbols) {}

  Object &get(mlir::Value object);
  Entry lookup(Place place) {
    return get(place.first).entries.lookup(place.second);
  }
  void store(Place place, Entry entry) {
    get(place.first).entries[place.second] = entry;
  }
  void erase(Place place);
  /// Whether `value` has been given entries.
  bool hasEntries(mlir::Value value) const;

  /// Starts to join two paths through `branch`. Forgets the objects made inside
  /// it, and gives the places whose entries differ or were made inside it.
  llvm::SmallVector<Place> compare(Heap &other, mlir::Operation *branch);

  /// Emits the net changes to the objects that outlive the program: those that
  /// it started with, and those reachable from them or from `returned`.
  mlir::LogicalResult emitChanges(mlir::OpBuilder &builder,
                                  mlir::ValueRange returned,
                                  mlir::Location loc);

private:
  const mlir::SymbolTable *symbols;
  llvm::MapVector<mlir::Value, Object> objects;
};

/// Whether `value` is defined in a region of `op`.
bool isInside(mlir::Value value, mlir::Operation *op);

/// Reports at `loc` that `what` depends on the path taken through `branch`.
mlir::LogicalResult emitPathDependent(mlir::Location loc,
                                      const llvm::Twine &what,
                                      mlir::Location branch);

/// `key` as a diagnostic should name it.
std::string describeEntry(mlir::Attribute key);

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_RESOLUTION_HEAP_H
