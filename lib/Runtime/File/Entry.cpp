// One entry point of a saved program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Entry.h"
#include "Disk.h"
#include "Instruction.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <c10/util/strides.h>
#include <nlohmann/json.hpp>

namespace husk::runtime {

static std::string getName(c10::ScalarType dtype) {
  return c10::str("torch.", c10::getDtypeNames(dtype).first);
}

void Input::check(const at::Tensor &tensor) const {
  auto refuse = [](const auto &...parts) {
    throw InputError(c10::str(parts...));
  };
  if (!tensor.defined() || tensor.layout() != at::kStrided ||
      tensor.is_nested())
    refuse(name, " must be a dense tensor");
  if (tensor.scalar_type() != dtype)
    refuse(name, " must be ", getName(dtype), ", not ",
           getName(tensor.scalar_type()));
  if (tensor.dim() != std::ssize(shape))
    refuse(name, " must have ", shape.size(), " dimensions, not ",
           tensor.dim());
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const auto &[label, min, max] = shape[dim];
    if (int64_t size = tensor.size(dim); size < min || size > max)
      refuse("dimension ", dim, " of ", name, " must be ",
             min == max         ? c10::str(min)
             : max == INT64_MAX ? c10::str("at least ", min)
                                : c10::str("from ", min, " to ", max),
             ", not ", size,
             label.empty() ? "; to let it vary, name it in dynamic_shapes"
                           : "");
  }
}

static Input decodeInput(const Json &fields) {
  Input input{fields.at("name"),
              decodeDtype(fields.at("dtype")),
              {},
              fields.value("conj", false),
              fields.value("neg", false),
              fields.value("optional", false)};
  for (const Json &size : fields.at("shape"))
    input.shape.push_back(size.is_number()
                              ? Dimension{"", size, size}
                              : Dimension{size.at("name"), size.at("min"),
                                          size.value("max", INT64_MAX)});
  return input;
}

Entry::Entry(const Json &fields, const NamedTensors &tensors, Store &store)
    : name(fields.at("name")) {
  std::ranges::transform(fields.at("inputs"), std::back_inserter(inputs),
                         decodeInput);
  if (fields.contains("context"))
    context = fields["context"].get<int64_t>();
  auto decodeSource = [&](const Json &source) -> Source {
    if (source.contains("input"))
      return {.input = source["input"], .result = {}};
    if (source.contains("result"))
      return {.input = {}, .result = source["result"]};
    std::string stored = source.at("stored");
    return {{}, {}, &store.getSlot(stored)};
  };
  for (const Json &own : fields.at("variants")) {
    Variant &variant = variants.emplace_back();
    variant.executable =
        std::make_unique<Executable>(getBytes(tensors.at(own.at("code"))));
    variant.executable->checkProcessor();
    own.at("shapes").get_to(variant.shapes);
    if (own.contains("conditions"))
      variant.conditions = Conditions(own["conditions"]);
    own.at("written").get_to(variant.written);
    for (const Json &source : own.at("arguments"))
      variant.arguments.push_back(decodeSource(source));
    for (const auto &[output, source] : own.at("outputs").items())
      variant.outputs[output] = decodeSource(source);
    for (const Json &update : own.at("updates"))
      variant.updates.emplace_back(decodeSource(update.at(0)).stored,
                                   decodeSource(update.at(1)));
  }
}

std::vector<at::Tensor> Entry::arrange(const NamedTensors &given) const {
  auto refuse = [&](const std::string &problem) {
    std::vector<std::string> names(inputs.size());
    std::ranges::transform(inputs, names.begin(), &Input::name);
    throw InputError(c10::str(problem, "; the inputs of '", name, "' are ",
                              c10::Join(", ", names)));
  };
  for (const auto &[own, tensor] : given)
    if (!std::ranges::count(inputs, own, &Input::name))
      refuse(c10::str("there is no input '", own, "'"));

  std::vector<at::Tensor> arranged;
  std::map<std::string_view, int64_t> sizes;
  for (const Input &input : inputs) {
    auto found = given.find(input.name);
    if (found == given.end() && (!input.isOptional || arranged.empty()))
      refuse(c10::str("the input '", input.name, "' is missing"));
    const at::Tensor &tensor = arranged.emplace_back(
        found != given.end()
            ? found->second
            : arranged[0].new_zeros(arranged[0].sizes(), input.dtype));
    input.check(tensor);
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      const std::string &label = input.shape[dim].name;
      int64_t earlier =
          sizes.try_emplace(label, tensor.size(dim)).first->second;
      if (!label.empty() && earlier != tensor.size(dim))
        throw InputError(c10::str("dimension ", dim, " of ", input.name,
                                  " is '", label, "', so it must be ", earlier,
                                  ", not ", tensor.size(dim)));
    }
  }
  return arranged;
}

/// `tensor`, laid out as the inputs were when they were traced.
static at::Tensor makePlain(const at::Tensor &tensor, const Input &input) {
  if (!tensor.is_contiguous() || tensor._is_zerotensor() ||
      tensor.storage_offset() || tensor.is_conj() != input.isConj ||
      tensor.is_neg() != input.isNeg) {
    at::Tensor copy = tensor.new_empty(tensor.sizes());
    copy._set_conj(input.isConj);
    copy._set_neg(input.isNeg);
    return copy.copy_(tensor);
  }
  c10::DimVector strides = c10::contiguous_strides(tensor.sizes());
  return tensor.strides() == c10::IntArrayRef(strides)
             ? tensor
             : tensor.as_strided(tensor.sizes(), strides);
}

static bool mayOverlap(const at::Tensor &a, const at::Tensor &b) {
  auto endsBefore = [](const at::Tensor &first, const at::Tensor &second) {
    return std::cmp_less_equal(at::detail::computeStorageNbytes(
                                   first.sizes(), first.strides(),
                                   first.itemsize(), first.storage_offset()),
                               second.storage_offset() * second.element_size());
  };
  return a.is_alias_of(b) && !endsBefore(a, b) && !endsBefore(b, a);
}

NamedTensors Entry::run(const Variant &variant,
                        const std::vector<at::Tensor> &given,
                        Driver *driver) const {
  std::vector<at::Tensor> plain(given.size());
  std::ranges::transform(given, inputs, plain.begin(), makePlain);
  for (size_t position : variant.written)
    for (size_t other = 0; other < given.size(); ++other)
      if (mayOverlap(given.at(position), given[other]) &&
          !plain[position].is_alias_of(plain[other]))
        throw InputError(c10::str("the program writes to ",
                                  inputs[position].name, ", which overlaps ",
                                  inputs[other].name, "; clone one of them"));
  std::vector<c10::IValue> arguments, results;
  auto fetch = [&](const Source &source) -> at::Tensor {
    if (!source.result)
      return source.stored ? *source.stored : plain.at(*source.input);
    const c10::IValue &value = results.at(*source.result);
    return value.isTensor() ? value.toTensor()
                            : c10::scalar_to_tensor(value.toScalar());
  };
  arguments.reserve(variant.arguments.size());
  for (const Source &source : variant.arguments)
    arguments.emplace_back(fetch(source));
  results = variant.executable->run(std::move(arguments), driver);

  for (size_t position : variant.written)
    if (!plain.at(position).is_alias_of(given[position]))
      given[position].copy_(plain[position]);
  NamedTensors outputs;
  for (const auto &[output, source] : variant.outputs)
    outputs[output] = source.input ? given.at(*source.input) : fetch(source);
  // One update may read what another replaces.
  std::vector<at::Tensor> replacements;
  replacements.reserve(variant.updates.size());
  for (const auto &[slot, source] : variant.updates)
    replacements.push_back(fetch(source).clone(at::MemoryFormat::Contiguous));
  for (size_t position = 0; position < replacements.size(); ++position)
    *variant.updates[position].first = replacements[position];
  return outputs;
}

NamedTensors Entry::run(const std::vector<at::Tensor> &given,
                        c10::DeviceType device, Driver *driver) const {
  auto fits = [](const at::Tensor &tensor, const std::vector<int64_t> &shape) {
    return std::ranges::equal(tensor.sizes(), shape,
                              [](int64_t size, int64_t expected) {
                                return expected < 0 || size == expected;
                              });
  };
  std::string reason;
  std::optional<std::string> broken;
  for (const Variant &variant : variants) {
    if (!std::ranges::equal(given, variant.shapes, fits))
      continue;
    if (auto own = variant.conditions.findBroken(inputs, given, device)) {
      broken = broken ? broken : own;
      continue;
    }
    try {
      return run(variant, given, driver);
    } catch (const NotApplicable &error) {
      reason = c10::str(": it relies on ", error.what());
    }
  }
  if (broken && reason.empty())
    throw InputError(c10::str("'", name, "' can't take this call: ", *broken));
  throw InputError(c10::str("'", name, "' was not compiled for these inputs",
                            reason, "; export it with an example like them"));
}

} // namespace husk::runtime
