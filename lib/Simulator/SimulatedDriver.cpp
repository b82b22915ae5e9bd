// A driver that runs a program's PTX on the CPU.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Simulator/SimulatedDriver.h"

namespace husk::runtime {

void SimulatedDriver::launch(const GPULaunch &launch) try {
  const GPUKernel &kernel = launch.kernel;
  if (!launch.device.is_cpu())
    throw DeviceError("the simulator takes tensors on the CPU, not on " +
                      launch.device.str());
  simulator::Launch simulated{
      .grid = launch.grid,
      .block = {kernel.threads, 1, 1},
      .sharedBytes = kernel.sharedBytes,
      .arguments = {},
      .settled = {launch.settled.begin(), launch.settled.end()},
      .seed = seed++};
  for (const GPULaunch::Argument &argument : launch.arguments) {
    if (const auto *integer = std::get_if<int32_t>(&argument))
      simulated.arguments.emplace_back(int64_t{*integer});
    else
      simulated.arguments.emplace_back(std::get<simulator::Buffer>(argument));
  }
  std::vector<simulator::Counts> counts =
      modules.try_emplace(&kernel, kernel.ptx)
          .first->second.launch(kernel.name, simulated);
  if (!launch.isCheck)
    records.push_back({kernel.name, launch.grid, std::move(counts)});
} catch (const simulator::Fault &fault) {
  throw DeviceError(launch.kernel.name + ": " + fault.what());
}

} // namespace husk::runtime
