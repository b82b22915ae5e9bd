// Launches kernels through NVIDIA's driver, without linking against it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_DEVICES_CUDADRIVER_H
#define HUSK_LIB_RUNTIME_DEVICES_CUDADRIVER_H

#include "husk/Runtime/Driver.h"

#include <functional>
#include <map>
#include <mutex>

namespace husk::runtime {

class CUDADriver final : public Driver {
public:
  /// Gives the address of a function of the driver or of libtorch, or null.
  using Lookup = std::function<void *(const char *name)>;
  explicit CUDADriver(const Lookup &lookup);

  /// `CUlaunchAttribute` and `CUlaunchConfig`.
  struct LaunchAttribute {
    int32_t id = 0;
    alignas(8) std::array<int32_t, 16> value{};
  };
  struct LaunchConfig {
    std::array<uint32_t, 3> grid, block;
    uint32_t sharedBytes;
    void *stream;
    const LaunchAttribute *attributes;
    uint32_t numAttributes;
  };

  bool isSimulated() const override { return false; }
  void launch(const GPULaunch &launch) override;
  Stream getCurrentStream(c10::Device device) override;

private:
  /// A context, module, function or stream.
  using Handle = void *;
  template <typename... Parameters>
  struct Entry {
    const char *name;
    int (*function)(Parameters...) = nullptr;
  };
  struct GPU {
    Handle context = nullptr;
    int capability = 0;
    std::map<const GPUKernel *, Handle> functions;
  };
  class ContextScope;

  /// Calls `entry`, and throws unless it succeeds.
  template <typename... Parameters>
  void call(const Entry<Parameters...> &entry,
            std::type_identity_t<Parameters>... arguments) const;
  GPU &getGPU(c10::Device device);
  Handle load(const GPUKernel &kernel, GPU &gpu, c10::Device device);
  Handle getStream(c10::Device device) const;

  // The signatures are those of cuda.h, with its enums as `int`.
  Entry<unsigned> init{"cuInit"};
  Entry<int, const char **> getErrorString{"cuGetErrorString"};
  Entry<int *, int> getDevice{"cuDeviceGet"};
  Entry<int *, int, int> getAttribute{"cuDeviceGetAttribute"};
  Entry<Handle *, int> retainContext{"cuDevicePrimaryCtxRetain"};
  Entry<Handle> pushContext{"cuCtxPushCurrent_v2"};
  Entry<Handle *> popContext{"cuCtxPopCurrent_v2"};
  Entry<Handle *, const void *, unsigned, int *, void **> loadModule{
      "cuModuleLoadDataEx"};
  Entry<Handle *, Handle, const char *> getFunction{"cuModuleGetFunction"};
  Entry<Handle, int, int> setAttribute{"cuFuncSetAttribute"};
  Entry<const LaunchConfig *, Handle, void **, void **> launchKernel{
      "cuLaunchKernelEx"};
  Entry<Handle, int *, uint64_t *, void *, void *, void *> getCapture{
      "cuStreamGetCaptureInfo_v2"};
  /// PyTorch's, from its stable C interface.
  Entry<int32_t, Handle *> getTorchStream{"aoti_torch_get_current_cuda_stream"};

  std::mutex mutex;
  /// Nothing is ever unloaded, since a CUDA graph may still launch it.
  std::map<c10::DeviceIndex, GPU> gpus;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_DEVICES_CUDADRIVER_H
