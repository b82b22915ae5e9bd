// What the runtime asks of a GPU, or of whatever stands in for one.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_RUNTIME_DRIVER_H
#define HUSK_RUNTIME_DRIVER_H

#include <c10/core/Device.h>

#include <array>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <variant>

namespace husk::runtime {

/// This machine can't run the program's kernels, or a call to the driver has
/// failed.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// The kernel is for one architecture alone, and the GPU has another.
struct ForeignKernel : DeviceError {
  using DeviceError::DeviceError;
};

/// Equal kernels are one object, which lives as long as the process. So a
/// driver can keep what it has loaded under the kernel's address.
struct GPUKernel {
  static const GPUKernel &intern(GPUKernel kernel);
  auto operator<=>(const GPUKernel &) const = default;

  std::string name, ptx;
  /// The least compute capability that runs it, such as 90.
  int capability = 0;
  /// Of a block.
  uint32_t threads = 0, sharedBytes = 0;
  /// Whether it waits by itself for the kernels before it, and until then reads
  /// only packed weights.
  bool awaits = false;
  /// Whether it runs on GPUs of exactly that capability.
  bool isSpecific = false;
};

struct GPULaunch {
  using Argument = std::variant<int32_t, std::span<std::byte>>;

  const GPUKernel &kernel;
  c10::Device device;
  std::array<uint32_t, 3> grid;
  std::span<const Argument> arguments;
  /// Whether it belongs to the check on the kernel's first use.
  bool isCheck = false;
  /// Whether it may start before the kernels before it have ended.
  bool startsEarly = false;
  /// The positions of the arguments that it may read until then.
  std::span<const uint32_t> settled = {};
};

/// Every method throws a `DeviceError` if it fails.
class Driver {
public:
  /// NVIDIA's driver, which is loaded on the first call.
  static Driver &getCUDA();
  virtual ~Driver() = default;

  /// Whether the CPU's memory stands in for the GPU's.
  virtual bool isSimulated() const = 0;
  /// Starts a kernel on PyTorch's current stream for its device.
  virtual void launch(const GPULaunch &launch) = 0;
  /// That stream, and the number of the graph that it is being captured in.
  struct Stream {
    const void *handle = nullptr;
    std::optional<uint64_t> capture;
  };
  virtual Stream getCurrentStream(c10::Device device) = 0;
};

} // namespace husk::runtime

#endif // HUSK_RUNTIME_DRIVER_H
