// Checks that a graph of Python objects is as a trace found it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Guard.h"

#include <torch/csrc/autograd/python_variable.h>

#include <bit>
#include <span>

namespace husk::python {

/// The keys that tell apart kinds of tensor: layouts, wrappers, conj and neg.
static c10::DispatchKeySet getKind(const at::Tensor &tensor) {
  return tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView;
}

bool hasCustomLayout(const at::Tensor &tensor) {
  // PyTorch keeps the answer protected.
  struct Access : c10::TensorImpl {
    static auto getQuery() { return &Access::matches_python_custom; }
  };
  return (tensor.unsafeGetTensorImpl()->*Access::getQuery())(
      c10::TensorImpl::SizesStridesPolicy::CustomStrides);
}

static bool hasFixedLayout(const at::Tensor &tensor) {
  return !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
         !hasCustomLayout(tensor);
}

TensorCheck::TensorCheck(const at::Tensor &example,
                         const std::vector<size_t> &freeSizes,
                         const std::vector<size_t> &freeStrides,
                         bool checksOffset)
    : keys(getKind(example)), dtype(example.scalar_type()),
      device(example.device()), requiresGrad(example.requires_grad()),
      isStrided(example.layout() == at::kStrided && !example.is_nested() &&
                hasFixedLayout(example)) {
  if (!isStrided)
    return;
  sizes.assign(example.sizes().begin(), example.sizes().end());
  strides.assign(example.strides().begin(), example.strides().end());
  for (size_t dim : freeSizes)
    sizes.at(dim) = kAny;
  for (size_t dim : freeStrides)
    strides.at(dim) = kAny;
  if (checksOffset)
    offset = example.storage_offset();
}

TensorCheck TensorCheck::loosen(const std::vector<int64_t> &shape) const {
  TensorCheck loose = *this;
  for (size_t dim = 0; dim < shape.size() && shape.size() == sizes.size();
       ++dim)
    if (shape[dim] == kAny && std::exchange(loose.sizes[dim], kAny) != kAny)
      std::ranges::fill(loose.strides, kAny);
  return loose;
}

const char *TensorCheck::compare(const at::Tensor &tensor) const {
  auto matches = [](int64_t expected, int64_t actual) {
    return expected == kAny || expected == actual;
  };
  if (tensor.scalar_type() != dtype)
    return "its dtype";
  if (getKind(tensor) != keys)
    return "its device, its layout, or its conj or neg bit";
  if (tensor.device() != device)
    return "its device";
  if (tensor.requires_grad() != requiresGrad)
    return "its requires_grad";
  if (!isStrided)
    return nullptr;
  if (!hasFixedLayout(tensor) ||
      !std::ranges::equal(sizes, tensor.sizes(), matches))
    return "its shape";
  if (!std::ranges::equal(strides, tensor.strides(), matches))
    return "its strides";
  return matches(offset, tensor.storage_offset()) ? nullptr
                                                  : "its storage offset";
}

/// Equality as the tracer's spelling of literals has it: by value for immutable
/// built-in types, and otherwise by identity.
static bool isSameLiteral(PyObject *a, PyObject *b) {
  if (a == b)
    return true;
  if (Py_TYPE(a) != Py_TYPE(b))
    return false;
  if (PyFloat_CheckExact(a))
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) ==
           std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
  if (PyTuple_Check(a))
    return std::ranges::equal(
        std::span(PySequence_Fast_ITEMS(a), PyTuple_GET_SIZE(a)),
        std::span(PySequence_Fast_ITEMS(b), PyTuple_GET_SIZE(b)),
        isSameLiteral);
  bool hasValue = PyLong_CheckExact(a) || PyUnicode_CheckExact(a) ||
                  PyBytes_CheckExact(a) || PyComplex_CheckExact(a) ||
                  PyRange_Check(a) || PySlice_Check(a) ||
                  PyFrozenSet_CheckExact(a) || THPDevice_Check(a);
  return hasValue && py::handle(a).equal(py::handle(b));
}

/// A number that changes whenever `dict` does and that no other dictionary has,
/// or 0 if this Python keeps none.
static uint64_t getVersion(PyObject *dict) {
#if PY_VERSION_HEX < 0x030C0000
  return dict ? reinterpret_cast<PyDictObject *>(dict)->ma_version_tag : 0;
#else
  return 0;
#endif
}

Guard::Node Guard::layOut(const NodeCheck &check) {
  Node node;
  node.kind = check.kind;
  node.cls = reinterpret_cast<PyTypeObject *>(check.cls.ptr());
  classes.append(check.cls);
  if (check.tensor) {
    node.tensor = static_cast<int32_t>(tensors.size());
    tensors.push_back(*check.tensor);
  }

  auto add = [&](const std::vector<EntryCheck> &list) {
    Range range{.begin = static_cast<uint32_t>(entries.size())};
    for (const EntryCheck &entry : list) {
      entries.push_back(entry);
      if (entry.node >= 0)
        children.push_back(entry.node);
    }
    range.end = entries.size();
    return range;
  };
  node.children.begin = children.size();
  node.attributes = add(check.attributes);
  node.items = add(check.items);
  node.slots = add(check.slots);
  node.children.end = children.size();
  if (node.kind != NodeKind::Object)
    return node;

  auto isA = [&](PyTypeObject &base) {
    return PyType_IsSubtype(node.cls, &base);
  };
  if (isA(PyDict_Type))
    node.itemKind = isA(PyODict_Type) && check.items.size() > 1 ? Items::Ordered
                                                                : Items::Dict;
  else if (isA(PySet_Type))
    node.itemKind = Items::Set;
  else if (isA(PyList_Type) || isA(PyTuple_Type))
    node.itemKind = Items::Array;
  else if (std::string_view(node.cls->tp_name) == "collections.deque")
    node.itemKind = Items::Sequence;
  node.mayHaveDict = node.cls->tp_dictoffset != 0;
  node.isDistinct = node.cls != &PyTuple_Type;
  return node;
}

Guard::Guard(const std::vector<NodeCheck> &checks, std::vector<size_t> wanted)
    : wanted(std::move(wanted)), last(checks.size()) {
  for (const NodeCheck &check : checks)
    nodes.push_back(layOut(check));
  auto isNode = [&](size_t number) { return number < nodes.size(); };
  TORCH_CHECK(!nodes.empty() && std::ranges::all_of(children, isNode) &&
                  std::ranges::all_of(this->wanted, isNode),
              "a guard refers to a node that it lacks");
}

/// One check of all nodes. The references are borrowed: with no Python code
/// running, whatever holds an object goes on holding it.
class Guard::Matcher {
public:
  Matcher(Guard &guard, PyObject *arguments)
      : objects(guard.nodes.size()), guard(guard),
        generation(guard.generation) {
    objects[0] = arguments;
  }

  bool run();

  std::vector<PyObject *> objects;
  /// After a failure: the node, and what about it or the key of its entry.
  size_t current = 0;
  const char *aspect = nullptr;
  py::handle key;

private:
  bool fail(const char *what) {
    aspect = what;
    return false;
  }
  std::span<const EntryCheck> get(Range range) const {
    return std::span(guard.entries)
        .subspan(range.begin, range.end - range.begin);
  }
  bool bind(size_t node, PyObject *value) {
    PyObject *earlier = std::exchange(objects[node], value);
    return !earlier || earlier == value;
  }
  bool checkNode(const Node &node, Seen &seen);
  bool checkEntry(const EntryCheck &entry, PyObject *value);
  bool checkDict(Range range, PyObject *dict);
  bool checkNames(Range range, PyObject *dict);
  bool checkItems(const Node &node, PyObject *object);
  bool checkSlots(Range range, PyObject *object);
  bool remember();

  Guard &guard;
  uint64_t generation;
  /// The nodes that are not as in the last match.
  std::vector<std::pair<size_t, Seen>> changes;
};

bool Guard::Matcher::checkEntry(const EntryCheck &entry, PyObject *value) {
  bool holds = entry.node == EntryCheck::kAbsent ? !value : value != nullptr;
  if (holds && entry.node == EntryCheck::kLiteral)
    holds = isSameLiteral(entry.literal.ptr(), value);
  else if (holds && entry.node >= 0)
    holds = bind(entry.node, value);
  if (!holds)
    key = entry.key;
  return holds;
}

bool Guard::Matcher::checkDict(Range range, PyObject *dict) {
  if (std::cmp_not_equal(dict ? PyDict_GET_SIZE(dict) : 0, get(range).size()))
    return fail("its set of entries");
  Py_ssize_t position = 0;
  for (const EntryCheck &entry : get(range)) {
    PyObject *name = nullptr, *value = nullptr;
    PyDict_Next(dict, &position, &name, &value);
    if (!isSameLiteral(entry.key.ptr(), name))
      return fail("its set of entries");
    if (!checkEntry(entry, value))
      return false;
  }
  return true;
}

bool Guard::Matcher::checkNames(Range range, PyObject *dict) {
  return std::ranges::all_of(get(range), [&](const EntryCheck &entry) {
    return checkEntry(entry, PyDict_GetItem(dict, entry.key.ptr()));
  });
}

bool Guard::Matcher::checkItems(const Node &node, PyObject *object) {
  std::span<const EntryCheck> items = get(node.items);
  auto all = [&](auto holds) { return std::ranges::all_of(items, holds); };
  py::object list;
  switch (node.itemKind) {
  case Items::None:
    return true;
  case Items::Dict:
    return checkDict(node.items, object);
  case Items::Ordered:
    // It keeps an order of its own, beside that of the dictionary under it.
    list = py::list(
        py::reinterpret_steal<py::object>(PyODict_Type.tp_iter(object)));
    if (!std::ranges::equal(items, list.cast<py::list>(),
                            [](const EntryCheck &entry, py::handle name) {
                              return isSameLiteral(entry.key.ptr(), name.ptr());
                            }))
      return fail("its set of entries");
    return checkNames(node.items, object);
  case Items::Set:
    return (std::cmp_equal(PySet_GET_SIZE(object), items.size()) &&
            all([&](const EntryCheck &entry) {
              return PySet_Contains(object, entry.key.ptr()) == 1;
            })) ||
           fail("its elements");
  case Items::Sequence:
    list = py::list(py::reinterpret_borrow<py::object>(object));
    object = list.ptr();
    break;
  case Items::Array:
    break;
  }
  if (std::cmp_not_equal(PySequence_Fast_GET_SIZE(object), items.size()))
    return fail("its length");
  PyObject **item = PySequence_Fast_ITEMS(object);
  return all(
      [&](const EntryCheck &entry) { return checkEntry(entry, *item++); });
}

bool Guard::Matcher::checkSlots(Range range, PyObject *object) {
  return std::ranges::all_of(get(range), [&](const EntryCheck &entry) {
    PyObject *descriptor = entry.key.ptr();
    auto value = py::reinterpret_steal<py::object>(
        Py_TYPE(descriptor)->tp_descr_get(descriptor, object, nullptr));
    if (!value)
      PyErr_Clear();
    return checkEntry(entry, value.ptr());
  });
}

bool Guard::Matcher::checkNode(const Node &node, Seen &seen) {
  PyObject *object = seen.object, *dict = nullptr;
  if (node.kind == NodeKind::Class) {
    if (PyType_HasFeature(node.cls, Py_TPFLAGS_IMMUTABLETYPE))
      return true;
    if (!checkSlots(node.slots, reinterpret_cast<PyObject *>(node.cls)))
      return false;
    dict = node.cls->tp_dict;
  } else if (Py_TYPE(object) != node.cls) {
    return fail("its class");
  } else if (node.kind == NodeKind::Number) {
    int overflow = 0;
    if (PyLong_Check(object))
      PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow || fail("its size, which is over 64 bits");
  } else if (node.kind == NodeKind::Namespace) {
    dict = object;
  } else if (PyObject **place =
                 node.mayHaveDict ? _PyObject_GetDictPtr(object) : nullptr) {
    dict = *place;
  }

  if (node.tensor >= 0) {
    const at::Tensor &tensor = THPVariable_Unpack(object);
    seen.impl = tensor.unsafeGetTensorImpl();
    if (const char *difference = guard.tensors[node.tensor].compare(tensor))
      return fail(difference);
  }

  // If all its entries are in dictionaries that have not changed, it holds what
  // it held.
  seen.dict = dict;
  seen.attributesVersion = getVersion(dict);
  seen.itemsVersion = node.itemKind == Items::Dict ? getVersion(object) : 0;
  const Seen &before = guard.last[current];
  bool hasSlots = node.kind == NodeKind::Object && !get(node.slots).empty();
  if (!hasSlots && (node.itemKind == Items::None || seen.itemsVersion) &&
      (seen.attributesVersion || (!dict && seen.itemsVersion)) &&
      seen.attributesVersion == before.attributesVersion &&
      seen.itemsVersion == before.itemsVersion) {
    for (uint32_t next = node.children.begin; next != node.children.end; ++next)
      if (uint32_t child = guard.children[next];
          !bind(child, guard.last[child].object))
        return fail("which objects it shares with others");
    return true;
  }
  if (node.kind == NodeKind::Namespace)
    return checkNames(node.items, dict);
  return checkDict(node.attributes, dict) && checkItems(node, object) &&
         (!hasSlots || checkSlots(node.slots, object));
}

/// Makes this the last match, unless two of its nodes are one object.
bool Guard::Matcher::remember() {
  // A key's `__hash__` or a fake tensor has let another thread's match finish.
  if (generation != guard.generation) {
    current = 0;
    Matcher again(guard, objects[0]);
    return again.run() || fail("what it holds");
  }
  guard.generation += !changes.empty();
  for (const auto &[index, seen] : changes)
    if (guard.nodes[index].isDistinct)
      guard.distinct.erase(guard.last[index].object);
  for (const auto &[index, seen] : changes) {
    guard.last[index] = seen;
    if (guard.nodes[index].isDistinct &&
        !guard.distinct.insert(seen.object).second) {
      guard.distinct.clear();
      std::ranges::fill(guard.last, Seen());
      current = index;
      return fail("its being an object of its own");
    }
  }
  return true;
}

static void prefetch(const void *start, size_t size) {
  constexpr size_t kCacheLine = 64;
  if (!start)
    return;
  const auto *bytes = static_cast<const char *>(start);
  for (size_t offset = 0; offset < size; offset += kCacheLine)
    __builtin_prefetch(bytes + offset);
  __builtin_prefetch(bytes + size - 1);
}

bool Guard::Matcher::run() {
  // Most nodes are an `OrderedDict` of hooks, whose attributes are at its end.
  constexpr size_t kLookAhead = 24, kObjectBytes = 112;
  for (; current < objects.size(); ++current) {
    const Seen &soon =
        guard.last[std::min(current + kLookAhead, objects.size() - 1)];
    prefetch(soon.object, kObjectBytes);
    prefetch(soon.dict, sizeof(PyDictObject));
    prefetch(soon.impl, sizeof(c10::TensorImpl));

    const Node &node = guard.nodes[current];
    Seen seen{.object = objects[current]};
    TORCH_CHECK(node.kind == NodeKind::Class || seen.object,
                "nothing holds node ", current);
    if (!checkNode(node, seen))
      return false;
    if (seen != guard.last[current])
      changes.emplace_back(current, seen);
  }
  return remember();
}

int Guard::traverse(visitproc visit, void *arg) const {
  for (const EntryCheck &entry : entries) {
    Py_VISIT(entry.key.ptr());
    Py_VISIT(entry.literal.ptr());
  }
  Py_VISIT(classes.ptr());
  return 0;
}

py::object Guard::match(const py::list &arguments) {
  Matcher matcher(*this, arguments.ptr());
  if (!matcher.run())
    return py::none();
  py::list objects(wanted.size());
  for (size_t position = 0; position < wanted.size(); ++position)
    PyList_SET_ITEM(objects.ptr(), position,
                    Py_NewRef(matcher.objects[wanted[position]]));
  return objects;
}

py::object Guard::explain(const py::list &arguments) {
  Matcher matcher(*this, arguments.ptr());
  if (matcher.run())
    return py::none();
  if (matcher.aspect)
    return py::make_tuple(matcher.current, matcher.aspect);
  return py::make_tuple(matcher.current,
                        py::str("its entry {!r}").format(matcher.key));
}

} // namespace husk::python
