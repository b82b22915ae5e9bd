// CUDA graphs, which Python captures for the runtime.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Graphs.h"
#include "Calls.h"
#include "Values.h"

namespace py = pybind11;
using namespace husk::runtime;

/// The runtime may call it, copy it and drop it without the GIL.
static std::function<void()> holdCallable(const py::object &callable) {
  std::shared_ptr<py::object> held(new py::object(callable),
                                   [](py::object *own) {
                                     py::gil_scoped_acquire acquired;
                                     delete own;
                                   });
  return [held] {
    py::gil_scoped_acquire acquired;
    (*held)();
  };
}

Graphs::Recorder husk::python::toRecorder(py::handle record) {
  if (record.is_none())
    return {};
  return
      [record](const Executable &executable,
               const Graphs::Values &values) -> std::optional<Graphs::Capture> {
        py::gil_scoped_acquire acquired;
        py::object made =
            record(py::cast(&executable, py::return_value_policy::reference),
                   toObjects(values));
        if (made.is_none())
          return std::nullopt;
        auto [replay, results] = made.cast<std::pair<py::object, py::list>>();
        return Graphs::Capture{holdCallable(replay), toValues(results)};
      };
}

void husk::python::bindGraphs(py::module_ &module) {
  py::class_<Graphs> graphs(module, "Graphs");
  graphs.attr("MAX_CAPTURES") = Graphs::kMaxCaptures;
  py::enum_<Graphs::Refusal>(module, "Refusal")
      .value("THIS_CALL", Graphs::Refusal::ThisCall)
      .value("TOO_MANY_SIZES", Graphs::Refusal::TooManySizes)
      .value("TOO_MANY_MOVES", Graphs::Refusal::TooManyMoves)
      .value("FAILED", Graphs::Refusal::Failed);
  graphs.def(py::init<const Executable &>(), py::keep_alive<1, 2>());
  graphs.def("run", [](Graphs &own, const py::list &arguments,
                       const py::function &record) {
    Graphs::Recorder recorder = toRecorder(record);
    std::variant<Graphs::Values, Graphs::Refusal> outcome = toValues(arguments);
    callRuntime([&] { outcome = own.run(std::get<0>(outcome), recorder); });
    return outcome.index() ? py::cast(std::get<1>(outcome))
                           : py::object(toObjects(std::get<0>(outcome)));
  });
}
