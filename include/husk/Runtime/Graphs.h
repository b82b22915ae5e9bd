// Replays a program as CUDA graphs.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_RUNTIME_GRAPHS_H
#define HUSK_RUNTIME_GRAPHS_H

#include "husk/Runtime/Executable.h"

#include <mutex>
#include <optional>

namespace husk::runtime {

/// The graphs of one program: one for each set of sizes, captured at its second
/// call. Threads that share it take turns.
class Graphs {
public:
  using Values = std::vector<c10::IValue>;
  /// A graph holds the memory of its temporaries, so a program has only so
  /// many.
  static constexpr size_t kMaxCaptures = 32;

  struct Capture {
    std::function<void()> replay;
    /// Each replay overwrites them.
    Values results;
  };
  /// Captures `Executable::record` of these arguments, or gives nothing.
  /// libtorch has the means for that only in its CUDA build.
  using Recorder =
      std::function<std::optional<Capture>(const Executable &, const Values &)>;

  /// Why the caller must run the program itself.
  enum class Refusal : uint8_t { ThisCall, TooManySizes, TooManyMoves, Failed };

  /// `executable` must outlive it, and have no obstacle to a capture.
  explicit Graphs(const Executable &executable);
  ~Graphs();

  /// What `Executable::run` gives, in memory of its own.
  std::variant<Values, Refusal> run(const Values &arguments,
                                    const Recorder &record);

private:
  struct Graph;
  std::optional<Refusal> capture(Graph &graph, Values arguments,
                                 const Recorder &record);

  const Executable &executable;
  std::vector<uint32_t> weightArguments;
  std::mutex mutex;
  /// By all that a graph has built in, but the places of what it only reads.
  std::map<std::vector<int64_t>, std::unique_ptr<Graph>> graphs;
  size_t numCaptures = 0;
};

} // namespace husk::runtime

#endif // HUSK_RUNTIME_GRAPHS_H
