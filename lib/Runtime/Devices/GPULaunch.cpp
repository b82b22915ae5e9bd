// Launches a generated kernel on a GPU.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Machine/Library.h"
#include "husk/Support/Launches.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/InferenceMode.h>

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

/// Kernels of one stream run in order, and each leaves its counters at zero. A
/// graph can be replayed on any stream, and so has counters of its own.
static at::Tensor getCounters(Driver &driver, c10::Device device) {
  auto make = [&] {
    auto plain = belowAutograd();
    c10::InferenceMode normalTensors(false);
    return at::zeros({launches::kCounters},
                     at::TensorOptions(device).dtype(at::kInt));
  };
  if (driver.isSimulated())
    return make();
  struct Counters {
    std::optional<uint64_t> capture;
    at::Tensor tensor;
  };
  static std::mutex mutex;
  static auto *all =
      new std::map<std::tuple<c10::DeviceIndex, const void *, bool>, Counters>;
  auto [stream, capture] = driver.getCurrentStream(device);
  std::scoped_lock lock(mutex);
  Counters &own = (*all)[{device.index(), stream, capture.has_value()}];
  if (!own.tensor.defined() || own.capture != capture)
    own = {capture, make()};
  return own.tensor;
}

static bool isReady(const at::Tensor &tensor) {
  constexpr size_t kVectorBytes = 16;
  return isPlainMemory(tensor) &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % kVectorBytes ==
             0;
}

/// Asking for a writable pointer would count as a write to an input.
static std::span<std::byte> getMemory(const at::Tensor &tensor, bool isOutput) {
  const void *data =
      isOutput ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
  return {static_cast<std::byte *>(const_cast<void *>(data)), tensor.nbytes()};
}

Action decodeGPULaunch(const Encoded &encoded, Library &library) {
  constexpr size_t kAxes = 3;
  const schema::GPULaunchT &own = *encoded.action.AsGPULaunch();
  TORCH_CHECK(encoded.operands.size() > kAxes &&
                  encoded.operands.size() >= kAxes + own.outputs,
              "a launch lacks its grid");
  std::vector<uint32_t> settled = own.packed;
  for (uint32_t &position : settled)
    position -= kAxes;
  return [&kernel = library.getGPUKernel(own.kernel), in = encoded.operands,
          settled, firstOutput = encoded.operands.size() - own.outputs,
          counts = own.counts](Frame &frame) {
    std::array<uint32_t, kAxes> grid{};
    for (size_t axis = 0; axis < kAxes; ++axis)
      grid[axis] = toKernelInteger(frame[in[axis]], kernel);
    if (std::ranges::count(grid, 0))
      return;

    // The last operand is an output.
    c10::Device device = frame[in.back()].toTensor().device();
    Driver &driver = frame.context.getDriver();
    c10::SmallVector<GPULaunch::Argument, 24> arguments;
    // PyTorch hands their memory out again only behind this launch.
    c10::SmallVector<std::pair<size_t, at::Tensor>, 2> copies;
    auto plain = belowAutograd();
    for (size_t position = kAxes; position < in.size(); ++position) {
      const c10::IValue &value = frame[in[position]];
      if (value.isInt()) {
        arguments.emplace_back(toKernelInteger(value, kernel));
        continue;
      }
      const at::Tensor *tensor = &value.toTensor();
      if (tensor->device() != device)
        throw DeviceError(c10::str("a kernel has tensors on both ", device,
                                   " and ", tensor->device(),
                                   "; move them to one GPU"));
      if (!isReady(*tensor))
        tensor = &copies
                      .emplace_back(position,
                                    tensor->clone(at::MemoryFormat::Contiguous))
                      .second;
      arguments.emplace_back(getMemory(*tensor, position >= firstOutput));
    }
    at::Tensor counters = counts ? getCounters(driver, device) : at::Tensor();
    if (counts)
      arguments.emplace_back(getMemory(counters, /*isOutput=*/true));
    // A copy may be of the weight, and a check has copies too.
    bool startsEarly =
        kernel.awaits && copies.empty() && !frame.context.isCheck;
    driver.launch({kernel, device, grid, arguments, frame.context.isCheck,
                   startsEarly, settled});
    if (counts && driver.isSimulated() && counters.any().item<bool>())
      throw DeviceError(kernel.name + ": it has not left its counters at zero");
    for (const auto &[position, copy] : copies)
      if (position >= firstOutput)
        frame[in[position]].toTensor().copy_(copy);
  };
}

} // namespace husk::runtime
