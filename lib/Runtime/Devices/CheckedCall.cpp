// Calls CUDA kernels, once they have agreed with the unfused computation.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Machine/Library.h"
#include "husk/Runtime/Executable.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

namespace husk::runtime {

/// Both sides round, and eager may do so more coarsely than the accuracy
/// contract allows a kernel. A wrong layout or a race gives errors near 1.
static constexpr double kTolerance = 0.03;
/// So that even a weight with one output gives a norm that means something. In
/// version 1 files an integer product is the GPU's own, which needs over 16.
static constexpr int64_t kProbeRows = 8, kIntegerProbeRows = 17;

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

  bool isTrusted(Callee callee, Frame &frame) const;
  bool check(const Function &callee, Frame &frame) const;
  at::Tensor makeProbe(const at::Tensor &input) const;

  /// The operands of a callee, and of `unfused`. Both begin with the input.
  Registers fusedIn, unfusedIn;
  uint32_t out;
  /// Null if there is nothing to compare with.
  const Function *unfused = nullptr;
  std::vector<Callee> callees;
  std::vector<int64_t> limits;
  int64_t weightRows;
  std::string description;
};

} // namespace

CheckedCall::CheckedCall(const Encoded &encoded,
                         const schema::CheckedCallT &call, Library &library)
    : fusedIn(encoded.operands), out(encoded.results.at(0)),
      limits(call.limits), weightRows(call.weight_rows),
      description(call.description) {
  if (!call.unfused.empty())
    unfused = &library.getFunction(call.unfused);
  for (const std::string &name : call.callees) {
    const Function &function = library.getFunction(name);
    callees.push_back({&function, &library.getVerdicts(function, unfused)});
  }
  size_t numSources = call.sources;
  TORCH_CHECK(numSources + 2 <= fusedIn.size() &&
                  limits.size() + 1 == callees.size(),
              "a call lacks operands or callees");
  fusedIn.resize(fusedIn.size() - numSources);
  unfusedIn.assign(encoded.operands.begin() + std::ssize(fusedIn),
                   encoded.operands.end());
  unfusedIn.insert(unfusedIn.begin(), fusedIn.front());
  unfusedIn.insert(unfusedIn.end(), fusedIn.begin() + 2, fusedIn.end());
}

static std::vector<c10::IValue> gather(Frame &frame, const Registers &in) {
  std::vector<c10::IValue> values;
  values.reserve(in.size());
  for (uint32_t index : in)
    values.push_back(frame[index]);
  return values;
}

/// The real input may be zeros, as in a warm-up, and would then prove nothing.
/// The user's random numbers are left alone.
at::Tensor CheckedCall::makeProbe(const at::Tensor &input) const {
  at::Generator generator = at::detail::createCPUGenerator();
  c10::DimVector sizes(input.sizes());
  sizes[0] =
      std::max(sizes[0], input.scalar_type() == at::kChar ? kIntegerProbeRows
                                                          : kProbeRows);
  at::Tensor probe;
  if (input.is_floating_point())
    probe = at::randn(sizes, generator, at::kFloat).div(4);
  else if (input.scalar_type() == at::kLong)
    probe = at::randint(weightRows, sizes, generator, at::kLong);
  else
    probe = at::randint(INT8_MIN, INT8_MAX, sizes, generator, at::kLong);
  return probe.to(input.device(), input.scalar_type());
}

/// The error in norm, over the elements that should be finite.
static double compare(const at::Tensor &actual, const at::Tensor &expected) {
  at::Tensor wanted = expected.cpu().to(at::kDouble);
  at::Tensor isLeftOut = wanted.isfinite().logical_not();
  auto getNorm = [&](const at::Tensor &values) {
    return values.masked_fill(isLeftOut, 0).norm().item<double>();
  };
  double difference = getNorm(actual.cpu().to(at::kDouble).sub(wanted));
  return difference == 0 ? 0 : difference / getNorm(wanted);
}

bool CheckedCall::check(const Function &callee, Frame &frame) const {
  auto plain = belowAutograd();
  RunContext context = frame.context;
  context.isCheck = true;
  Values fused = gather(frame, fusedIn), original = gather(frame, unfusedIn);
  // Some operators ask to write what they only read, which would put the packed
  // copy in doubt.
  for (c10::IValue &value : original)
    value = value.toTensor().clone();
  fused[0] = original[0] = makeProbe(fused[0].toTensor());

  at::Tensor expected;
  try {
    expected = unfused->call(std::move(original), context).toTensor();
  } catch (const std::exception &error) {
    // An operator that exists for one kind of device alone, in a program that
    // was traced on the other, leaves nothing to compare with.
    if (context.home || dynamic_cast<const c10::NotImplementedError *>(&error))
      return true;
    throw;
  }
  at::Tensor actual = callee.call(std::move(fused), context).toTensor();
  double error = compare(actual, expected);
  if (error <= (actual.is_floating_point() ? kTolerance : 0))
    return true;
  warn(c10::str(description, " differs from the unfused computation by ", error,
                " in norm on ",
                context.home ? "the simulator" : actual.device().str(),
                "; running it unfused"));
  return false;
}

bool CheckedCall::isTrusted(Callee callee, Frame &frame) const {
  c10::Device device = frame[fusedIn[0]].toTensor().device();
  std::scoped_lock lock(callee.verdicts->mutex);
  auto &agrees = callee.verdicts->agrees;
  if (auto found = agrees.find(device); found != agrees.end())
    return found->second;
  if (frame.context.getDriver().isCapturing(device)) {
    warn(description + " can't be checked while a CUDA graph is captured, so "
                       "the graph has it unfused; call it once before");
    return false;
  }
  bool verdict = check(*callee.function, frame);
  return agrees[device] = verdict;
}

void CheckedCall::operator()(Frame &frame) const {
  int64_t rows = frame[fusedIn[0]].toTensor().size(0);
  Callee callee =
      callees[std::ranges::lower_bound(limits, rows) - limits.begin()];
  frame[out] =
      !unfused || isTrusted(callee, frame)
          ? callee.function->call(gather(frame, fusedIn), frame.context)
          : unfused->call(gather(frame, unfusedIn), frame.context);
}

Action decodeCheckedCall(const Encoded &encoded, Library &library) {
  return CheckedCall(encoded, *encoded.action.AsCheckedCall(), library);
}

} // namespace husk::runtime
