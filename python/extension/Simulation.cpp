// husk._simulator: the PTX simulator, which only husk.testing loads.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Simulator/SimulatedDriver.h"

#include <pybind11/stl.h>

namespace py = pybind11;
using namespace husk::simulator;

/// A buffer comes as its address and its size.
static Argument toArgument(py::handle value) {
  if (py::isinstance<py::float_>(value))
    return value.cast<double>();
  if (py::isinstance<py::int_>(value))
    return value.cast<int64_t>();
  auto pair = value.cast<py::tuple>();
  return Buffer(static_cast<std::byte *>(PyLong_AsVoidPtr(pair[0].ptr())),
                pair[1].cast<size_t>());
}

static py::list toRows(const std::vector<Counts> &counts) {
  py::list rows;
  for (const Counts &row : counts)
    rows.append(py::make_tuple(row.line, row.opcode, row.executed,
                               row.globalBytesRead, row.globalBytesWritten,
                               row.bankConflicts));
  return rows;
}

PYBIND11_MODULE(_simulator, module) {
  py::module_::import("husk._base.native"); // It has the base of drivers.
  using Sizes = std::array<uint32_t, 3>;
  py::register_local_exception<Fault>(module, "Fault");
  module.def("run_ptx", [](const std::string &ptx, const std::string &kernel,
                           Sizes grid, Sizes block, size_t sharedBytes,
                           const py::list &arguments, uint64_t seed) {
    Launch launch{.grid = grid,
                  .block = block,
                  .sharedBytes = sharedBytes,
                  .arguments = {},
                  .seed = seed};
    for (py::handle argument : arguments)
      launch.arguments.push_back(toArgument(argument));
    std::vector<Counts> counts;
    {
      py::gil_scoped_release released;
      counts = Module(ptx).launch(kernel, launch);
    }
    return toRows(counts);
  });

  using husk::runtime::SimulatedDriver;
  py::class_<SimulatedDriver, husk::runtime::Driver>(module, "SimulatedDriver")
      .def(py::init<uint64_t>())
      .def("records", [](const SimulatedDriver &driver) {
        py::list records;
        for (const SimulatedDriver::Record &record : driver.records)
          records.append(py::make_tuple(record.kernel, record.grid,
                                        toRows(record.counts)));
        return records;
      });
}
