// Replays a program as CUDA graphs.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Runtime/Graphs.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <bit>

namespace husk::runtime {

struct Graphs::Graph {
  /// Where each argument lay at the latest call.
  std::vector<int64_t> addresses;
  /// Its own copy of each argument that has been seen to move. It reads the
  /// others where they are, and so needs no reference to them.
  std::map<size_t, at::Tensor> copies;
  std::map<int64_t, at::Tensor> packed;
  std::optional<Capture> capture;
};

Graphs::Graphs(const Executable &executable)
    : executable(executable), weightArguments(executable.getWeightArguments()) {
  std::ranges::sort(weightArguments);
}

Graphs::~Graphs() = default;

static int64_t getAddress(const c10::IValue &value) {
  return value.isTensor()
             ? reinterpret_cast<intptr_t>(value.toTensor().const_data_ptr())
             : 0;
}

/// The numbers among `arguments`, and the sizes and strides of the others.
static std::vector<int64_t> listNumbers(const Graphs::Values &arguments) {
  std::vector<int64_t> numbers;
  for (const c10::IValue &value : arguments) {
    if (!value.isTensor()) {
      numbers.push_back(value.isInt()
                            ? value.toInt()
                            : std::bit_cast<int64_t>(value.toDouble()));
      continue;
    }
    for (c10::IntArrayRef extents :
         {value.toTensor().sizes(), value.toTensor().strides()})
      numbers.insert(numbers.end(), extents.begin(), extents.end());
  }
  return numbers;
}

static at::Tensor copyBits(at::Tensor tensor, const at::Tensor &like) {
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

/// All from the first element to the last, which can be copied whatever the
/// strides.
static at::Tensor getSpan(const at::Tensor &tensor) {
  auto count = static_cast<int64_t>(at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), /*itemsize=*/1));
  return tensor.as_strided({count}, {1});
}

/// Copies that the next replay leaves alone, and that share storages as
/// `results` do.
static Graphs::Values copyOut(Graphs::Values results) {
  std::map<const void *, c10::Storage> copies;
  for (c10::IValue &value : results) {
    if (!value.isTensor())
      continue;
    at::Tensor own = value.toTensor();
    c10::Storage &copy = copies[own.storage().unsafeGetStorageImpl()];
    if (!copy)
      copy =
          own.new_empty({0}, at::kByte).set_(own.storage()).clone().storage();
    value = copyBits(own.new_empty({0}).set_(copy, own.storage_offset(),
                                             own.sizes(), own.strides()),
                     own);
  }
  return results;
}

std::optional<Graphs::Refusal> Graphs::capture(Graph &graph, Values arguments,
                                               const Recorder &record) {
  graph.capture.reset();
  if (++numCaptures > kMaxCaptures)
    return Refusal::TooManyMoves;
  for (auto &[position, copy] : graph.copies) {
    c10::InferenceMode normalTensors(false);
    const at::Tensor &own = arguments[position].toTensor();
    copy = copyBits(own.new_empty_strided(own.sizes(), own.strides()), own);
    getSpan(copy).copy_(getSpan(own));
    arguments[position] = copy;
  }
  graph.capture = record(executable, arguments);
  return graph.capture ? std::optional<Refusal>() : Refusal::Failed;
}

std::variant<Graphs::Values, Graphs::Refusal>
Graphs::run(const Values &arguments, const Recorder &record) {
  // Another thread's call would overwrite the copies and the results.
  std::scoped_lock lock(mutex);
  c10::NoGradGuard noGradients;
  std::map<int64_t, at::Tensor> packed = executable.prepare(arguments);
  const std::vector<uint32_t> &written = executable.getWrittenArguments();
  std::vector<int64_t> key = listNumbers(arguments),
                       addresses(arguments.size());
  std::ranges::transform(arguments, addresses.begin(), getAddress);
  for (uint32_t position : written)
    key.push_back(addresses[position]);
  if (!graphs.contains(key)) {
    if (graphs.size() == kMaxCaptures)
      return Refusal::TooManySizes;
    // The first call loads and checks the kernels, which a capture could not.
    (graphs[key] = std::make_unique<Graph>())->addresses = addresses;
    return Refusal::ThisCall;
  }

  Graph &graph = *graphs[key];
  bool isCurrent =
      graph.capture &&
      std::ranges::equal(packed, graph.packed, [](auto &a, auto &b) {
        return getAddress(a.second) == getAddress(b.second);
      });
  std::map<size_t, at::Tensor> copies = graph.copies;
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (addresses[position] == graph.addresses[position] ||
        copies.contains(position))
      continue;
    isCurrent = false;
    // A weight's parts are never copied: their packed copy is found by where
    // they are.
    if (!std::ranges::binary_search(weightArguments, position))
      copies.try_emplace(position);
  }
  for (const auto &[position, copy] : copies)
    for (uint32_t other : written)
      if (arguments[position].toTensor().is_alias_of(
              arguments[other].toTensor()))
        return Refusal::ThisCall; // A copy would miss the program's own writes.
  graph.addresses = addresses;
  if (!isCurrent) {
    graph.copies = std::move(copies);
    graph.packed = std::move(packed);
    if (std::optional<Refusal> refusal = capture(graph, arguments, record))
      return *refusal;
  }

  for (const auto &[position, copy] : graph.copies)
    getSpan(copy).copy_(getSpan(arguments[position].toTensor()));
  const Capture &captured = graph.capture.value();
  captured.replay();
  // That has written behind PyTorch's back.
  for (uint32_t position : written) {
    const at::Tensor &tensor = arguments[position].toTensor();
    tensor.mutable_data_ptr();
    if (!tensor.is_inference())
      tensor.unsafeGetTensorImpl()->bump_version();
  }
  return copyOut(captured.results);
}

} // namespace husk::runtime
