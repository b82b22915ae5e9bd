// Launches a generated kernel on a GPU.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Machine/Library.h"

#include <ATen/core/Tensor.h>

#include <mutex>
#include <set>
#include <utility>

namespace husk::runtime {

const GPUKernel &GPUKernel::intern(GPUKernel kernel) {
  static std::mutex mutex;
  static auto *kernels = new std::set<GPUKernel>;
  std::scoped_lock lock(mutex);
  return *kernels->insert(std::move(kernel)).first;
}

static int32_t toKernelInteger(const c10::IValue &value,
                               const GPUKernel &kernel) {
  if (!std::in_range<int32_t>(value.toInt()))
    throw DeviceError(c10::str("the size ", value.toInt(),
                               " is too large for the kernel ", kernel.name));
  return static_cast<int32_t>(value.toInt());
}

Action decodeGPULaunch(const Encoded &encoded, Library &library) {
  constexpr size_t kVectorBytes = 16;
  TORCH_CHECK(encoded.operands.size() > 3, "a launch lacks its grid");
  return [&kernel = library.getGPUKernel(encoded.action.AsGPULaunch()->kernel),
          in = encoded.operands](Frame &frame) {
    std::array<uint32_t, 3> grid{};
    for (size_t axis = 0; axis < grid.size(); ++axis)
      grid[axis] = toKernelInteger(frame[in[axis]], kernel);
    if (std::ranges::count(grid, 0))
      return;

    // The last operand is an output.
    c10::Device device = frame[in.back()].toTensor().device();
    c10::SmallVector<GPULaunch::Argument, 12> arguments;
    // PyTorch hands their memory out again only behind this launch.
    c10::SmallVector<at::Tensor, 2> copies;
    for (uint32_t index : std::span(in).subspan(grid.size())) {
      if (frame[index].isInt()) {
        arguments.emplace_back(toKernelInteger(frame[index], kernel));
        continue;
      }
      const at::Tensor *tensor = &frame[index].toTensor();
      if (tensor->device() != device)
        throw DeviceError(c10::str("a product has tensors on both ", device,
                                   " and ", tensor->device(),
                                   "; move them to one GPU"));
      if (!isPlainMemory(*tensor) ||
          reinterpret_cast<uintptr_t>(tensor->const_data_ptr()) % kVectorBytes)
        tensor =
            &copies.emplace_back(tensor->clone(at::MemoryFormat::Contiguous));
      // Asking for a writable pointer would count as a write to an input.
      arguments.emplace_back(
          std::span(static_cast<std::byte *>(
                        const_cast<void *>(tensor->const_data_ptr())),
                    tensor->nbytes()));
    }
    // A copy may be of the weight.
    bool startsEarly = kernel.awaits && copies.empty();
    frame.context.getDriver().launch(
        {kernel, device, grid, arguments, frame.context.isCheck, startsEarly});
  };
}

} // namespace husk::runtime
