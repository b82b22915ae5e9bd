// The runtime as PyTorch operators, which need none of Python's headers.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Runtime/Executable.h"
#include "husk/Runtime/SimulatedDriver.h"

#include <torch/library.h>

using namespace husk::runtime;

static std::vector<std::unique_ptr<Executable>> &getPrograms() {
  static std::vector<std::unique_ptr<Executable>> programs;
  return programs;
}

/// Gives the number of the program.
static int64_t load(const std::string &program) {
  getPrograms().push_back(std::make_unique<Executable>(program));
  return std::ssize(getPrograms()) - 1;
}

static at::Tensor run(int64_t program, at::TensorList inputs, bool simulates) {
  SimulatedDriver simulator;
  return getPrograms()
      .at(program)
      ->run(std::vector<c10::IValue>(inputs.begin(), inputs.end()),
            simulates ? &simulator : nullptr)
      .at(0)
      .toTensor();
}

// NOLINTNEXTLINE(misc-use-anonymous-namespace)
TORCH_LIBRARY(husk_bundle, library) {
  library.def("load", load);
  library.def("run", run);
  library.def("unload_all", [] { getPrograms().clear(); });
  // A kernel that fails its check must not be timed as unfused.
  setWarningHandler(
      [](const std::string &message) { throw DeviceError(message); });
}
