// Loads a program, packs its weights and runs it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Runtime/Executable.h"
#include "Machine/Library.h"
#include "Machine/Operators.h"
#include "Weights/PackSite.h"
#include "husk/Schema/Buffers.h"

#include <c10/core/DeviceGuard.h>

namespace husk::runtime {

struct Executable::Impl {
  explicit Impl(const schema::ExecutableT &program);
  /// The sites that have been packed, and what has been found there.
  using Findings = std::vector<
      std::pair<const PackSite *, std::shared_ptr<const PackedWeight>>>;
  Findings pack(Frame &frame, c10::function_ref<bool(int64_t)> isWanted);
  static std::string encode(const Findings &findings);
  Frame prepare(std::vector<c10::IValue> arguments, RunContext context);
  std::vector<c10::IValue> run(std::vector<c10::IValue> arguments,
                               RunContext context);

  Library library;
  /// Whether it calls the GPU of its arguments just "cuda".
  bool followsArguments;
  Function main;
  /// The arguments that the program writes to.
  Registers written;
  std::vector<PackSite> sites;
  WeightCache weights;
};

Executable::Impl::Impl(const schema::ExecutableT &program)
    : library(program), followsArguments(program.follows_arguments),
      main(*program.main, library),
      written(checkRegisters(program.main->written, program.main->arguments)) {
  for (const auto &site : program.main->packs)
    sites.emplace_back(*site, program.main->registers, library);
}

Executable::Impl::Findings
Executable::Impl::pack(Frame &frame,
                       c10::function_ref<bool(int64_t)> isWanted) {
  // The compiler took different arguments for different storages.
  auto getStorage = [&](uint32_t index) {
    return frame[index].toTensor().storage().unsafeGetStorageImpl();
  };
  std::vector<c10::StorageImpl *> changing(written.size());
  std::ranges::transform(written, changing.begin(), getStorage);
  std::ranges::sort(changing);
  static const auto overwritten = std::make_shared<const PackedWeight>(
      PackedWeight{Obstacle(Cause::Overwritten), {}});

  Findings findings;
  findings.reserve(sites.size());
  std::vector<at::Tensor> sources;
  for (const PackSite &site : sites) {
    if (!isWanted(site.index))
      continue;
    bool isChanging = false;
    sources.clear();
    for (uint32_t index : site.sources) {
      sources.push_back(frame[index].toTensor());
      isChanging |= std::ranges::binary_search(changing, getStorage(index));
    }
    std::shared_ptr<const PackedWeight> weight =
        isChanging ? overwritten
                   : weights.get(site.index, site.recipeId, sources,
                                 [&] { return site.evaluate(sources); });
    shareWithCurrentStream(*weight);
    frame[site.result] = weight->bytes;
    findings.emplace_back(&site, std::move(weight));
  }
  return findings;
}

std::string Executable::Impl::encode(const Findings &findings) {
  schema::MeasurementsT all;
  for (const auto &[site, weight] : findings) {
    schema::MeasurementT &own = schema::append(all.weights);
    own.index = site->index;
    if (const auto *layout = std::get_if<PackedLayout>(&weight->measurement))
      layout->write(schema::emplace(own.layout));
    else
      std::get<Obstacle>(weight->measurement)
          .write(schema::emplace(own.obstacle));
  }
  return schema::toBytes(all);
}

Frame Executable::Impl::prepare(std::vector<c10::IValue> arguments,
                                RunContext context) {
  Frame frame = main.enter(std::move(arguments), context);
  Findings findings = pack(frame, [](int64_t) { return true; });
  for (const auto &[site, weight] : findings)
    if (weight->measurement != site->expected)
      throw LayoutsChanged(encode(findings));
  return frame;
}

Executable::Executable(std::string_view program) {
  registerOperators();
  auto decoded = schema::fromBytes<schema::ExecutableT>(program);
  TORCH_CHECK(decoded, "the program is malformed");
  impl = std::make_unique<Impl>(*decoded);
}

Executable::~Executable() = default;

void Executable::checkProcessor() const {
  if (!impl->library.obstacle.empty())
    throw DeviceError(impl->library.obstacle);
}

/// The one GPU that all tensors among `arguments` must be on.
static std::optional<c10::Device>
findGPU(const std::vector<c10::IValue> &arguments) {
  std::optional<c10::Device> found;
  for (const c10::IValue &argument : arguments) {
    if (!argument.isTensor())
      continue;
    c10::Device device = argument.toTensor().device();
    if (!device.is_cuda() || device != found.value_or(device))
      throw DeviceError(
          c10::str("the program was compiled for one GPU, but has a tensor on ",
                   device, found ? " and another on " + found->str() : "",
                   "; move the model and its arguments to one GPU"));
    found = device;
  }
  return found;
}

std::vector<c10::IValue>
Executable::Impl::run(std::vector<c10::IValue> arguments, RunContext context) {
  c10::OptionalDeviceGuard onDevice;
  if (followsArguments && !context.home) {
    context.driver = &context.getDriver();
    if (std::optional<c10::Device> device = findGPU(arguments))
      onDevice.reset_device(*device);
  }
  return main.finish(prepare(std::move(arguments), context));
}

std::vector<c10::IValue> Executable::run(std::vector<c10::IValue> arguments,
                                         Driver *driver) const {
  checkProcessor();
  RunContext context{.driver = driver};
  if (driver && driver->isSimulated())
    context.home = c10::kCPU;
  return impl->run(std::move(arguments), context);
}

std::vector<c10::IValue>
Executable::record(std::vector<c10::IValue> arguments) const {
  checkProcessor();
  return impl->run(std::move(arguments), {.isRecorded = true});
}

std::map<int64_t, at::Tensor>
Executable::prepare(std::vector<c10::IValue> arguments) const {
  Frame frame = impl->prepare(std::move(arguments), {});
  std::map<int64_t, at::Tensor> packed;
  for (const PackSite &site : impl->sites)
    if (const at::Tensor &bytes = frame[site.result].toTensor();
        bytes.defined())
      packed[site.index] = bytes;
  return packed;
}

Executable::Packed Executable::pack(std::vector<c10::IValue> arguments,
                                    const std::set<int64_t> &indices) const {
  Frame frame = impl->main.enter(std::move(arguments), {});
  Impl::Findings findings =
      impl->pack(frame, [&](int64_t index) { return indices.contains(index); });
  Packed packed{Impl::encode(findings), {}};
  for (const auto &[site, weight] : findings)
    if (weight->bytes.defined())
      packed.copies[site->index] = weight->bytes;
  return packed;
}

std::set<int64_t> Executable::listSites() const {
  std::set<int64_t> indices;
  for (const PackSite &site : impl->sites)
    indices.insert(site.index);
  return indices;
}

const std::vector<uint32_t> &Executable::getWrittenArguments() const {
  return impl->written;
}

std::vector<uint32_t> Executable::getWeightArguments() const {
  Registers all;
  for (const PackSite &site : impl->sites)
    all.insert(all.end(), site.sources.begin(), site.sources.end());
  return all;
}

size_t Executable::getPackedBytes() const {
  return impl->weights.getPackedBytes();
}

static std::function<void(const std::string &)> &getWarningHandler() {
  static std::function<void(const std::string &)> handler =
      [](const std::string &message) { TORCH_WARN("husk: ", message); };
  return handler;
}

void setWarningHandler(std::function<void(const std::string &)> handler) {
  getWarningHandler() = std::move(handler);
}

void warn(const std::string &message) { getWarningHandler()(message); }

} // namespace husk::runtime
