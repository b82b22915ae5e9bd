// Loads and runs a saved program. This is the C++ API.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_RUNTIME_PROGRAM_H
#define HUSK_RUNTIME_PROGRAM_H

#include "husk/Runtime/Driver.h"
#include "husk/Runtime/Graphs.h"
#include "husk/Runtime/TensorFile.h"

#include <memory>
#include <optional>

namespace husk::runtime {

/// The program does not take these inputs. It has had no effect.
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Dimension {
  /// Dimensions with the same name have the same size. A fixed one has none.
  std::string name;
  int64_t min = 0, max = 0;
};

struct Input {
  /// Throws an `InputError` that says what is wrong with `tensor`.
  void check(const at::Tensor &tensor) const;

  std::string name;
  c10::ScalarType dtype = at::kFloat;
  std::vector<Dimension> shape;
  /// The bits that the example had. A tensor with others is copied.
  bool isConj = false, isNeg = false;
  /// Whether a call may leave it out. It is then zeros with the first input's
  /// sizes.
  bool isOptional = false;
};

/// A `.husk` file as data. Nothing here runs or maps its code.
class ProgramFile {
public:
  static ProgramFile read(const std::filesystem::path &path,
                          Loading loading = Loading::Read);
  /// Checks all but the weights against their checksums.
  static ProgramFile parse(const at::Tensor &bytes);
  /// Adds the version, and the checksum of each tensor. `manifest` is as below.
  static void write(const std::filesystem::path &path,
                    std::string_view manifest, NamedTensors tensors);

  /// The names of the tensors that do not match their checksums.
  std::vector<std::string> findDamage() const;

  bool isForGPU() const;

  /// Of the file. What follows is always in the terms of the newest.
  int version = 0;
  /// The schema's `Manifest`.
  std::string manifest;
  NamedTensors tensors;
  /// Where it was read from.
  std::filesystem::path path;
};

struct Model;

/// State of its own for the entry points of a program, whose weights it shares
/// and keeps alive. Sessions run side by side. Threads that share one take
/// turns, if there is any state.
class Session {
public:
  /// It goes on from the state that `other` has now.
  Session(const Session &other);
  Session &operator=(const Session &other) { return *this = Session(other); }
  Session(Session &&) noexcept;
  Session &operator=(Session &&) noexcept;
  ~Session();

  /// An output that is a number comes as a tensor with no dimensions. CUDA
  /// kernels go to `driver`, or if that is null to NVIDIA's. With `record`, a
  /// call that suits a CUDA graph is replayed as one from its second time on.
  NamedTensors run(const NamedTensors &inputs, const std::string &entry = "",
                   Driver *driver = nullptr,
                   const Graphs::Recorder &record = {});
  /// Gives the state, such as a cache of keys, the values that were saved.
  void reset();

  /// For a decoder from `husk compile`, the tokens in each of its sequences.
  std::vector<int64_t> getLengths() const;
  /// Forgets all but the first `length` tokens of such a sequence. If the model
  /// has recurrent state or a sliding window, it reads those again.
  void truncate(int64_t length, int64_t sequence = 0, Driver *driver = nullptr);

protected:
  explicit Session(std::shared_ptr<Model> model);
  const std::shared_ptr<Model> &getModel() const;

private:
  friend class Program;
  struct Impl;
  std::unique_ptr<Impl> impl;
};

/// The entry points and the weights of a file, and a first session.
class Program : public Session {
public:
  /// The file holds machine code, and so must be trusted like a shared library.
  /// A program for a GPU goes to `device`, or else to that of its first call.
  explicit Program(const std::filesystem::path &path,
                   std::optional<c10::Device> device = std::nullopt,
                   Loading loading = Loading::Read);
  explicit Program(const ProgramFile &file,
                   std::optional<c10::Device> device = std::nullopt);

  /// One with the state that was saved.
  Session session() const { return Session(getModel()); }

  const ProgramFile &getFile() const;
  bool isForGPU() const;
  /// The first is the one that an empty name stands for.
  std::vector<std::string> getEntryNames() const;
  const std::vector<Input> &getInputs(const std::string &entry = "") const;
  /// The dtype of the autocast that a call must be under, if any.
  std::optional<c10::ScalarType>
  getAutocast(const std::string &entry = "") const;
};

} // namespace husk::runtime

#endif // HUSK_RUNTIME_PROGRAM_H
