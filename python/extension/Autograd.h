// What Python can't see of autograd's graph, or change in it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_AUTOGRAD_H
#define HUSK_PYTHON_EXTENSION_AUTOGRAD_H

#include <pybind11/pybind11.h>

namespace husk::python {

void bindAutograd(pybind11::module_ &module);

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_AUTOGRAD_H
