// Calls CUDA kernels, once they have agreed with the unfused computation.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Devices/Probes.h"
#include "Machine/Library.h"
#include "husk/Runtime/Executable.h"

#include <ATen/MemoryOverlap.h>

namespace husk::runtime {

/// Both sides round, and eager may do so more coarsely than the accuracy
/// contract allows a kernel. A wrong layout or a race gives errors near 1.
static constexpr double kTolerance = 0.03;

namespace {

/// A `husk.checked_call`.
class CheckedCall {
public:
  CheckedCall(const Encoded &encoded, const schema::CheckedCallT &call,
              Library &library);
  void operator()(Frame &frame) const;

private:
  using Values = std::vector<c10::IValue>;
  struct Callee {
    const Function *function;
    Verdicts *verdicts;
  };

  /// `shared`, with `own` after the input.
  static Values join(Values shared, const Values &own);
  Callee choose(const at::Tensor &input) const;
  bool isTrusted(Callee callee, Frame &frame) const;
  bool check(const Function &callee, Frame &frame) const;
  double compare(const Function &callee, const Values &probes,
                 Frame &frame) const;
  bool hasOverlap(Frame &frame) const;
  void noteWrites(Frame &frame) const;

  /// The first are the operands that both sides take, with the targets last.
  Registers shared, weights, sources, out;
  /// Null if there is nothing to compare with.
  const Function *unfused = nullptr;
  std::vector<Callee> callees;
  std::vector<int64_t> limits, dims;
  int64_t weightRows;
  bool saves;
  std::string description;
};

} // namespace

CheckedCall::CheckedCall(const Encoded &encoded,
                         const schema::CheckedCallT &call, Library &library)
    : shared(encoded.operands), out(encoded.results), limits(call.limits),
      dims(call.dims), weightRows(call.weight_rows), saves(call.saves),
      description(call.description) {
  if (!call.unfused.empty())
    unfused = &library.getFunction(call.unfused);
  for (const std::string &name : call.callees) {
    const Function &function = library.getFunction(name);
    callees.push_back({&function, &library.getVerdicts(function, unfused)});
  }
  TORCH_CHECK(size_t{1} + call.weights + call.sources + 2 * dims.size() <=
                      shared.size() &&
                  limits.size() + 1 == callees.size(),
              "a call lacks operands or callees");
  sources.assign(shared.end() - call.sources, shared.end());
  shared.resize(shared.size() - call.sources);
  auto first = shared.begin() + 1;
  weights.assign(first, first + call.weights);
  shared.erase(first, first + call.weights);
}

static std::vector<c10::IValue> gather(Frame &frame, const Registers &in) {
  std::vector<c10::IValue> values;
  values.reserve(in.size());
  for (uint32_t index : in)
    values.push_back(frame[index]);
  return values;
}

CheckedCall::Values CheckedCall::join(Values shared, const Values &own) {
  shared.insert(shared.begin() + 1, own.begin(), own.end());
  return shared;
}

double CheckedCall::compare(const Function &callee, const Values &probes,
                            Frame &frame) const {
  RunContext context = frame.context;
  context.isCheck = true;
  // Gives the results, and then the targets.
  auto run = [&](const Function &function, const Values &own) {
    Values given = probes;
    std::span targets = std::span(given).last(dims.size());
    for (c10::IValue &target : targets)
      target = target.toTensor().clone();
    Values results = function.call(join(given, own), context);
    results.insert(results.end(), targets.begin(), targets.end());
    return results;
  };
  // Some operators ask to write what they only read, which would put the packed
  // copy in doubt.
  Values original = gather(frame, sources), expected;
  for (c10::IValue &value :
       std::span(original).first(weightRows ? original.size() : 0))
    value = value.toTensor().clone();
  try {
    expected = run(*unfused, original);
  } catch (const DeviceError &) {
    throw;
  } catch (const std::exception &error) {
    // An operator that exists for one kind of device alone, in a program that
    // was traced on the other, leaves nothing to compare with.
    if ((context.home && weightRows) ||
        dynamic_cast<const c10::NotImplementedError *>(&error))
      return 0;
    throw;
  }
  Values actual = run(callee, gather(frame, weights));
  TORCH_CHECK(actual.size() == expected.size(),
              "two callees differ in their results");
  for (size_t number = 0, left = actual.size(); left; ++number, --left) {
    const at::Tensor &own = actual[number].toTensor();
    double error = measureError(own, expected[number].toTensor(),
                                left <= dims.size()
                                    ? probes[probes.size() - left].toTensor()
                                    : at::Tensor());
    if (!(error <= (own.is_floating_point() ? kTolerance : 0)))
      return error;
  }
  return 0;
}

bool CheckedCall::check(const Function &callee, Frame &frame) const try {
  auto plain = belowAutograd();
  Probes random;
  Values given = gather(frame, shared), probes = given;
  double error = 0;
  // The first call's mask may show a single key, and a random one shows no long
  // run of hidden ones.
  for (bool keepsMask : {false, true}) {
    if (error != 0 || (keepsMask && !weights.empty()))
      break;
    if (weightRows)
      probes[0] = random.drawRows(given[0].toTensor(), weightRows);
    for (size_t number = 0; !weightRows && number < given.size(); ++number)
      probes[number] = random.drawLike(given[number].toTensor(), keepsMask);
    error = compare(callee, probes, frame);
  }
  if (error != 0)
    warn(c10::str(description, " differs from the unfused computation by ",
                  error, " in norm on ",
                  frame.context.home ? "the simulator"
                                     : given[0].toTensor().device().str(),
                  "; running it unfused"));
  return error == 0;
} catch (const ForeignKernel &) {
  return false;
}

bool CheckedCall::isTrusted(Callee callee, Frame &frame) const {
  c10::Device device = frame[shared[0]].toTensor().device();
  std::scoped_lock lock(callee.verdicts->mutex);
  auto &agrees = callee.verdicts->agrees;
  if (auto found = agrees.find(device); found != agrees.end())
    return found->second;
  if (frame.context.getDriver().getCurrentStream(device).capture) {
    warn(description + " can't be checked while a CUDA graph is captured, so "
                       "the graph has it unfused; call it once before");
    return false;
  }
  // An empty tensor proves nothing.
  if (!weightRows && std::ranges::any_of(shared, [&](uint32_t index) {
        return frame[index].toTensor().numel() == 0;
      }))
    return false;
  bool verdict = check(*callee.function, frame);
  return agrees[device] = verdict;
}

/// A kernel does its reads and writes in any order.
bool CheckedCall::hasOverlap(Frame &frame) const {
  for (size_t target = shared.size() - dims.size(); target < shared.size();
       ++target) {
    for (size_t other = 0; other < target; ++other) {
      const at::Tensor &a = frame[shared[target]].toTensor(),
                       &b = frame[shared[other]].toTensor();
      if (a.is_alias_of(b) &&
          at::get_overlap_status(a, b) != at::MemOverlapStatus::No) {
        warn(description + " would write to memory that it also has as another "
                           "tensor; running it unfused");
        return true;
      }
    }
  }
  return false;
}

void CheckedCall::noteWrites(Frame &frame) const {
  for (size_t number = 0, first = shared.size() - dims.size();
       number < dims.size(); ++number) {
    const c10::IValue &target = frame[shared[first + number]],
                      &indices = frame[shared[first + number - dims.size()]];
    if (saves && !frame.context.isRecorded)
      frame.journal.saveTensor(target.toTensor(), "aten::index_copy_",
                               {target, dims[number], indices});
    else
      frame.journal.commit(/*declared=*/true);
    if (!target.toTensor().is_inference())
      target.toTensor().unsafeGetTensorImpl()->bump_version();
  }
}

CheckedCall::Callee CheckedCall::choose(const at::Tensor &input) const {
  if (limits.empty())
    return callees.front();
  int64_t rows = input.numel() / std::max<int64_t>(input.size(-1), 1);
  return callees[std::ranges::lower_bound(limits, rows) - limits.begin()];
}

void CheckedCall::operator()(Frame &frame) const {
  Callee callee = choose(frame[shared[0]].toTensor());
  bool isFused = !unfused || (callee.function != unfused &&
                              !hasOverlap(frame) && isTrusted(callee, frame));
  noteWrites(frame);
  Values results = (isFused ? callee.function : unfused)
                       ->call(join(gather(frame, shared),
                                   gather(frame, isFused ? weights : sources)),
                              frame.context);
  for (size_t number = 0; number < out.size(); ++number)
    frame[out[number]] = std::move(results.at(number));
}

Action decodeCheckedCall(const Encoded &encoded, Library &library) {
  return CheckedCall(encoded, *encoded.action.AsCheckedCall(), library);
}

} // namespace husk::runtime
