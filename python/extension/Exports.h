// Notices the tensors that leave PyTorch through DLPack.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_EXPORTS_H
#define HUSK_PYTHON_EXTENSION_EXPORTS_H

namespace husk::python {

/// From now on, tells the runtime of each such tensor. PyTorch itself leaves no
/// mark on one.
void watchExports();

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_EXPORTS_H
