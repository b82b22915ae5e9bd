// Copies and hashes the memory that a tensor spans.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_WEIGHTS_CONTENTS_H
#define HUSK_LIB_RUNTIME_WEIGHTS_CONTENTS_H

#include <ATen/core/Tensor.h>

namespace husk::runtime {

/// `source` on `device`, with the same strides.
at::Tensor moveTo(const at::Tensor &source, c10::Device device);

/// A hash of the bytes that `source` spans, computed where they are.
size_t hashContents(const at::Tensor &source);

/// What that does with the bytes on a GPU. It runs on any device.
size_t hashWithOperators(const at::Tensor &bytes);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_WEIGHTS_CONTENTS_H
