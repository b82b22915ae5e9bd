// Notices the tensors that leave PyTorch through DLPack.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Exports.h"
#include "husk/Runtime/Executable.h"

#include <torch/csrc/autograd/python_variable.h>

static PyObject *exportAndNote(PyObject *function, PyObject *const *arguments,
                               size_t flags, PyObject *names) {
  Py_ssize_t count = PyVectorcall_NARGS(flags);
  py::tuple positional(count);
  py::dict keywords;
  for (Py_ssize_t next = 0; next < count; ++next)
    positional[next] = py::handle(arguments[next]);
  if (names)
    for (py::handle name : py::handle(names))
      keywords[name] = py::handle(arguments[count++]);
  PyObject *capsule =
      PyCFunction_Type.tp_call(function, positional.ptr(), keywords.ptr());
  for (Py_ssize_t next = 0; capsule && next < count; ++next)
    if (THPVariable_Check(arguments[next]))
      if (const at::Tensor &tensor = THPVariable_Unpack(arguments[next]);
          tensor.has_storage())
        husk::runtime::noteExport(tensor.storage());
  return capsule;
}

void husk::python::watchExports() {
  py::module_ torch = py::module_::import("torch._C");
  // Programs import these by name, often before Husk. So the objects stay, and
  // get the quick entry point that a function with a tuple of arguments lacks.
  for (const char *name : {"_to_dlpack", "_to_dlpack_versioned"}) {
    py::object function = torch.attr(name);
    if (PyCFunction_Check(function.ptr()) &&
        (PyCFunction_GetFlags(function.ptr()) & METH_VARARGS))
      reinterpret_cast<PyCFunctionObject *>(function.ptr())->vectorcall =
          exportAndNote;
  }
}
