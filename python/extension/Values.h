// Between the arguments and results of a program, and Python objects.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_VALUES_H
#define HUSK_PYTHON_EXTENSION_VALUES_H

#include <ATen/core/ivalue.h>
#include <pybind11/pybind11.h>

namespace husk::python {

std::vector<c10::IValue> toValues(const pybind11::list &arguments);
pybind11::list toObjects(const std::vector<c10::IValue> &values);

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_VALUES_H
