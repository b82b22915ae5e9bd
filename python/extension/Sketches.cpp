// Tensors without values, and the keys by which a trace knows a repeated call.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Sketches.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/python_symnode.h>

#include <bit>

namespace py = pybind11;

/// Where each hollow storage points, since a null pointer marks a wrapper.
static char nowhere;

static bool isHollow(const at::Tensor &tensor) {
  return tensor.has_storage() && tensor.storage()
                                         .unsafeGetStorageImpl()
                                         ->_mutable_data_ptr_no_checks()
                                         .get() == &nowhere;
}

/// A storage of the size of `like`. Asking for its memory is an error.
static c10::Storage makeHollowStorage(const c10::Storage &like,
                                      c10::Device device) {
  auto storage = c10::make_intrusive<c10::StorageImpl>(
      c10::StorageImpl::use_byte_size_t(), like.sym_nbytes(),
      c10::DataPtr(device.is_meta() ? nullptr : &nowhere, device),
      device.is_meta() ? like.allocator() : nullptr,
      /*resizable=*/device.is_meta());
  if (device.is_meta())
    storage->set_throw_on_mutable_data_ptr();
  else
    storage->release_data_and_set_meta_custom_data_ptr_error_msg_(
        "Husk has traced with this tensor, and has not computed its values");
  return {std::move(storage)};
}

/// A tensor like `model`, but in the storage of `base`, or in a new one without
/// values. That of a fake tensor is fake too.
static py::object imitate(py::handle model, py::handle base) {
  const at::Tensor &like = THPVariable_Unpack(model.ptr());
  c10::impl::ExcludeDispatchKeyGuard noHandlers(c10::python_ks);
  auto impl = like.unsafeGetTensorImpl()->shallow_copy_and_detach(
      c10::VariableVersion(0), /*allow_tensor_metadata_change=*/true);
  impl->set_storage_keep_dtype(
      base.is_none()
          ? makeHollowStorage(like.storage(), like.storage().device())
          : THPVariable_Unpack(base.ptr()).storage());
  auto made =
      py::reinterpret_steal<py::object>(THPVariable_Wrap(at::Tensor(impl)));
  if (!like.storage().device().is_meta())
    return made;
  py::handle(reinterpret_cast<PyObject *>(&PyBaseObject_Type))
      .attr("__setattr__")(made, "__class__", py::type::handle_of(model));
  made.attr("__dict__").attr("update")(model.attr("__dict__"));
  impl->set_python_dispatch(true);
  impl->set_python_custom_device(true);
  return made;
}

namespace {

/// Equal for arguments that differ in the contents of their tensors alone.
class Key {
public:
  void addTensor(const at::Tensor &tensor);
  /// Fails for a kind of value that it does not know.
  bool add(py::handle value);

  void addWord(uint64_t word) {
    words.append(reinterpret_cast<const char *>(&word), sizeof word);
  }
  py::tuple take() {
    objects.append(py::bytes(words));
    return objects;
  }

  /// The tensors and the symbolic integers, in order.
  py::list operands;

private:
  /// It precedes whatever is found among `objects`.
  static constexpr uint64_t kObject = uint64_t{1} << 63;

  void addObject(py::handle object) {
    addWord(kObject);
    objects.append(object);
  }
  void addExtent(const c10::SymInt &extent) {
    if (!extent.is_heap_allocated())
      return addWord(extent.as_int_unchecked());
    addObject(py::cast(extent).attr("node").attr("_expr"));
  }

  std::string words;
  py::list objects;
};

} // namespace

void Key::addTensor(const at::Tensor &tensor) {
  addWord(static_cast<uint64_t>(tensor.scalar_type()));
  addWord(tensor.is_conj());
  addWord(tensor.is_neg());
  addWord(tensor.dim());
  for (c10::SymIntArrayRef extents : {tensor.sym_sizes(), tensor.sym_strides()})
    for (const c10::SymInt &extent : extents)
      addExtent(extent);
  addExtent(tensor.sym_storage_offset());
}

bool Key::add(py::handle value) {
  PyObject *object = value.ptr();
  addWord(reinterpret_cast<uintptr_t>(Py_TYPE(object)));
  if (THPVariable_Check(object)) {
    const at::Tensor &tensor = THPVariable_Unpack(object);
    if (!tensor.has_storage() || tensor.is_nested() || tensor.is_conj() ||
        tensor.is_neg())
      return false;
    addTensor(tensor);
    addWord(tensor.key_set().raw_repr());
    addWord(tensor.requires_grad());
    operands.append(value);
  } else if (PyList_Check(object) || PyTuple_Check(object)) {
    addWord(py::len(value));
    for (py::handle item : value)
      if (!add(item))
        return false;
  } else if (PyFloat_CheckExact(object)) {
    addWord(std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(object)));
  } else if (PyLong_CheckExact(object) || PyBool_Check(object) ||
             value.is_none() || PyUnicode_CheckExact(object) ||
             THPDtype_Check(object) || THPDevice_Check(object) ||
             THPLayout_Check(object) || THPMemoryFormat_Check(object)) {
    addObject(value);
  } else if (torch::is_symint(value)) {
    addObject(value.attr("node").attr("_expr"));
    operands.append(value);
  } else {
    return false;
  }
  return true;
}

static py::object identifyCall(py::handle op, const py::tuple &arguments,
                               const py::dict &keywords) {
  Key key;
  key.addWord(reinterpret_cast<uintptr_t>(op.ptr()));
  key.addWord(c10::GradMode::is_enabled());
  key.addWord(c10::InferenceMode::is_enabled());
  if (!key.add(arguments))
    return py::none();
  for (auto [name, value] : keywords)
    if (!key.add(name) || !key.add(value))
      return py::none();
  return py::make_tuple(key.take(), key.operands);
}

void husk::python::bindSketches(py::module_ &module) {
  module.def("is_hollow", isHollow);
  module.def("imitate", imitate);
  module.def("make_hollow", [](const at::Tensor &like, c10::Device device) {
    c10::Storage storage = makeHollowStorage(like.storage(), device);
    c10::DispatchKeySet keys(
        c10::computeDispatchKey(like.scalar_type(), at::kStrided, device));
    auto made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage),
                                                         keys, like.dtype());
    made.unsafeGetTensorImpl()->set_sizes_and_strides(
        like.sizes(), like.strides(), like.storage_offset());
    return made;
  });
  module.def("identify_call", identifyCall);
  module.def("identify_layout", [](const at::Tensor &tensor) {
    Key key;
    key.addTensor(tensor);
    return key.take();
  });
}
