// Tells the tracer which Python code a thread runs.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "CallWatcher.h"

namespace husk::python {

/// There is one trace at a time.
static CallWatcher *active = nullptr;

CallWatcher::CallWatcher(py::function callback)
    : callback(std::move(callback)),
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
  if (event != PyTrace_CALL)
    return 0;
  auto code = py::reinterpret_steal<py::object>(
      reinterpret_cast<PyObject *>(PyFrame_GetCode(frame)));
  if (active->finished.contains(code.ptr()))
    return 0;
  auto isFinished = py::reinterpret_steal<py::object>(PyObject_CallOneArg(
      active->callback.ptr(), reinterpret_cast<PyObject *>(frame)));
  if (isFinished.ptr() == Py_True)
    active->finished.emplace(code.ptr(), code);
  return isFinished ? 0 : -1;
}

} // namespace husk::python
