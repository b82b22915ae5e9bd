// Notices the tensors whose memory is lent to other libraries.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Exports.h"
#include "husk/Runtime/Executable.h"

#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

/// Null if `object` is no tensor. This runs no Python.
static const at::Tensor *asTensor(py::handle object) {
  auto *type = reinterpret_cast<PyTypeObject *>(THPVariableClass);
  return PyObject_TypeCheck(object.ptr(), type)
             ? &THPVariable_Unpack(object.ptr())
             : nullptr;
}

static void noteIfTensor(py::handle object) {
  if (const at::Tensor *tensor = asTensor(object);
      tensor && tensor->has_storage())
    husk::runtime::noteExport(tensor->storage());
}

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
    noteIfTensor(arguments[next]);
  return capsule;
}

/// Programs import these by name, often before Husk. So the objects stay, and
/// get the quick entry point that a function with a tuple of arguments lacks.
static void watchDLPack(const py::module_ &torch) {
  for (const char *name : {"_to_dlpack", "_to_dlpack_versioned"}) {
    py::object function = torch.attr(name);
    if (PyCFunction_Check(function.ptr()) &&
        (PyCFunction_GetFlags(function.ptr()) & METH_VARARGS))
      reinterpret_cast<PyCFunctionObject *>(function.ptr())->vectorcall =
          exportAndNote;
  }
}

/// The method stays the same object too, with a definition that wraps its own.
static void watchNumPy(const py::module_ &torch) {
  using AnyFunction = void (*)();
  py::object method = torch.attr("TensorBase").attr("numpy");
  PyMethodDef *&definition =
      reinterpret_cast<PyMethodDescrObject *>(method.ptr())->d_method;
  static const auto convert = reinterpret_cast<PyCFunctionWithKeywords>(
      reinterpret_cast<AnyFunction>(definition->ml_meth));
  PyCFunctionWithKeywords convertAndNote =
      [](PyObject *tensor, PyObject *arguments, PyObject *keywords) {
        PyObject *array = convert(tensor, arguments, keywords);
        // The base is a tensor with the array's memory, which may be a copy.
        if (array)
          noteIfTensor(py::getattr(array, "base", py::none()));
        return array;
      };
  static PyMethodDef wrapper = *definition;
  wrapper.ml_meth = reinterpret_cast<PyCFunction>(
      reinterpret_cast<AnyFunction>(convertAndNote));
  definition = &wrapper;
}

/// A capsule holds its tensor in C++. So do the tensor's object, its views and
/// the node that sums its gradient; any other holder is taken for a capsule.
static void noteEarlierCapsules(const std::vector<py::handle> &tensors) {
  std::unordered_map<c10::TensorImpl *, size_t> numViews;
  for (py::handle object : tensors)
    if (const at::Tensor &tensor = *asTensor(object); tensor.is_view())
      ++numViews[tensor._base().unsafeGetTensorImpl()];
  for (py::handle object : tensors) {
    const at::Tensor &tensor = *asTensor(object);
    bool isSummed = !!torch::autograd::impl::try_get_grad_accumulator(tensor);
    if (tensor.use_count() >
        1 + numViews[tensor.unsafeGetTensorImpl()] + isSummed)
      noteIfTensor(object);
  }
}

/// The base of an array is a second tensor on the same storage, which none of
/// `objects`, those that the collector knows, holds.
static void noteEarlierArrays(const std::vector<py::handle> &tensors,
                              const py::list &objects) {
  std::unordered_map<c10::StorageImpl *, size_t> numTensors;
  for (py::handle object : tensors)
    ++numTensors[asTensor(object)->storage().unsafeGetStorageImpl()];
  std::unordered_set<PyObject *> unheld;
  for (py::handle object : tensors)
    if (const at::Tensor &tensor = *asTensor(object);
        !tensor.storage().resizable() && !tensor.is_view() &&
        tensor.use_count() == 1 &&
        numTensors[tensor.storage().unsafeGetStorageImpl()] > 1)
      unheld.insert(object.ptr());
  visitproc noteHolder = [](PyObject *held, void *set) {
    static_cast<decltype(unheld) *>(set)->erase(held);
    return 0;
  };
  for (py::handle object : objects)
    if (!unheld.empty())
      Py_TYPE(object.ptr())->tp_traverse(object.ptr(), noteHolder, &unheld);
  std::ranges::for_each(unheld, noteIfTensor);
}

void husk::python::watchExports() {
  py::module_ torch = py::module_::import("torch._C");
  watchDLPack(torch);
  watchNumPy(torch);

  // Husk is often loaded after the model. To take a tensor for lent that is not
  // costs time, and no more.
  py::list objects = py::module_::import("gc").attr("get_objects")();
  std::vector<py::handle> tensors;
  for (py::handle object : objects)
    if (const at::Tensor *tensor = asTensor(object);
        tensor && tensor->has_storage())
      tensors.push_back(object);
  noteEarlierCapsules(tensors);
  noteEarlierArrays(tensors, objects);
}
