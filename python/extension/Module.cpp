// husk._C: the runtime and the guards, for Python. _C.pyi has the interface.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Autograd.h"
#include "CallWatcher.h"
#include "Calls.h"
#include "Exports.h"
#include "Files.h"
#include "Graphs.h"
#include "Guard.h"
#include "Schema.h"
#include "Sketches.h"
#include "Values.h"
#include "husk/Runtime/Executable.h"

#include <torch/csrc/autograd/python_variable.h>

using namespace husk::python;
using namespace husk::runtime;

static void bindRuntime(py::module_ &module) {
  py::register_local_exception<NotApplicable>(module, "NotApplicable");
  py::register_local_exception<RolledBack>(module, "RolledBack");
  py::register_local_exception<LayoutsChanged>(module, "LayoutsChanged");

  // NOLINTNEXTLINE(bugprone-unused-raii): making it registers the class.
  py::class_<Driver>(module, "Driver");
  py::class_<Executable>(module, "Executable")
      .def(py::init([](std::string_view program) {
        std::unique_ptr<Executable> executable;
        callRuntime(
            [&] { executable = std::make_unique<Executable>(program); });
        return executable;
      }))
      .def(
          "run",
          [](const Executable &executable, const py::list &arguments,
             Driver *driver) {
            // The last reference from C++ to a Python tensor takes the GIL when
            // it goes. So these stay until the GIL is back.
            const std::vector<c10::IValue> given = toValues(arguments);
            std::vector<c10::IValue> results;
            callRuntime([&] { results = executable.run(given, driver); });
            return toObjects(results);
          },
          py::arg("arguments"), py::arg("driver") = py::none())
      .def("record",
           [](const Executable &executable, const py::list &arguments) {
             std::vector<c10::IValue> values = toValues(arguments);
             callRuntime(
                 [&] { values = executable.record(std::move(values)); });
             return toObjects(values);
           })
      .def("prepare",
           [](const Executable &executable, const py::list &arguments) {
             std::vector<c10::IValue> values = toValues(arguments);
             callRuntime([&] { executable.prepare(std::move(values)); });
           })
      .def("pack",
           [](const Executable &executable, const py::list &arguments,
              const std::set<int64_t> &indices) {
             std::vector<c10::IValue> values = toValues(arguments);
             Executable::Packed packed;
             callRuntime(
                 [&] { packed = executable.pack(std::move(values), indices); });
             return std::pair(py::bytes(packed.measurements), packed.copies);
           })
      .def("list_sites", &Executable::listSites)
      .def("packed_bytes", &Executable::getPackedBytes,
           py::call_guard<py::gil_scoped_release>());
  module.def("invalidate_packed_weights", invalidatePackedWeights);
  module.def("freeze_storage",
             [](const at::Tensor &tensor) { freezeStorage(tensor.storage()); });
  collectWarnings();
  watchExports();
}

static void bindGuards(py::module_ &module) {
  using Dims = std::vector<size_t>;
  using Entries = std::vector<std::tuple<py::object, py::object, int64_t>>;
  module.attr("LITERAL") = EntryCheck::kLiteral;
  module.attr("ANY") = EntryCheck::kAny;
  module.attr("ABSENT") = EntryCheck::kAbsent;
  py::enum_<NodeKind>(module, "NodeKind")
      .value("OBJECT", NodeKind::Object)
      .value("CLASS", NodeKind::Class)
      .value("NAMESPACE", NodeKind::Namespace)
      .value("NUMBER", NodeKind::Number);
  py::class_<TensorCheck>(module, "TensorCheck")
      .def(py::init<const at::Tensor &, const Dims &, const Dims &, bool>())
      .def("loosen", &TensorCheck::loosen);

  using Node = std::tuple<NodeKind, py::object, std::optional<TensorCheck>,
                          Entries, Entries, Entries>;
  auto makeGuard = [](const std::vector<Node> &nodes, Dims wanted) {
    auto convert = [](const Entries &entries) {
      std::vector<EntryCheck> checks;
      for (const auto &[key, literal, node] : entries)
        checks.push_back({key, literal, node});
      return checks;
    };
    std::vector<NodeCheck> checks;
    checks.reserve(nodes.size());
    for (const auto &[kind, cls, tensor, attributes, items, slots] : nodes)
      checks.push_back({kind, cls, tensor, convert(attributes), convert(items),
                        convert(slots)});
    return std::make_unique<Guard>(checks, std::move(wanted));
  };
  py::custom_type_setup collectable([](PyHeapTypeObject *type) {
    type->ht_type.tp_flags |= Py_TPFLAGS_HAVE_GC;
    type->ht_type.tp_traverse = [](PyObject *self, visitproc visit, void *arg) {
      Py_VISIT(Py_TYPE(self));
      return py::detail::is_holder_constructed(self)
                 ? py::handle(self).cast<const Guard &>().traverse(visit, arg)
                 : 0;
    };
  });
  py::class_<Guard>(module, "Guard", collectable)
      .def(py::init(makeGuard))
      .def("match", &Guard::match)
      .def("explain", &Guard::explain);
}

PYBIND11_MODULE(_C, module) {
  module.attr("TORCH_VERSION") = HUSK_TORCH_VERSION;
  bindSchema(module);
  bindGraphs(module);
  bindRuntime(module);
  bindAutograd(module);
  bindFiles(module);
  bindGuards(module);
  bindSketches(module);
  py::class_<CallWatcher>(module, "CallWatcher")
      .def(py::init<py::function, py::function>())
      .def("stop", &CallWatcher::stop);
  module.def("has_custom_layout", hasCustomLayout);
  // Python's own `data_ptr` counts as a write, and throws for a wrapper.
  module.def("has_data", [](const at::Tensor &tensor) {
    return tensor.has_storage() && tensor.storage()
                                           .unsafeGetStorageImpl()
                                           ->_mutable_data_ptr_no_checks()
                                           .get() != nullptr;
  });
}
