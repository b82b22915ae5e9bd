// Calls the runtime from Python.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Calls.h"
#include "husk/Runtime/Executable.h"
#include "husk/Runtime/Program.h"

#include <torch/csrc/Exceptions.h>

namespace py = pybind11;
using namespace husk::runtime;

/// What the runtime has warned of during this thread's call.
static thread_local std::vector<std::string> pendingWarnings;

[[noreturn]] static void raise(const char *module, const char *name,
                               const py::object &value) {
  py::set_error(py::module_::import(module).attr(name), value);
  throw py::error_already_set();
}

/// A message may quote a path or a damaged file, and so need not be UTF-8.
static py::object getMessage(const std::exception &error) {
  return py::bytes(error.what()).attr("decode")("utf-8", "replace");
}

void husk::python::callRuntime(c10::function_ref<void()> body) {
  HANDLE_TH_ERRORS
  try {
    py::gil_scoped_release released;
    body();
  } catch (const NotApplicable &error) {
    raise("husk._C", "NotApplicable", getMessage(error));
  } catch (const RolledBack &error) {
    raise("husk._C", "RolledBack", getMessage(error));
  } catch (const DeviceError &error) {
    raise("husk.errors", "DeviceError", getMessage(error));
  } catch (const FileError &error) {
    raise("husk.errors", "FileError", getMessage(error));
  } catch (const InputError &error) {
    raise("husk.errors", "HuskError", getMessage(error));
  } catch (const LayoutsChanged &error) {
    raise("husk._C", "LayoutsChanged", py::bytes(error.measurements));
  }
  for (const std::string &message : std::exchange(pendingWarnings, {}))
    py::module_::import("warnings")
        .attr("warn")("husk: " + message,
                      py::module_::import("husk.errors").attr("HuskWarning"));
  END_HANDLE_TH_ERRORS_PYBIND
}

void husk::python::collectWarnings() {
  setWarningHandler(
      [](const std::string &message) { pendingWarnings.push_back(message); });
}
