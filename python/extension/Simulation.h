// The PTX simulator, for Python.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_SIMULATION_H
#define HUSK_PYTHON_EXTENSION_SIMULATION_H

#include <pybind11/pybind11.h>

namespace husk::python {

void bindSimulator(pybind11::module_ &module);

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_SIMULATION_H
