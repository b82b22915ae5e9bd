// Tensor files and saved programs, for Python.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_FILES_H
#define HUSK_PYTHON_EXTENSION_FILES_H

#include <pybind11/pybind11.h>

namespace husk::python {

void bindFiles(pybind11::module_ &module);

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_FILES_H
