// The calls that the runtime makes to NVIDIA's driver, against a stand-in.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Devices/CUDADriver.h"

#include <c10/util/StringUtil.h>
#include <gtest/gtest.h>

using namespace husk::runtime;

namespace {

/// Two GPUs, of which the second is old. A handle is the address of its name.
struct Machine {
  std::array<std::string, 2> contexts = {"context0", "context1"};
  std::string stream = "stream", function = "function";
  std::vector<void *> contextStack;
  std::vector<std::string> calls;
  /// The function that fails, and the one that is missing.
  std::string failing, missing;
  int32_t integer = 0;
  void *pointer = nullptr;
};
// The driver's functions take no context, so this must be global.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
Machine machine;

int note(const std::string &name, const std::string &details = "") {
  machine.calls.push_back(name + details);
  return name == machine.failing ? 700 : 0;
}

const std::string &getName(void *handle) {
  return *static_cast<std::string *>(handle);
}

int load(void **, const void *ptx, unsigned count, int *options,
         void **values) {
  EXPECT_EQ(std::vector(options, options + count), std::vector({5, 6}));
  std::ranges::copy("line 1: bad", static_cast<char *>(values[0]));
  return note("load", c10::str(" ", static_cast<const char *>(ptx), " in ",
                               getName(machine.contextStack.at(0))));
}

int launch(const CUDADriver::LaunchConfig *config, void *function,
           void **arguments, void **) {
  machine.integer = *static_cast<int32_t *>(arguments[0]);
  machine.pointer = *static_cast<void **>(arguments[1]);
  std::string attributes;
  for (auto [id, value] : std::span(config->attributes, config->numAttributes))
    attributes += c10::str(" with ", id, "=", value[0]);
  return note("launch",
              c10::str(" ", getName(function), " ",
                       c10::Join("x", config->grid), " ", config->block[0], " ",
                       config->sharedBytes, " on ", getName(config->stream),
                       " in ", getName(machine.contextStack.at(0)),
                       attributes));
}

void *lookUp(const char *name) {
  auto erase = [](auto *function) {
    return reinterpret_cast<void *>(function);
  };
  // clang-format off
  std::map<std::string, void *> functions = {
    {"cuInit", erase(+[](unsigned) { return note("init"); })},
    {"cuGetErrorString", erase(+[](int, const char **text) { *text = "it broke"; return 0; })},
    {"cuDeviceGet", erase(+[](int *device, int index) { *device = index; return 0; })},
    {"cuDeviceGetAttribute", erase(+[](int *value, int which, int device) {
       *value = which == 75 ? 9 - 2 * device : 5 * device; return 0; })},
    {"cuDevicePrimaryCtxRetain", erase(+[](void **context, int device) {
       *context = &machine.contexts.at(device); return 0; })},
    {"cuCtxPushCurrent_v2", erase(+[](void *context) {
       machine.contextStack.push_back(context); return 0; })},
    {"cuCtxPopCurrent_v2", erase(+[](void **) { machine.contextStack.pop_back(); return 0; })},
    {"cuModuleLoadDataEx", erase(load)},
    {"cuModuleGetFunction", erase(+[](void **function, void *, const char *) {
       *function = &machine.function; return 0; })},
    {"cuFuncSetAttribute", erase(+[](void *, int which, int value) {
       return note("allow", c10::str(" ", which, " ", value)); })},
    {"cuLaunchKernelEx", erase(launch)},
    {"cuStreamGetCaptureInfo_v2", erase(+[](void *, int *status, uint64_t *id, void *, void *, void *) {
       *status = 1; *id = 7; return 0; })},
    {"aoti_torch_get_current_cuda_stream", erase(+[](int32_t, void **stream) {
       *stream = &machine.stream; return 0; })}};
  // clang-format on
  return name == machine.missing ? nullptr : functions.at(name);
}

struct CUDADriverTest : testing::Test {
  CUDADriverTest() { machine = {}; }
  ~CUDADriverTest() override { EXPECT_TRUE(machine.contextStack.empty()); }

  /// Launches twice, and gives the error, if any.
  std::string run(const char *device) try {
    const GPUKernel &kernel = GPUKernel::intern({"k", "text", 80, 128, 60000});
    std::array<GPULaunch::Argument, 2> arguments = {-7, std::span(buffer)};
    CUDADriver driver(lookUp);
    for (uint32_t blocks : {2, 5})
      driver.launch({kernel,
                     c10::Device(device),
                     {blocks, 3, 4},
                     arguments,
                     /*isCheck=*/false,
                     /*startsEarly=*/blocks == 5});
    return "";
  } catch (const DeviceError &error) {
    return error.what();
  }

  std::array<std::byte, 16> buffer{};
};

TEST_F(CUDADriverTest, LoadsOnceAndLaunchesOnTheCurrentStream) {
  EXPECT_EQ(run("cuda:0"), "");
  EXPECT_EQ(
      machine.calls,
      std::vector<std::string>(
          {"init", "load text in context0", "allow 8 60000",
           "launch function 2x3x4 128 60000 on stream in context0",
           "launch function 5x3x4 128 60000 on stream in context0 with 6=1"}));
  EXPECT_EQ(machine.integer, -7);
  EXPECT_EQ(machine.pointer, buffer.data());
  EXPECT_EQ(CUDADriver(lookUp).getCurrentStream(c10::Device("cuda:0")).capture,
            7U);
}

TEST_F(CUDADriverTest, RefusesAKernelForOneOlderArchitecture) {
  const GPUKernel &kernel = GPUKernel::intern(
      {.name = "k", .ptx = "text", .capability = 89, .isSpecific = true});
  EXPECT_THROW(
      CUDADriver(lookUp).launch({kernel, c10::Device("cuda:0"), {1, 1, 1}, {}}),
      ForeignKernel);
}

TEST_F(CUDADriverTest, NamesAnUnsuitableDevice) {
  EXPECT_EQ(run("cuda:1"),
            "the program's kernels need sm_80 or later, but cuda:1 is sm_75");
  EXPECT_NE(run("cpu").find("its tensors are on cpu"), std::string::npos);
}

TEST_F(CUDADriverTest, NamesTheCallThatFails) {
  machine.failing = "init";
  EXPECT_EQ(run("cuda:0"), "cuInit failed with CUDA error 700: it broke");
  machine.failing = "launch";
  EXPECT_EQ(run("cuda:0"),
            "cuLaunchKernelEx failed with CUDA error 700: it broke");
  machine.failing = "load";
  EXPECT_TRUE(run("cuda:0").ends_with("it broke\nline 1: bad"));
}

TEST_F(CUDADriverTest, NamesWhatIsMissing) {
  machine.missing = "cuLaunchKernelEx";
  EXPECT_EQ(run("cuda:0"), "the CUDA driver lacks cuLaunchKernelEx; update it");
  machine.missing = "aoti_torch_get_current_cuda_stream";
  EXPECT_NE(run("cuda:0").find("built without CUDA"), std::string::npos);
}

} // namespace
