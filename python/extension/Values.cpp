// Between the arguments and results of a program, and Python objects.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Values.h"

#include <torch/csrc/autograd/python_variable.h>

namespace py = pybind11;

std::vector<c10::IValue> husk::python::toValues(const py::list &arguments) {
  std::vector<c10::IValue> values;
  values.reserve(arguments.size());
  for (py::handle argument : arguments) {
    if (PyLong_Check(argument.ptr()))
      values.emplace_back(argument.cast<int64_t>());
    else if (PyFloat_Check(argument.ptr()))
      values.emplace_back(argument.cast<double>());
    else if (PyType_IsSubtype(
                 Py_TYPE(argument.ptr()),
                 reinterpret_cast<PyTypeObject *>(THPVariableClass)))
      values.emplace_back(THPVariable_Unpack(argument.ptr()));
    else
      throw py::type_error("a program takes tensors and numbers");
  }
  return values;
}

static py::object toObject(const c10::IValue &value) {
  if (value.isTensor())
    return py::cast(value.toTensor());
  if (value.isBool())
    return py::bool_(value.toBool());
  return value.isInt() ? py::cast(value.toInt()) : py::cast(value.toDouble());
}

py::list husk::python::toObjects(const std::vector<c10::IValue> &values) {
  py::list objects;
  for (const c10::IValue &value : values)
    objects.append(toObject(value));
  return objects;
}
