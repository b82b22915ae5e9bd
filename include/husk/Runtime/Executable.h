// Runs compiled programs, on libtorch alone.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_RUNTIME_EXECUTABLE_H
#define HUSK_RUNTIME_EXECUTABLE_H

#include "husk/Runtime/Driver.h"

#include <ATen/core/ivalue.h>

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace husk::runtime {

/// The program was traced for other sizes or values. It has had no effect.
struct NotApplicable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// An operator has failed, with the message of this error, and all that the
/// program had done is undone. Any other error leaves the earlier effects.
struct RolledBack : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Some weight does not have the layout that the program has a kernel for. The
/// program has had no effect; compile it again with these measurements.
struct LayoutsChanged : std::runtime_error {
  explicit LayoutsChanged(std::string measurements)
      : std::runtime_error("the weights need other kernels"),
        measurements(std::move(measurements)) {}

  /// The schema's `Measurements`, with one for each `husk.pack`.
  std::string measurements;
};

/// A loaded program. Several threads may run it at once. It keeps no reference
/// to the tensors that it is given.
class Executable {
public:
  /// `program` is the schema's `Executable`. It holds machine code, and so must
  /// be trusted like a shared library.
  explicit Executable(std::string_view program);
  ~Executable();

  /// Throws a `DeviceError` if this processor can't run the kernels.
  void checkProcessor() const;

  /// Takes and returns what the desugared entry function does. The caller has
  /// checked the program's guards. CUDA kernels go to `driver`, or if that is
  /// null to NVIDIA's, which is loaded only for a program that has any.
  std::vector<c10::IValue> run(std::vector<c10::IValue> arguments,
                               Driver *driver = nullptr) const;

  /// `run`, while the stream is captured in a graph that the caller drops if
  /// this throws. The graph gets none of the copies that serve to undo a run.
  std::vector<c10::IValue> record(std::vector<c10::IValue> arguments) const;

  /// Does the part of `run` that has no effect: it checks the sizes and packs
  /// the weights. It gives the packed copy for the index of each `husk.pack`.
  std::map<int64_t, at::Tensor>
  prepare(std::vector<c10::IValue> arguments) const;

  struct Packed {
    /// The schema's `Measurements`.
    std::string measurements;
    std::map<int64_t, at::Tensor> copies;
  };
  /// `prepare` for the weights `indices` alone, whether or not the program has
  /// kernels for their layouts. It reads no other weight's values.
  Packed pack(std::vector<c10::IValue> arguments,
              const std::set<int64_t> &indices) const;

  /// The index of each `husk.pack`.
  std::set<int64_t> listSites() const;

  /// The arguments that it writes to, and those that it packs weights from.
  const std::vector<uint32_t> &getWrittenArguments() const;
  std::vector<uint32_t> getWeightArguments() const;

  /// The memory that the packed copies of this program's weights take. Programs
  /// with the same weights share them.
  size_t getPackedBytes() const;

private:
  struct Impl;
  std::unique_ptr<Impl> impl;
};

/// Makes every program look at the contents of its weights before it next runs,
/// and pack again those that differ.
void invalidatePackedWeights();

/// Says that another library has been given the memory of `storage`. A weight
/// in such memory is compared on every run.
void noteExport(const c10::Storage &storage);

/// For this storage, that now happens only after `invalidatePackedWeights`.
void freezeStorage(const c10::Storage &storage);

/// Says who is told when a kernel is not used. By default that is `TORCH_WARN`.
/// Set it before any program runs.
void setWarningHandler(std::function<void(const std::string &)> handler);

} // namespace husk::runtime

#endif // HUSK_RUNTIME_EXECUTABLE_H
