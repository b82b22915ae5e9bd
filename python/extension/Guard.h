// Checks that a graph of Python objects is as a trace found it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_GUARD_H
#define HUSK_PYTHON_EXTENSION_GUARD_H

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>
#include <pybind11/pybind11.h>

#include <optional>
#include <vector>

namespace husk::python {

namespace py = pybind11;

/// Whether asking `tensor` for its sizes or strides runs Python code.
bool hasCustomLayout(const at::Tensor &tensor);

/// The metadata that a tensor must have.
class TensorCheck {
public:
  /// Like `example`, but for the dimensions whose size or stride is free.
  TensorCheck(const at::Tensor &example, const std::vector<size_t> &freeSizes,
              const std::vector<size_t> &freeStrides, bool checksOffset);

  /// The same check, but with any size where `shape` has -1. Strides follow
  /// from sizes, so they are free too if that is news.
  TensorCheck loosen(const std::vector<int64_t> &shape) const;

  /// What differs, or null.
  const char *compare(const at::Tensor &tensor) const;

private:
  static constexpr int64_t kAny = -1;

  c10::DispatchKeySet keys;
  c10::ScalarType dtype;
  c10::Device device;
  bool requiresGrad;
  bool isStrided;
  c10::SmallVector<int64_t, 2> sizes, strides;
  int64_t offset = kAny;
};

/// What one entry of an object must hold.
struct EntryCheck {
  /// `literal`; anything at all; or nothing, for an entry that must be absent.
  static constexpr int64_t kLiteral = -1, kAny = -2, kAbsent = -3;

  py::object key;
  py::object literal;
  /// One of those, or the number of a node.
  int64_t node = kLiteral;
};

enum class NodeKind : uint8_t {
  /// An instance of `cls` with exactly the listed entries, in order.
  Object,
  /// `cls` itself.
  Class,
  /// A dictionary of globals, of which only the listed names matter.
  Namespace,
  /// Any `float`, or any `int` of 64 bits.
  Number
};

/// What one object must be.
struct NodeCheck {
  NodeKind kind = NodeKind::Object;
  py::object cls;
  std::optional<TensorCheck> tensor;
  /// The keys of `slots` are descriptors that are written in C.
  std::vector<EntryCheck> attributes, items, slots;
};

/// Node 0 is the list of a call's arguments, and every other node is a class or
/// is held by an earlier one. The objects must also be one and the same just
/// where they were in the trace. A check holds the GIL throughout.
///
/// A model has thousands of nodes, and is out of the cache by the time that it
/// is called again. So a guard remembers its last match, to prefetch those
/// objects and to skip the dictionaries that have not changed since.
class Guard {
public:
  /// `wanted` are the nodes whose objects `match` gives back.
  Guard(const std::vector<NodeCheck> &checks, std::vector<size_t> wanted);

  /// The list of the wanted objects, or None.
  py::object match(const py::list &arguments);

  /// The node that fails and what about it, or None.
  py::object explain(const py::list &arguments);

  /// Shows the garbage collector what it holds, which may hold it in turn.
  int traverse(visitproc visit, void *arg) const;

private:
  class Matcher;

  /// A part of `entries`.
  struct Range {
    uint32_t begin = 0, end = 0;
  };
  enum class Items : uint8_t { None, Dict, Ordered, Set, Array, Sequence };
  /// A `NodeCheck`, laid out to be read in one stream.
  struct Node {
    PyTypeObject *cls = nullptr;
    Range attributes, items, slots, children;
    int32_t tensor = -1;
    NodeKind kind = NodeKind::Object;
    Items itemKind = Items::None;
    bool mayHaveDict = false, isDistinct = false;
  };
  /// What a node was in a match. Once that is over the objects may be gone, so
  /// a pointer is followed only after a live holder has shown it again.
  struct Seen {
    PyObject *object = nullptr;
    const void *dict = nullptr, *impl = nullptr;
    uint64_t attributesVersion = 0, itemsVersion = 0;

    bool operator==(const Seen &) const = default;
  };

  Node layOut(const NodeCheck &check);

  std::vector<Node> nodes;
  std::vector<EntryCheck> entries;
  std::vector<TensorCheck> tensors;
  /// The nodes that each node holds.
  std::vector<uint32_t> children;
  std::vector<size_t> wanted;
  /// Keeps the classes alive.
  py::list classes;

  std::vector<Seen> last;
  uint64_t generation = 0;
  /// The objects in `last` that must differ from each other.
  ska::flat_hash_set<PyObject *> distinct;
};

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_GUARD_H
