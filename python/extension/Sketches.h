// Tensors without values, and the keys by which a trace knows a repeated call.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_SKETCHES_H
#define HUSK_PYTHON_EXTENSION_SKETCHES_H

#include <pybind11/pybind11.h>

namespace husk::python {

void bindSketches(pybind11::module_ &module);

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_SKETCHES_H
