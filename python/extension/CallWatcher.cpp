// Tells the tracer which functions a thread calls.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "CallWatcher.h"

namespace husk::python {

/// There is one trace at a time.
static CallWatcher *active = nullptr;

CallWatcher::CallWatcher(py::function onCode, py::function onBuiltin)
    : onCode(std::move(onCode)), onBuiltin(std::move(onBuiltin)),
      outerFunction(PyThreadState_Get()->c_profilefunc),
      outerObject(py::reinterpret_borrow<py::object>(
          PyThreadState_Get()->c_profileobj)) {
  if (active)
    throw std::logic_error("another trace is running");
  active = this;
  // With the outer object, `sys.getprofile()` goes on giving what it gave.
  PyEval_SetProfile(notify, outerObject.ptr());
}

void CallWatcher::stop() {
  if (PyThreadState_Get()->c_profilefunc == notify)
    PyEval_SetProfile(outerFunction, outerObject.ptr());
  active = nullptr;
}

int CallWatcher::notify(PyObject *outer, PyFrameObject *frame, int event,
                        PyObject *argument) {
  if (active->outerFunction &&
      active->outerFunction(outer, frame, event, argument) != 0)
    return -1;
  bool isBuiltin = event == PyTrace_C_CALL && PyCFunction_Check(argument);
  if (event != PyTrace_CALL && !isBuiltin)
    return 0;
  auto code = py::reinterpret_steal<py::object>(
      reinterpret_cast<PyObject *>(PyFrame_GetCode(frame)));
  Site site(code.ptr(),
            isBuiltin ? reinterpret_cast<PyCFunctionObject *>(argument)->m_ml
                      : nullptr);
  if (active->finished.contains(site))
    return 0;
  std::array arguments = {reinterpret_cast<PyObject *>(frame), argument};
  auto isFinished = py::reinterpret_steal<py::object>(PyObject_Vectorcall(
      (isBuiltin ? active->onBuiltin : active->onCode).ptr(), arguments.data(),
      1 + isBuiltin, nullptr));
  if (isFinished.ptr() == Py_True)
    active->finished.emplace(site, code);
  return isFinished ? 0 : -1;
}

} // namespace husk::python
