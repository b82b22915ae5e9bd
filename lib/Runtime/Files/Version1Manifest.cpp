// Translates the manifest of a version 1 file to the schema.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Safetensors.h"
#include "Files/Store.h"
#include "Files/Version1.h"
#include "husk/Schema/Buffers.h"

#include <nlohmann/json.hpp>

namespace husk::runtime {

using Json = nlohmann::json;
using schema::append, schema::emplace;

static void translateSource(const Json &old, schema::SourceT &source) {
  using enum schema::SourceKind;
  source.kind = old.contains("input")    ? Input
                : old.contains("result") ? Result
                                         : Stored;
  if (source.kind == Stored)
    source.stored = old.at("stored");
  else
    source.position = old[source.kind == Input ? "input" : "result"];
}

static void translateVariant(const Json &old, schema::VariantT &variant) {
  variant.code = old.at("code");
  for (const Json &sizes : old.at("shapes"))
    sizes.get_to(append(variant.shapes).sizes);
  old.at("written").get_to(variant.written);
  for (const Json &source : old.at("arguments"))
    translateSource(source, append(variant.arguments));
  auto assign = [](schema::AssignmentT &own, const std::string &name,
                   const Json &source) {
    own.name = name;
    translateSource(source, emplace(own.source));
  };
  for (const auto &[name, source] : old.at("outputs").items())
    assign(append(variant.outputs), name, source);
  for (const Json &update : old.at("updates"))
    assign(append(variant.updates), update.at(0).at("stored"), update.at(1));
}

static void translateInput(const Json &old, schema::InputT &input) {
  input.name = old.at("name");
  input.dtype = translateDtype(old.at("dtype"));
  input.is_conj = old.value("conj", false);
  input.is_neg = old.value("neg", false);
  for (const Json &size : old.at("shape")) {
    schema::DimensionT &own = append(input.shape);
    own.name = size.is_number() ? "" : size.at("name");
    own.least = size.is_number() ? size : size.at("min");
    own.most = size.is_number() ? own.least : size.value("max", INT64_MAX);
  }
}

static void translateRow(const Json &old, schema::ReportRowT &row) {
  row.rows = old.at("shape").at(0);
  row.columns = old.at("shape").at(1);
  row.bits = old.at("bits").is_null() ? 0 : old["bits"].get<double>();
  for (auto [name, field] : {std::pair("name", &row.name),
                             {"source", &row.source},
                             {"kind", &row.kind},
                             {"format", &row.format},
                             {"kernel", &row.kernel},
                             {"reason", &row.reason},
                             {"op", &row.op},
                             {"op_source", &row.op_source}})
    if (!old.at(name).is_null())
      *field = old[name];
}

static void translateEntry(const Json &old, schema::EntryT &entry) {
  entry.name = old.at("name");
  entry.returns = old.at("returns").dump();
  for (const Json &input : old.at("inputs"))
    translateInput(input, append(entry.inputs));
  for (const Json &pair : old.at("parameters")) {
    schema::ParameterT &parameter = append(entry.parameters);
    parameter.name = pair.at(0);
    parameter.tree = pair.at(1).dump();
  }
  for (const auto &[name, type] : old.at("output_types").items()) {
    schema::OutputT &output = append(entry.outputs);
    output.name = name;
    if (!type.is_null())
      translateType(type, emplace(output.type));
  }
  for (const Json &row : old.at("products"))
    translateRow(row, append(entry.report));
  for (const Json &variant : old.at("variants"))
    translateVariant(variant, append(entry.variants));
}

schema::ManifestT translateManifest(std::string_view text,
                                    const NamedTensors &tensors) {
  const Json old = parseJson(text);
  schema::ManifestT manifest;
  manifest.target = old.at("target");
  old.at("state").get_to(manifest.state);
  old.at("packed").get_to(manifest.packed);
  for (const Json &entry : old.at("entries"))
    translateEntry(entry, append(manifest.entries));
  for (const auto &[name, type] : old.at("zeros").items()) {
    schema::StoredTensorT &zeros = append(manifest.zeros);
    zeros.name = name;
    translateType(type, emplace(zeros.type));
  }
  for (const auto &[name, fields] : old.at("tensors").items()) {
    schema::StoredTensorT &stored = append(manifest.tensors);
    stored.name = name;
    stored.crc32 = fields.at("crc32");
    schema::TensorTypeT &type = emplace(stored.type);
    // Version 1 has the layout as libtorch prints it.
    if (auto found = tensors.find(name); found != tensors.end())
      if (const at::Tensor &own = found->second;
          fields.at("layout") ==
          c10::str(own.scalar_type(), own.sizes(), own.strides(),
                   own.is_conj() ? "c" : "", own.is_neg() ? "n" : ""))
        type = describeStored(own);
  }
  return manifest;
}

} // namespace husk::runtime
