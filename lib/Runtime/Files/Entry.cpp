// One entry point of a saved program.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Entry.h"
#include "Files/Disk.h"
#include "Machine/Instruction.h"
#include "husk/Schema/Buffers.h"
#include "husk/Support/PackedLayout.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ScalarOps.h>
#include <c10/util/strides.h>

namespace husk::runtime {

/// As the author of a program from hand-written IR would put them there. Any
/// other program holds its weights packed.
static std::string spellLayouts(const LayoutsChanged &error) {
  std::vector<std::string> all;
  auto found = schema::fromBytes<schema::MeasurementsT>(error.measurements);
  for (const auto &weight : found->weights) {
    if (!weight->layout) {
      all.push_back(c10::str("#husk.obstacle<",
                             EnumNameCause(weight->obstacle->cause), ">"));
      continue;
    }
    PackedLayout own = PackedLayout::read(*weight->layout);
    std::string text =
        c10::str("#husk.layout<bits = ", own.bits, ", group = ", own.group,
                 ", base = ", own.base, ", spacing = ", own.spacing,
                 ", coding = \"", getName(own.coding), '"');
    for (Plane plane : kPlanes)
      if (own.planes[plane] != PlaneType::Absent)
        text += c10::str(", ", kPlaneNames[plane], " = ",
                         getName(own.planes[plane]));
    for (Plane plane : kPlanes) {
      const CodedPlane &coded = own.coded[plane];
      if (!coded)
        continue;
      text +=
          c10::str(", coded_", kPlaneNames[plane], " = <bits = ", coded.bits,
                   ", coding = \"", getName(coded.coding), '"');
      for (auto [name, type] :
           {std::pair("scale", coded.scale), {"offset", coded.offset}})
        text += type == PlaneType::Absent
                    ? ""
                    : c10::str(", ", name, " = ", getName(type));
      text += ">";
    }
    if (own.run)
      text += c10::str(", run = ", own.run);
    if (const Book &book = own.book)
      text +=
          c10::str(", book = <columns = ", book.columns, ", bits = ", book.bits,
                   ", signs = ", book.signs, ", mirror = ", book.mirror, ">");
    all.push_back(c10::str(text, own.hasOrder ? ", order = true" : "",
                           own.hasFactors ? ", factors = true" : "", ">"));
  }
  return c10::Join(", ", all);
}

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
             label.empty() ? "; to let it vary, name it in dynamic_shapes, or "
                             "for a decoder's rows use husk compile --batch"
                           : "");
  }
}

using schema::SourceKind;

static Input decodeInput(const schema::InputT &own) {
  Input input{own.name,   decodeDtype(own.dtype), {}, own.is_conj,
              own.is_neg, own.is_optional};
  for (const auto &size : own.shape)
    input.shape.push_back({size->name, size->least, size->most});
  return input;
}

Entry::Entry(const schema::EntryT &fields, const NamedTensors &tensors,
             Store &store)
    : name(fields.name), restarts(fields.restarts) {
  for (const auto &input : fields.inputs)
    inputs.push_back(decodeInput(*input));
  if (fields.context)
    context = fields.context;
  auto decodeSource = [&](const schema::SourceT &source) -> Source {
    return {source.kind, source.kind == SourceKind::Stored
                             ? store.findSlot(source.stored)
                             : source.position};
  };
  for (const auto &own : fields.variants) {
    Variant &variant = variants.emplace_back();
    variant.executable =
        std::make_unique<Executable>(getBytes(tensors.at(own->code)));
    variant.executable->checkProcessor();
    variant.suitsGraph = own->suits_graph;
    for (const auto &shape : own->shapes)
      variant.shapes.push_back(shape->sizes);
    if (own->conditions)
      variant.conditions = Conditions(*own->conditions);
    variant.written = own->written;
    for (const auto &source : own->arguments)
      variant.arguments.push_back(decodeSource(*source));
    for (const auto &output : own->outputs)
      variant.outputs[output->name] = decodeSource(*output->source);
    for (const auto &update : own->updates)
      variant.updates.emplace_back(store.findSlot(update->name),
                                   decodeSource(*update->source));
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

void Entry::addGraphs(State &state) const {
  for (const Variant &variant : variants)
    if (variant.suitsGraph)
      state.graphs.try_emplace(variant.executable.get(), *variant.executable);
}

NamedTensors Entry::run(const Variant &variant,
                        const std::vector<at::Tensor> &given,
                        Means means) const {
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
    if (source.kind != SourceKind::Result)
      return (source.kind == SourceKind::Stored ? means.state.slots : plain)
          .at(source.position);
    const c10::IValue &value = results.at(source.position);
    return value.isTensor() ? value.toTensor()
                            : c10::scalar_to_tensor(value.toScalar());
  };
  arguments.reserve(variant.arguments.size());
  for (const Source &source : variant.arguments)
    arguments.push_back(source.kind == SourceKind::Number
                            ? c10::IValue(fetch(source).item())
                            : c10::IValue(fetch(source)));
  std::variant<Graphs::Values, Graphs::Refusal> outcome =
      Graphs::Refusal::ThisCall;
  if (variant.suitsGraph && means.record)
    outcome = means.state.graphs.at(variant.executable.get())
                  .run(arguments, means.record);
  results = outcome.index()
                ? variant.executable->run(std::move(arguments), means.driver)
                : std::get<0>(std::move(outcome));

  for (size_t position : variant.written)
    if (!plain.at(position).is_alias_of(given[position]))
      given[position].copy_(plain[position]);
  NamedTensors outputs;
  for (const auto &[output, source] : variant.outputs)
    outputs[output] = source.kind == SourceKind::Input
                          ? given.at(source.position)
                          : fetch(source);
  // One update may read what another replaces.
  std::vector<at::Tensor> replacements;
  replacements.reserve(variant.updates.size());
  for (const auto &[slot, source] : variant.updates)
    replacements.push_back(fetch(source).clone(at::MemoryFormat::Contiguous));
  for (size_t position = 0; position < replacements.size(); ++position)
    means.state.slots[variant.updates[position].first] = replacements[position];
  return outputs;
}

NamedTensors Entry::run(const std::vector<at::Tensor> &given,
                        c10::DeviceType device, Means means) const {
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
      return run(variant, given, means);
    } catch (const NotApplicable &error) {
      reason = c10::str(": it relies on ", error.what());
    } catch (const LayoutsChanged &error) {
      throw InputError(c10::str(
          "'", name, "' was compiled for other layouts than its weights have: ",
          spellLayouts(error)));
    }
  }
  if (broken && reason.empty())
    throw InputError(c10::str("'", name, "' can't take this call: ", *broken));
  throw NoVariant(c10::str("'", name, "' was not compiled for these inputs",
                           reason, "; export it with an example like them"));
}

} // namespace husk::runtime
