// Turns the tensors of a weight into its packed copy.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/PackSite.h"
#include "Machine/Library.h"
#include "Weights/Contents.h"
#include "Weights/Packing.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace husk::runtime {

PackSite::PackSite(const schema::PackSiteT &own, size_t numRegisters,
                   Library &library)
    : index(own.index), rows(own.rows), columns(own.columns),
      recipe(&library.getFunction(own.recipe)), isSparse(own.is_sparse),
      device(own.device), sources(checkRegisters(own.sources, numRegisters)),
      result(checkRegisters({own.result}, numRegisters).front()) {
  std::string identity =
      c10::str(library.getEncoded(own.recipe).digest, rows, device, isSparse);
  for (Term term : own.planes) {
    Term owner = terms.size() < own.owners.size() ? own.owners[terms.size()]
                                                  : Term::Whole;
    terms.emplace_back(owner, term);
    identity += c10::str(EnumNameTerm(owner), EnumNameTerm(term));
  }
  recipeId = WeightCache::identifyRecipe(identity);
  if (own.layout)
    expected = PackedLayout::read(*own.layout);
  else if (own.obstacle)
    expected = Obstacle(*own.obstacle);
}

/// Of those `tensors` that could hold codes. One that is far smaller than the
/// largest is a table.
static int64_t countCodeBits(c10::ArrayRef<at::Tensor> tensors) {
  std::vector<int64_t> sizes = {0};
  for (const at::Tensor &tensor : tensors)
    if (!tensor.is_floating_point())
      sizes.push_back(8 * tensor.numel() * tensor.element_size());
  int64_t largest = std::ranges::max(sizes), total = 0;
  for (int64_t size : sizes)
    total += size > largest / 8 ? size : 0;
  return total ? total : INT64_MAX;
}

static PackedWeight packOn(c10::Device home, const PackSite &site,
                           c10::ArrayRef<at::Tensor> tensors) {
  std::vector<c10::IValue> results;
  for (const at::Tensor &tensor : tensors)
    results.emplace_back(moveTo(tensor, home));
  results = site.recipe->finish(
      site.recipe->enter(std::move(results), {.home = home}));

  at::Tensor codes = std::move(results.at(0)).toTensor();
  if (site.isSparse)
    return {PackedLayout{.coding = Coding::Sparse},
            packSparse(codes.reshape({site.rows, site.columns}))};

  bool isForGPU = site.device.is_cuda();
  WeightTerms terms{site.rows, site.columns, std::move(codes), {}, isForGPU};
  auto toPlane = [](Term term) { return static_cast<size_t>(term) - 1; };
  for (size_t position = 1; auto [owner, term] : site.terms) {
    at::Tensor &place =
        owner == Term::Whole ? terms.planes.at(toPlane(term))
        : term == Term::Codes
            ? terms.inner.at(toPlane(owner)).codes
            : terms.inner.at(toPlane(owner)).planes.at(toPlane(term));
    place = std::move(results.at(position++)).toTensor();
  }
  terms.sourceBits = countCodeBits(tensors);
  auto measured = measure(std::move(terms));
  auto *weight = std::get_if<MeasuredWeight>(&measured);
  if (!weight)
    return {std::get<Obstacle>(measured), {}};
  return {weight->layout, isForGPU ? packFragments(*weight) : pack(*weight)};
}

static std::string_view getFirstLine(const std::exception &error) {
  std::string_view message = error.what();
  return message.substr(0, message.find('\n'));
}

static PackedWeight packOnCPU(const PackSite &site,
                              c10::ArrayRef<at::Tensor> tensors) try {
  return packOn(c10::kCPU, site, tensors);
} catch (const RolledBack &error) {
  if (std::ranges::none_of(tensors, &at::Tensor::is_cuda))
    throw;
  return {Obstacle(Cause::CannotPack, Term::Whole, getFirstLine(error)), {}};
}

/// The GPU may lack an operator of the recipe, or the memory for its results.
static PackedWeight packForGPU(c10::Device gpu, const PackSite &site,
                               c10::ArrayRef<at::Tensor> tensors) {
  std::string cause;
  try {
    return packOn(gpu, site, tensors);
  } catch (const RolledBack &error) {
    cause = getFirstLine(error);
  } catch (const c10::OutOfMemoryError &error) {
    cause = getFirstLine(error);
  }
  warn(c10::str("a ", site.rows, " x ", site.columns,
                " weight is packed on the CPU, since ", gpu, " failed with '",
                cause, "'"));
  PackedWeight weight = packOnCPU(site, tensors);
  if (weight.bytes.defined())
    weight.bytes = weight.bytes.to(gpu);
  return weight;
}

PackedWeight PackSite::evaluate(c10::ArrayRef<at::Tensor> tensors) const {
  auto plain = belowAutograd();
  // Without a number, the GPU is that of the sources. In a simulation they have
  // none.
  const auto *onGPU = std::ranges::find_if(tensors, &at::Tensor::is_cuda);
  if (!device.is_cuda() || (!device.has_index() && onGPU == tensors.end()))
    return packOnCPU(*this, tensors);
  c10::Device gpu = device.has_index() ? device : onGPU->device();
  PackedWeight weight = packForGPU(gpu, *this, tensors);

  // Kernels on any stream may now read it, and need not wait for earlier ones.
  c10::Stream stream = c10::impl::VirtualGuardImpl(gpu.type()).getStream(gpu);
  stream.synchronize();
  weight.stream = stream;
  return weight;
}

void shareWithCurrentStream(const PackedWeight &weight) {
  if (!weight.stream || !weight.bytes.defined())
    return;
  c10::impl::VirtualGuardImpl streams(weight.stream->device_type());
  if (c10::Stream current = streams.getStream(weight.stream->device());
      current != weight.stream)
    streams.recordDataPtrOnStream(weight.bytes.storage().data_ptr(), current);
}

} // namespace husk::runtime
