// Launches kernels through NVIDIA's driver, without linking against it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Devices/CUDADriver.h"

#include <c10/util/SmallVector.h>
#include <c10/util/StringUtil.h>

#include <bit>
#include <dlfcn.h>

namespace husk::runtime {

// Values of the enums in cuda.h.
static constexpr int kCapabilityMajor = 75, kCapabilityMinor = 76;
static constexpr int kErrorLog = 5, kErrorLogSize = 6;
static constexpr int kMaxDynamicSharedBytes = 8;
static constexpr int kProgrammaticSerialization = 6;

template <typename... Parts>
[[noreturn]] static void raise(const Parts &...parts) {
  throw DeviceError(c10::str(parts...));
}

template <typename... Parameters>
void CUDADriver::call(const Entry<Parameters...> &entry,
                      std::type_identity_t<Parameters>... arguments) const {
  if (int error = entry.function(arguments...)) {
    const char *text = nullptr;
    getErrorString.function(error, &text);
    raise(entry.name, " failed with CUDA error ", error, ": ",
          text ? text : "unknown");
  }
}

/// PyTorch sets a thread's context only when it first needs one, and may have
/// set that of another GPU.
class CUDADriver::ContextScope {
public:
  ContextScope(const CUDADriver &driver, const GPU &gpu) : driver(driver) {
    driver.call(driver.pushContext, gpu.context);
  }
  ContextScope(const ContextScope &) = delete;
  ContextScope &operator=(const ContextScope &) = delete;
  ~ContextScope() {
    Handle own = nullptr;
    driver.popContext.function(&own);
  }

private:
  const CUDADriver &driver;
};

CUDADriver::CUDADriver(const Lookup &lookup) {
  auto find = [&](auto &entry) {
    entry.function =
        reinterpret_cast<decltype(entry.function)>(lookup(entry.name));
    return entry.function != nullptr;
  };
  auto require = [&](auto &...entries) {
    ((find(entries) ||
      (raise("the CUDA driver lacks ", entries.name, "; update it"), false)),
     ...);
  };
  require(init, getErrorString, getDevice, getAttribute, retainContext,
          pushContext, popContext, loadModule, getFunction, setAttribute,
          launchKernel, getCapture);
  if (!find(getTorchStream))
    raise("the program has CUDA kernels, but this PyTorch was built without "
          "CUDA, or libtorch_cuda is not loaded");
  call(init, 0);
}

CUDADriver::GPU &CUDADriver::getGPU(c10::Device device) {
  if (!device.is_cuda())
    raise("the program has CUDA kernels, but its tensors are on ", device,
          "; move the model and its arguments to a GPU");
  std::scoped_lock lock(mutex);
  GPU &gpu = gpus[device.index()];
  if (gpu.context)
    return gpu;
  int handle = 0, major = 0, minor = 0;
  call(getDevice, &handle, device.index());
  call(getAttribute, &major, kCapabilityMajor, handle);
  call(getAttribute, &minor, kCapabilityMinor, handle);
  gpu.capability = 10 * major + minor;
  call(retainContext, &gpu.context, handle);
  return gpu;
}

CUDADriver::Handle CUDADriver::load(const GPUKernel &kernel, GPU &gpu,
                                    c10::Device device) {
  std::scoped_lock lock(mutex);
  if (auto found = gpu.functions.find(&kernel); found != gpu.functions.end())
    return found->second;
  if (gpu.capability < kernel.capability)
    raise("the program's kernels need sm_", kernel.capability,
          " or later, but ", device, " is sm_", gpu.capability);
  if (kernel.isSpecific && gpu.capability != kernel.capability)
    throw ForeignKernel(c10::str("the kernel ", kernel.name, " is for sm_",
                                 kernel.capability, " alone"));

  std::array<char, 2048> log{};
  std::array options = {kErrorLog, kErrorLogSize};
  std::array<void *, 2> values = {log.data(),
                                  std::bit_cast<void *>(log.size() - 1)};
  Handle module = nullptr, function = nullptr;
  try {
    call(loadModule, &module, kernel.ptx.c_str(), options.size(),
         options.data(), values.data());
  } catch (const DeviceError &error) {
    raise("the driver can't load the kernel ", kernel.name, " for sm_",
          kernel.capability, ": ", error.what(), log[0] ? "\n" : "",
          log.data());
  }
  call(getFunction, &function, module, kernel.name.c_str());
  call(setAttribute, function, kMaxDynamicSharedBytes,
       static_cast<int>(kernel.sharedBytes));
  return gpu.functions[&kernel] = function;
}

CUDADriver::Handle CUDADriver::getStream(c10::Device device) const {
  Handle stream = nullptr;
  if (getTorchStream.function(device.index(), &stream) != 0)
    raise("PyTorch has no current stream for ", device);
  return stream;
}

void CUDADriver::launch(const GPULaunch &launch) {
  const GPUKernel &kernel = launch.kernel;
  GPU &gpu = getGPU(launch.device);
  Handle stream = getStream(launch.device);
  ContextScope scope(*this, gpu);
  Handle function = load(kernel, gpu, launch.device);

  // The driver takes the address of each argument, and copies it.
  union Value {
    int32_t integer;
    void *pointer;
  };
  c10::SmallVector<Value, 12> values(launch.arguments.size());
  c10::SmallVector<void *, 12> addresses;
  for (const GPULaunch::Argument &argument : launch.arguments) {
    Value &value = values[addresses.size()];
    if (const auto *integer = std::get_if<int32_t>(&argument))
      value.integer = *integer;
    else
      value.pointer = std::get<std::span<std::byte>>(argument).data();
    addresses.push_back(&value);
  }
  LaunchAttribute early{kProgrammaticSerialization, {1}};
  LaunchConfig config{
      launch.grid, {kernel.threads, 1, 1}, kernel.sharedBytes, stream,
      &early,      launch.startsEarly};
  call(launchKernel, &config, function, addresses.data(), nullptr);
}

Driver::Stream CUDADriver::getCurrentStream(c10::Device device) {
  GPU &gpu = getGPU(device);
  Handle stream = getStream(device);
  ContextScope scope(*this, gpu);
  int status = 0;
  uint64_t capture = 0;
  call(getCapture, stream, &status, &capture, nullptr, nullptr, nullptr);
  return {stream, status ? std::optional(capture) : std::nullopt};
}

Driver &Driver::getCUDA() {
  // Never destroyed: a program may run while the process exits.
  static auto *instance = [] {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!cuda)
      raise("the program has CUDA kernels, but this machine has no CUDA "
            "driver (",
            dlerror(), ")");
    void *torch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return new CUDADriver([&](const char *name) {
      void *found = dlsym(cuda, name);
      return found || !torch ? found : dlsym(torch, name);
    });
  }();
  return *instance;
}

} // namespace husk::runtime
