// Loads a program, packs its weights and runs it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Runtime/Executable.h"
#include "Function.h"
#include "Kernels.h"
#include "Operators.h"
#include "Packing.h"
#include "WeightCache.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <nlohmann/json.hpp>

namespace husk::runtime {
namespace {

/// A `husk.pack`.
struct PackSite {
  PackedWeight evaluate(c10::ArrayRef<at::Tensor> tensors) const;

  int64_t index = 0, rows = 0, columns = 0;
  const Function *recipe = nullptr;
  int64_t recipeId = 0;
  std::vector<Plane> planes;
  /// What the program was compiled for. Empty if nothing was known yet.
  Measurement expected;
  Registers sources;
  uint32_t result = 0;
};

} // namespace

PackedWeight PackSite::evaluate(c10::ArrayRef<at::Tensor> tensors) const {
  c10::impl::ExcludeDispatchKeyGuard plain(
      c10::autocast_dispatch_keyset |
      c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  std::vector<c10::IValue> results = recipe->finish(
      recipe->enter(std::vector<c10::IValue>(tensors.begin(), tensors.end())));
  WeightTerms terms{rows, columns, std::move(results.at(0)).toTensor(), {}};
  for (size_t position = 0; position < planes.size(); ++position)
    terms.planes[planes[position]] =
        std::move(results.at(position + 1)).toTensor();

  auto measured = measure(std::move(terms));
  if (auto *weight = std::get_if<MeasuredWeight>(&measured))
    return {{weight->layout.str(), ""}, pack(*weight)};
  return {{"", std::get<std::string>(measured)}, {}};
}

struct Executable::Impl {
  Impl(const Json &program, std::string_view image);
  Frame prepare(std::vector<c10::IValue> arguments);

  CodeMapping code;
  Function main;
  /// The arguments that the program writes to.
  Registers written;
  std::map<std::string, Function> recipes;
  std::vector<PackSite> sites;
  WeightCache weights;
};

Executable::Impl::Impl(const Json &program, std::string_view image)
    : code(image, program.at("kernels")), main(program.at("main"), code),
      written(main.decodeRegisters(program.at("main").at("written"))) {
  for (const Json &fields : program.at("main").at("packs")) {
    std::string name = fields.at("recipe");
    const Json &recipe = program.at("recipes").at(name);
    PackSite &site = sites.emplace_back();
    site.index = fields.at("index");
    site.rows = fields.at("rows");
    site.columns = fields.at("columns");
    site.recipe = &recipes.try_emplace(name, recipe, code).first->second;
    site.recipeId = WeightCache::identifyRecipe(
        Json::array({recipe.at("digest"), site.rows, fields.at("planes")})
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

Frame Executable::Impl::prepare(std::vector<c10::IValue> arguments) {
  Frame frame = main.enter(std::move(arguments));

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

std::vector<c10::IValue>
Executable::run(std::vector<c10::IValue> arguments) const {
  return impl->main.finish(impl->prepare(std::move(arguments)));
}

void Executable::prepare(std::vector<c10::IValue> arguments) const {
  impl->prepare(std::move(arguments));
}

size_t Executable::getPackedBytes() const {
  return impl->weights.getPackedBytes();
}

} // namespace husk::runtime
