// Runs a saved program on one state, and keeps count of the tokens in that.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "API/Model.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>

#include <bit>

namespace husk::runtime {

/// The most tokens in one pass. A mask, and some models' scores, grow with this
/// times the context.
static constexpr int64_t kMaxPiece = 512;

namespace {
struct Sequence {
  int64_t length = 0;
  /// Its tokens, if the state can't forget some of them.
  std::vector<at::Tensor> pieces;
};
} // namespace

struct Session::Impl {
  using Inputs = std::vector<at::Tensor>;
  struct Call {
    const Entry &entry;
    c10::DeviceType device;
    Entry::Means means;
  };

  explicit Impl(std::shared_ptr<Model> shared)
      : model(std::move(shared)), sequences(model->sequences) {}

  void start(const Slots *source = nullptr);
  std::vector<int64_t> listSequences(const Inputs &inputs) const;
  NamedTensors append(const Call &call, const Inputs &inputs,
                      const std::vector<int64_t> &numbers);
  NamedTensors appendInPieces(const Call &call, Inputs inputs, int64_t number);
  NamedTensors appendAtOnce(const Call &call, const Inputs &inputs,
                            c10::IntArrayRef numbers);
  void erase(int64_t length, int64_t number);
  void truncate(int64_t length, int64_t number, Driver *driver);

  std::shared_ptr<Model> model;
  std::mutex mutex;
  /// Null before the first call, which may be what decides the device.
  std::shared_ptr<State> state;
  std::vector<Sequence> sequences;
  /// Whether an entry point has restarted the state since it was new.
  bool hasRestarted = false;
};

void Session::Impl::start(const Slots *source) {
  state = std::make_shared<State>(State{model->store.makeSlots(source), {}});
  for (const Entry &entry : model->entries)
    entry.addGraphs(*state);
}

/// Those that a call appends to or restarts.
std::vector<int64_t> Session::Impl::listSequences(const Inputs &inputs) const {
  if (sequences.size() == 1)
    return {0};
  at::Tensor given = inputs.back().cpu().contiguous();
  const int64_t *first = given.const_data_ptr<int64_t>();
  std::vector<int64_t> numbers(first, first + given.numel());
  for (int64_t number : numbers)
    if (number < 0 || number >= std::ssize(sequences) ||
        std::ranges::count(numbers, number) > 1)
      throw InputError(
          c10::str("the sequences must be different numbers from 0 to ",
                   sequences.size() - 1, ", not ", c10::IntArrayRef(numbers)));
  return numbers;
}

NamedTensors Session::Impl::appendAtOnce(const Call &call, const Inputs &inputs,
                                         c10::IntArrayRef numbers) {
  NamedTensors outputs = call.entry.run(inputs, call.device, call.means);
  for (int64_t row = 0; int64_t number : numbers) {
    sequences[number].length += inputs[0].size(-1);
    if (!model->lengths)
      sequences[number].pieces.push_back(inputs[0].narrow(0, row++, 1).clone());
  }
  return outputs;
}

/// A model that loops over its tokens, or over chunks of them, has variants for
/// only some lengths. One of those is a power of two.
NamedTensors Session::Impl::appendInPieces(const Call &call, Inputs inputs,
                                           int64_t number) {
  NamedTensors outputs;
  int64_t most = kMaxPiece;
  for (at::Tensor rest = inputs[0]; rest.size(-1) > 0;) {
    int64_t size = std::min(most, rest.size(-1));
    inputs[0] = rest.narrow(-1, 0, size);
    try {
      outputs = appendAtOnce(call, inputs, number);
      rest = rest.slice(-1, size);
    } catch (const NoVariant &) {
      if (size == 1)
        throw;
      most = static_cast<int64_t>(std::bit_floor<uint64_t>(size - 1));
    }
  }
  return outputs;
}

NamedTensors Session::Impl::append(const Call &call, const Inputs &inputs,
                                   const std::vector<int64_t> &numbers) {
  int64_t added = inputs.at(0).size(-1),
          context = call.entry.context.value_or(0);
  std::vector<int64_t> before;
  for (int64_t number : numbers)
    if (before.emplace_back(sequences[number].length) + added > context)
      throw InputError(c10::str(
          sequences.size() > 1 ? c10::str("in sequence ", number, ", ") : "",
          "the context of ", context, " tokens has ", before.back(),
          " already, and no room for ", added,
          " more; reset the program, or compile it with a larger --context"));
  // With one sequence, only an encoder-decoder has such an entry point.
  if (auto source = std::ranges::find_if(model->entries, &Entry::restarts);
      source != model->entries.end() && sequences.size() == 1 && !hasRestarted)
    throw InputError(c10::str("there is no source yet; call '", source->name,
                              "' before '", call.entry.name, "'"));
  if (added == 1)
    return appendAtOnce(call, inputs, numbers);

  NamedTensors outputs;
  try {
    for (int64_t row = 0; int64_t number : numbers) {
      Inputs own;
      for (const at::Tensor &input : inputs)
        own.push_back(input.narrow(0, row, 1));
      for (const auto &[name, tensor] : appendInPieces(call, own, number))
        outputs[name] = row ? at::cat({outputs[name], tensor}) : tensor;
      ++row;
    }
  } catch (...) {
    // A bad token in a later piece must not leave the earlier ones behind.
    for (size_t row = 0; row < numbers.size(); ++row)
      truncate(before[row], numbers[row], call.means.driver);
    throw;
  }
  return outputs;
}

/// Zeroes the keys and values past `length`. A mask alone would not hide one
/// that is NaN.
void Session::Impl::erase(int64_t length, int64_t number) {
  for (size_t slot : model->histories)
    state->slots[slot][number]
        .slice(1, length, sequences[number].length)
        .zero_();
}

void Session::Impl::truncate(int64_t length, int64_t number, Driver *driver) {
  Sequence &sequence = sequences[number];
  if (length == sequence.length)
    return;
  if (model->lengths) {
    erase(length, number);
    state->slots[*model->lengths][number].fill_(sequence.length = length);
    return;
  }
  auto appends = std::ranges::find_if(
           model->entries,
           [](const Entry &own) { return own.context.has_value(); }),
       restarts = std::ranges::find_if(model->entries, &Entry::restarts);
  if ((restarts != model->entries.end()) != (sequences.size() > 1))
    throw InputError("this program's state can't be cut back; start it again");
  Inputs inputs = {at::cat(sequence.pieces, -1).narrow(-1, 0, length)};
  c10::DeviceType device = inputs[0].device().type();
  const Graphs::Recorder none;
  if (sequences.size() == 1) {
    // The old state stays until the new one is whole.
    Impl fresh(model);
    fresh.start();
    fresh.appendInPieces({*appends, device, {*fresh.state, driver, none}},
                         inputs, number);
    state = std::move(fresh.state);
    sequences = std::move(fresh.sequences);
    return;
  }
  inputs.push_back(inputs[0].new_full({1}, number));
  restarts->run({inputs.back()}, device, {*state, driver, none});
  erase(0, number);
  sequence = {};
  appendInPieces({*appends, device, {*state, driver, none}}, inputs, number);
}

Session::Session(std::shared_ptr<Model> model)
    : impl(std::make_unique<Impl>(std::move(model))) {}

Session::Session(const Session &other) : Session(other.getModel()) {
  std::scoped_lock lock(other.impl->mutex);
  impl->sequences = other.impl->sequences;
  impl->hasRestarted = other.impl->hasRestarted;
  if (other.impl->state)
    impl->start(&other.impl->state->slots);
}

Session::Session(Session &&) noexcept = default;
Session &Session::operator=(Session &&) noexcept = default;
Session::~Session() = default;

const std::shared_ptr<Model> &Session::getModel() const { return impl->model; }

/// A call that names no sequences is for the first ones.
static NamedTensors nameSequences(const Entry &entry, NamedTensors inputs) {
  auto tokens = inputs.find(entry.inputs.front().name);
  if (tokens != inputs.end() && tokens->second.defined() &&
      tokens->second.dim() > 0)
    inputs.try_emplace(entry.inputs.back().name,
                       at::arange(tokens->second.size(0),
                                  at::device(tokens->second.device())));
  return inputs;
}

NamedTensors Session::run(const NamedTensors &inputs, const std::string &name,
                          Driver *driver, const Graphs::Recorder &record) {
  c10::NoGradGuard noGradients;
  Model &model = *impl->model;
  const Entry &entry = model.find(name);
  bool hasSequences =
      entry.context && model.sequences > 1 && !entry.inputs.empty();
  Impl::Inputs arranged =
      entry.arrange(hasSequences ? nameSequences(entry, inputs) : inputs);
  c10::DeviceType device = model.place(arranged, driver).type();
  std::unique_lock lock(impl->mutex);
  if (!impl->state)
    impl->start();
  std::shared_ptr<State> state = impl->state;
  Impl::Call call{entry, device, {*state, driver, record}};
  if (!model.store.hasState())
    lock.unlock();
  if (!entry.context && !(entry.restarts && model.sequences))
    return entry.run(arranged, device, call.means);
  std::vector<int64_t> numbers = impl->listSequences(arranged);
  if (entry.context)
    return impl->append(call, arranged, numbers);
  NamedTensors outputs = entry.run(arranged, device, call.means);
  for (int64_t number : numbers) {
    impl->erase(0, number);
    impl->sequences[number] = {};
  }
  impl->hasRestarted = true;
  return outputs;
}

void Session::reset() {
  std::scoped_lock lock(impl->mutex);
  if (impl->model->store.hasState())
    impl->state.reset();
  std::ranges::fill(impl->sequences, Sequence());
  impl->hasRestarted = false;
}

std::vector<int64_t> Session::getLengths() const {
  std::scoped_lock lock(impl->mutex);
  std::vector<int64_t> lengths(impl->sequences.size());
  std::ranges::transform(impl->sequences, lengths.begin(), &Sequence::length);
  return lengths;
}

void Session::truncate(int64_t length, int64_t sequence, Driver *driver) {
  c10::NoGradGuard noGradients;
  std::scoped_lock lock(impl->mutex);
  int64_t count = std::ssize(impl->sequences);
  if (count == 0)
    throw InputError(
        "only a decoder from `husk compile` has tokens to cut back");
  if (sequence < 0 || sequence >= count)
    throw InputError(c10::str("the sequence must be from 0 to ", count - 1,
                              ", not ", sequence));
  if (int64_t filled = impl->sequences[sequence].length;
      length < 0 || length > filled)
    throw InputError(c10::str("a sequence of ", filled,
                              " tokens can't be cut back to ", length));
  impl->truncate(length, sequence, driver);
}

} // namespace husk::runtime
