// Runs a loop on PyTorch's own thread pool.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_DEVICES_PARALLEL_H
#define HUSK_LIB_RUNTIME_DEVICES_PARALLEL_H

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>

namespace husk::runtime {

/// Calls `body(begin, end)` on pieces of the range from 0 to `count`.
///
/// `at::parallel_for` is inline, so it would use the OpenMP library of
/// whichever compiler built Husk, and start a second pool. This one is inside
/// libtorch.
template <typename Body>
void parallelFor(int64_t count, int64_t grain, Body body) {
  auto call = [](int64_t begin, int64_t end, void *context) {
    (*static_cast<Body *>(context))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, count, std::max<int64_t>(grain, 1), call,
                                 &body) == AOTI_TORCH_SUCCESS,
              "PyTorch's thread pool failed");
}

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_DEVICES_PARALLEL_H
