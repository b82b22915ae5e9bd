// Calls the runtime from Python.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_CALLS_H
#define HUSK_PYTHON_EXTENSION_CALLS_H

#include <c10/util/FunctionRef.h>

namespace husk::python {

/// Calls `body` without the GIL. PyTorch's errors and warnings become what they
/// would in eager, Husk's own become those of husk.errors, and the ways of
/// declining a call become husk._C's own.
void callRuntime(c10::function_ref<void()> body);

/// Makes `callRuntime` pass the runtime's warnings on.
void collectWarnings();

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_CALLS_H
