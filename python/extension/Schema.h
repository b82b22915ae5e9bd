// Between the schema's bytes and the classes of husk._base.schema.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_SCHEMA_H
#define HUSK_PYTHON_EXTENSION_SCHEMA_H

#include <pybind11/pybind11.h>

namespace husk::python {

void bindSchema(pybind11::module_ &module);

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_SCHEMA_H
