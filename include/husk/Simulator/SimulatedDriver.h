// A driver that runs a program's PTX on the CPU.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_SIMULATOR_SIMULATEDDRIVER_H
#define HUSK_SIMULATOR_SIMULATEDDRIVER_H

#include "husk/Runtime/Driver.h"
#include "husk/Simulator/Simulator.h"

#include <map>

namespace husk::runtime {

/// A kernel can reach the tensors that it is given, and no other memory. One
/// thread at a time may use it.
class SimulatedDriver final : public Driver {
public:
  struct Record {
    std::string kernel;
    std::array<uint32_t, 3> grid;
    std::vector<simulator::Counts> counts;
  };

  /// `seed` decides the order in which blocks and threads run.
  explicit SimulatedDriver(uint64_t seed = 0) : seed(seed) {}

  bool isSimulated() const override { return true; }
  void launch(const GPULaunch &launch) override;
  Stream getCurrentStream(c10::Device device) override { return {}; }

  /// The launches so far, less those of checks.
  std::vector<Record> records;

private:
  uint64_t seed;
  std::map<const GPUKernel *, simulator::Module> modules;
};

} // namespace husk::runtime

#endif // HUSK_SIMULATOR_SIMULATEDDRIVER_H
