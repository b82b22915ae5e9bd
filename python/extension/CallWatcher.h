// Tells the tracer which Python code a thread runs.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_CALLWATCHER_H
#define HUSK_PYTHON_EXTENSION_CALLWATCHER_H

#include <pybind11/pybind11.h>

#include <unordered_map>

namespace husk::python {

namespace py = pybind11;

/// A profile function for the thread that makes it. One written in Python would
/// cost a call for every call, and could not pass events on to a profiler that
/// is already there.
class CallWatcher {
public:
  /// `callback` gets the frame of each call, until it returns true for that
  /// frame's code. What it raises is raised by the call.
  explicit CallWatcher(py::function callback);

  /// Must be called, by the same thread.
  void stop();

private:
  static int notify(PyObject *outer, PyFrameObject *frame, int event,
                    PyObject *argument);

  py::function callback;
  /// The finished code objects, kept alive so that their addresses stay theirs.
  std::unordered_map<PyObject *, py::object> finished;
  Py_tracefunc outerFunction;
  py::object outerObject;
};

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_CALLWATCHER_H
