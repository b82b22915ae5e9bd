// One entry point of a saved program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_FILES_ENTRY_H
#define HUSK_LIB_RUNTIME_FILES_ENTRY_H

#include "Files/Conditions.h"
#include "Files/Store.h"
#include "husk/Runtime/Executable.h"
#include "husk/Runtime/Program.h"

namespace husk::runtime {

/// No variant of the entry point takes these sizes.
struct NoVariant : InputError {
  using InputError::InputError;
};

/// What the calls of one session change.
struct State {
  Slots slots;
  /// They have the addresses of the slots built in.
  std::map<const Executable *, Graphs> graphs;
};

class Entry {
public:
  /// What a call works on, and how it reaches the GPU.
  struct Means {
    State &state;
    Driver *driver;
    const Graphs::Recorder &record;
  };

  Entry(const schema::EntryT &fields, const NamedTensors &tensors,
        Store &store);

  /// `given` in the order of `inputs`. Throws an `InputError` if it does not
  /// fit.
  std::vector<at::Tensor> arrange(const NamedTensors &given) const;
  NamedTensors run(const std::vector<at::Tensor> &given, c10::DeviceType device,
                   Means means) const;
  /// Adds its graphs to `state`.
  void addGraphs(State &state) const;
  std::optional<c10::ScalarType> getAutocast() const {
    return variants.at(0).conditions.autocast;
  }

  std::string name;
  std::vector<Input> inputs;
  /// If set, each call appends the last dimension of its first input to the
  /// state, which has room for so many tokens.
  std::optional<int64_t> context;
  /// Whether each call forgets those tokens.
  bool restarts;

private:
  struct Source {
    schema::SourceKind kind;
    /// For a stored tensor, its slot.
    size_t position;
  };

  /// What was compiled for some of the sizes that the entry point takes.
  struct Variant {
    std::unique_ptr<Executable> executable;
    bool suitsGraph = false;
    /// For each input, its sizes, with -1 for any.
    std::vector<std::vector<int64_t>> shapes;
    Conditions conditions;
    std::vector<Source> arguments;
    /// The inputs that it writes to.
    std::vector<uint32_t> written;
    std::map<std::string, Source> outputs;
    /// The stored tensors that it replaces, and with what.
    std::vector<std::pair<size_t, Source>> updates;
  };

  NamedTensors run(const Variant &variant, const std::vector<at::Tensor> &given,
                   Means means) const;

  std::vector<Variant> variants;
};

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_FILES_ENTRY_H
