// CUDA graphs, which Python captures for the runtime.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_GRAPHS_H
#define HUSK_PYTHON_EXTENSION_GRAPHS_H

#include "husk/Runtime/Graphs.h"

#include <pybind11/pybind11.h>

namespace husk::python {

/// `record` may be None, and must outlive the result.
runtime::Graphs::Recorder toRecorder(pybind11::handle record);

void bindGraphs(pybind11::module_ &module);

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_GRAPHS_H
