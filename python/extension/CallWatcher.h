// Tells the tracer which functions a thread calls.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_CALLWATCHER_H
#define HUSK_PYTHON_EXTENSION_CALLWATCHER_H

#include <c10/util/hash.h>
#include <pybind11/pybind11.h>

#include <unordered_map>

namespace husk::python {

namespace py = pybind11;

/// A profile function for the thread that makes it. One written in Python would
/// cost a call for every call, and could not pass events on to a profiler that
/// is already there.
class CallWatcher {
public:
  /// `onCode` gets the frame of each call of Python code, until it returns true
  /// for that code. `onBuiltin` gets the caller's frame and the function for
  /// each call of one that is written in C, until it returns true for that
  /// pair. What they raise is raised in the place of the call.
  CallWatcher(py::function onCode, py::function onBuiltin);

  /// Must be called, by the same thread.
  void stop();

private:
  static int notify(PyObject *outer, PyFrameObject *frame, int event,
                    PyObject *argument);

  /// Some code, and the definition of a function that it calls, or null.
  using Site = std::pair<PyObject *, PyMethodDef *>;

  py::function onCode, onBuiltin;
  /// With each one's code, kept alive so that its address stays its own.
  std::unordered_map<Site, py::object, c10::hash<Site>> finished;
  Py_tracefunc outerFunction;
  py::object outerObject;
};

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_CALLWATCHER_H
