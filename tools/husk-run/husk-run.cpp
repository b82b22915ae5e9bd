// husk-run: runs a saved program on the tensors of a safetensors file.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Runtime/Program.h"

#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <CLI/CLI.hpp>
#include <nlohmann/json.hpp>

#include <chrono>
#include <dlfcn.h>
#include <iostream>

using namespace husk::runtime;

namespace {
struct Options {
  std::string program, inputs, outputs, entry, device;
  int threads = 0, runs = 20;
  bool benchmarks = false, isJson = false, maps = false;
};
} // namespace

static NamedTensors moveTo(NamedTensors tensors, c10::Device device) {
  for (auto &[name, tensor] : tensors)
    tensor = tensor.to(device);
  return tensors;
}

static NamedTensors call(Program &program, const NamedTensors &inputs,
                         const Options &options) {
  NamedTensors outputs = program.run(inputs, options.entry);
  // Such a tensor only tells Python the sizes of a subclass.
  std::erase_if(outputs, [](auto &entry) { return entry.second.is_meta(); });
  return moveTo(std::move(outputs), c10::kCPU);
}

/// In milliseconds, sorted. Each run starts from the saved state.
static std::vector<double> measure(Program &program, const NamedTensors &inputs,
                                   const Options &options) {
  std::vector<double> times;
  for (int run = 0; run < options.runs; ++run) {
    program.reset();
    auto start = std::chrono::steady_clock::now();
    call(program, inputs, options);
    times.push_back(std::chrono::duration<double, std::milli>(
                        std::chrono::steady_clock::now() - start)
                        .count());
  }
  std::ranges::sort(times);
  return times;
}

static void run(const Options &options) {
  if (options.threads)
    at::set_num_threads(options.threads);
  Loading loading = options.maps ? Loading::Map : Loading::Read;
  ProgramFile file = ProgramFile::read(options.program, loading);
  // PyTorch's GPU operators are slow to load, and may not be installed.
  bool isForGPU = file.isForGPU();
  if (isForGPU)
    dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_GLOBAL);
  c10::Device device(!options.device.empty() ? options.device
                     : isForGPU              ? "cuda"
                                             : "cpu");
  Program program(file, device);
  if (std::optional<c10::ScalarType> dtype =
          program.getAutocast(options.entry)) {
    at::autocast::set_autocast_enabled(device.type(), true);
    at::autocast::set_autocast_dtype(device.type(), *dtype);
  }
  NamedTensors inputs;
  if (!options.inputs.empty())
    inputs = moveTo(TensorFile::read(options.inputs, loading).tensors, device);

  NamedTensors outputs = call(program, inputs, options);
  if (!options.outputs.empty())
    TensorFile{outputs, {}}.write(options.outputs);
  nlohmann::json report = {{"outputs", nlohmann::json::object()}};
  std::ostringstream text;
  for (const auto &[name, tensor] : outputs) {
    std::string dtype(c10::getDtypeNames(tensor.scalar_type()).first);
    report["outputs"][name] = {{"dtype", dtype},
                               {"shape", tensor.sizes().vec()}};
    text << name << ": " << dtype << tensor.sizes() << '\n';
  }
  if (options.benchmarks) {
    std::vector<double> times = measure(program, inputs, options);
    double median = times[times.size() / 2];
    report["benchmark"] = {{"runs", times.size()},
                           {"threads", at::get_num_threads()},
                           {"median_ms", median},
                           {"min_ms", times.front()},
                           {"max_ms", times.back()}};
    text << times.size() << " runs on " << at::get_num_threads()
         << " threads: median " << median << " ms, from " << times.front()
         << " to " << times.back() << " ms\n";
  }
  std::cout << (options.isJson ? report.dump() + '\n' : text.str());
}

int main(int argc, char **argv) {
  Options options;
  CLI::App app(
      "Runs a .husk file, which holds native code and must be trusted like a "
      "shared library. `husk inspect` lists its inputs.",
      "husk-run");
  app.add_option("program", options.program, "The .husk file")->required();
  app.add_option("inputs,-i,--inputs", options.inputs,
                 "A safetensors file with a tensor for each input");
  app.add_option("-o,--output", options.outputs,
                 "The safetensors file for the outputs");
  app.add_option("--entry", options.entry,
                 "The entry point (default: the first)");
  app.add_option("--device", options.device,
                 "Such as cuda:1 (default: the program's target)");
  app.add_option("--threads", options.threads,
                 "How many (default: PyTorch's choice)")
      ->check(CLI::Range(1, 4096));
  app.add_flag("--mmap", options.maps,
               "Map the files, and do not verify the weights");
  app.add_flag("--benchmark", options.benchmarks,
               "Run it again, and print the time");
  app.add_option("--runs", options.runs, "How often to run it again")
      ->check(CLI::Range(1, INT_MAX))
      ->capture_default_str();
  app.add_flag("--json", options.isJson, "Print JSON");
  try {
    app.parse(argc, argv);
    run(options);
    return EXIT_SUCCESS;
  } catch (const CLI::ParseError &error) {
    return app.exit(error) == EXIT_SUCCESS ? EXIT_SUCCESS : 2;
  } catch (const c10::Error &error) {
    std::cerr << "husk-run: " << error.what_without_backtrace() << '\n';
  } catch (const std::exception &error) {
    std::cerr << "husk-run: " << error.what() << '\n';
  }
  return EXIT_FAILURE;
}
