// Loads a program, packs its weights and runs it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Runtime/Executable.h"
#include "Library.h"
#include "Operators.h"
#include "PackSite.h"

#include <c10/core/DeviceGuard.h>
#include <nlohmann/json.hpp>

namespace husk::runtime {

struct Executable::Impl {
  Impl(const Json &program, std::string_view image);
  Frame prepare(std::vector<c10::IValue> arguments, Setting setting);
  std::vector<c10::IValue> run(std::vector<c10::IValue> arguments,
                               Setting setting);

  Library library;
  /// Whether it calls the GPU of its arguments just "cuda".
  bool followsArguments;
  Function main;
  /// The arguments that the program writes to.
  Registers written;
  std::vector<PackSite> sites;
  WeightCache weights;
};

Executable::Impl::Impl(const Json &program, std::string_view image)
    : library(program, image),
      followsArguments(program.value("follows_arguments", false)),
      main(program.at("main"), library),
      written(main.decodeRegisters(program.at("main").at("written"))) {
  for (const Json &fields : program.at("main").at("packs")) {
    std::string name = fields.at("recipe");
    const Json &recipe = program.at("recipes").at(name);
    PackSite &site = sites.emplace_back();
    site.index = fields.at("index");
    site.rows = fields.at("rows");
    site.columns = fields.at("columns");
    site.recipe = &library.getFunction("recipes", name);
    site.device = c10::Device(fields.at("device").get<std::string>());
    site.recipeId = WeightCache::identifyRecipe(
        Json::array({recipe.at("digest"), site.rows, fields.at("planes"),
                     fields.at("device")})
            .dump());
    for (const Json &planeName : fields.at("planes"))
      for (Plane plane : kPlanes)
        if (planeName == kPlaneNames[plane])
          site.planes.push_back(plane);
    site.expected = {fields.value("layout", ""), fields.value("obstacle", "")};
    site.sources = main.decodeRegisters(fields.at("in"));
    site.result = main.decodeRegisters(fields.at("out")).at(0);
  }
}

Frame Executable::Impl::prepare(std::vector<c10::IValue> arguments,
                                Setting setting) {
  Frame frame = main.enter(std::move(arguments), setting);

  // The compiler took different arguments for different storages.
  auto getStorage = [&](uint32_t index) {
    return frame[index].toTensor().storage().unsafeGetStorageImpl();
  };
  std::vector<c10::StorageImpl *> changing(written.size());
  std::ranges::transform(written, changing.begin(), getStorage);
  std::ranges::sort(changing);
  static const auto overwritten = std::make_shared<const PackedWeight>(
      PackedWeight{{"", "the program writes to the weight; do that outside the "
                        "compiled function"},
                   {}});

  std::vector<std::shared_ptr<const PackedWeight>> packed;
  std::vector<at::Tensor> sources;
  bool hasKernels = true;
  for (const PackSite &site : sites) {
    bool isChanging = false;
    sources.clear();
    for (uint32_t index : site.sources) {
      sources.push_back(frame[index].toTensor());
      isChanging |= std::ranges::binary_search(changing, getStorage(index));
    }
    const PackedWeight &weight = *packed.emplace_back(
        isChanging ? overwritten
                   : weights.get(site.index, site.recipeId, sources,
                                 [&] { return site.evaluate(sources); }));
    shareWithCurrentStream(weight);
    frame[site.result] = weight.bytes;
    hasKernels &= weight.measurement == site.expected;
  }
  if (hasKernels)
    return frame;

  std::map<int64_t, Measurement> measurements;
  for (size_t position = 0; position < sites.size(); ++position)
    measurements[sites[position].index] = packed[position]->measurement;
  throw LayoutsChanged(std::move(measurements));
}

/// Takes the first line off `text`.
static std::string_view takeLine(std::string_view &text) {
  size_t end = text.find('\n');
  TORCH_CHECK(end != std::string_view::npos, "the program is cut short");
  std::string_view line = text.substr(0, end);
  text.remove_prefix(end + 1);
  return line;
}

Executable::Executable(std::string_view program) {
  registerOperators();
  takeLine(program); // The caller's part.
  std::string_view instructions = takeLine(program);
  try {
    impl = std::make_unique<Impl>(Json::parse(instructions), program);
  } catch (const Json::exception &error) {
    TORCH_CHECK(false, "the program is malformed: ", error.what());
  }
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
Executable::Impl::run(std::vector<c10::IValue> arguments, Setting setting) {
  c10::OptionalDeviceGuard onDevice;
  if (followsArguments && !setting.home) {
    setting.driver = &setting.getDriver();
    if (std::optional<c10::Device> device = findGPU(arguments))
      onDevice.reset_device(*device);
  }
  return main.finish(prepare(std::move(arguments), setting));
}

std::vector<c10::IValue> Executable::run(std::vector<c10::IValue> arguments,
                                         Driver *driver) const {
  checkProcessor();
  Setting setting{.driver = driver};
  if (driver && driver->isSimulated())
    setting.home = c10::kCPU;
  return impl->run(std::move(arguments), setting);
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
