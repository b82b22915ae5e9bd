// Notices the tensors whose memory is lent to other libraries.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_PYTHON_EXTENSION_EXPORTS_H
#define HUSK_PYTHON_EXTENSION_EXPORTS_H

namespace husk::python {

/// Tells the runtime of each tensor that may have been lent so far, and of each
/// that is from now on. PyTorch itself leaves no mark on one that leaves
/// through DLPack, or on a mapped one that goes to NumPy.
void watchExports();

} // namespace husk::python

#endif // HUSK_PYTHON_EXTENSION_EXPORTS_H
