// Writes a program that holds no tensors as a .husk file.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Serialize.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Schema/Manifest.h"
#include "husk/Support/ProgramFormat.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/CRC.h"
#include "llvm/Support/EndianStream.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/JSON.h"

using namespace mlir;
using namespace husk;
using schema::append, schema::emplace, schema::ReferenceKind,
    schema::SourceKind;
namespace json = llvm::json;

static std::string spell(const json::Value &tree) {
  return llvm::formatv("{0}", tree);
}

/// The node of a value's tree for the tensor `name`.
static json::Value makeLeaf(StringRef name) {
  return json::Object{{"tensor", json::fixUTF8(name)}};
}

/// A number is an input without dimensions.
static LogicalResult addInput(func::FuncOp entry, BlockArgument argument,
                              schema::EntryT &out) {
  schema::VariantT &variant = *out.variants.front();
  Type type = argument.getType();
  auto tensor = dyn_cast<husk::TensorType>(type);
  std::string name = getArgumentName(entry, argument);
  if (tensor ? !tensor.isContiguous() : !type.isIntOrIndexOrFloat())
    return emitError(argument.getLoc(),
                     "a file takes contiguous tensors and numbers, but '")
           << name << "' is " << type;
  if (llvm::any_of(out.inputs,
                   [&](auto &other) { return other->name == name; }))
    return emitError(argument.getLoc(), "two inputs are called '")
           << name << "'";

  schema::InputT &input = append(out.inputs);
  input.name = name;
  input.dtype = type.isIndex()
                    ? schema::DType::I64
                    : serializeDType(tensor ? tensor.getElementType() : type);
  input.is_conj = tensor && tensor.getConj();
  input.is_neg = tensor && tensor.getNeg();
  std::vector<int64_t> &sizes = append(variant.shapes).sizes;
  sizes = serializeExtents(tensor ? tensor.getShape() : ArrayRef<int64_t>());
  for (auto [dim, size] : llvm::enumerate(sizes)) {
    schema::DimensionT &own = append(input.shape);
    own.name = size < 0 ? llvm::formatv("{0}.{1}", name, dim).str() : "";
    own.least = std::max<int64_t>(size, 0);
    own.most = size < 0 ? INT64_MAX : size;
  }
  schema::SourceT &source = append(variant.arguments);
  source.kind = tensor ? SourceKind::Input : SourceKind::Number;
  source.position = argument.getArgNumber();
  schema::ParameterT &parameter = append(out.parameters);
  parameter.name = name;
  parameter.tree = spell(makeLeaf(name));
  return success();
}

/// The outputs are what the call returns, and what it stores in objects. A
/// literal is none, and of a new object only its tensors are.
static void addOutputs(const schema::BoundaryT &boundary, schema::EntryT &out) {
  json::Array items;
  auto add = [&](const std::string &name, const schema::ReferenceT &value) {
    auto input = llvm::find_if(
        out.inputs, [&](auto &own) { return own->name == value.name; });
    bool isResult = value.kind == ReferenceKind::Result;
    if (!isResult &&
        (value.kind != ReferenceKind::Object || input == out.inputs.end()))
      return;
    schema::AssignmentT &assignment = append(out.variants.front()->outputs);
    assignment.name = append(out.outputs).name = name;
    schema::SourceT &source = emplace(assignment.source);
    source.kind = isResult ? SourceKind::Result : SourceKind::Input;
    source.position = isResult ? value.number : input - out.inputs.begin();
    if (isResult && boundary.results[value.number]->type)
      emplace(out.outputs.back()->type) = *boundary.results[value.number]->type;
    items.push_back(json::Array{json::fixUTF8(name), makeLeaf(name)});
  };
  for (auto [number, value] : llvm::enumerate(boundary.returns))
    add(boundary.returns.size() == 1 ? "output"
                                     : "output." + std::to_string(number),
        *value);
  for (const auto &rebuild : boundary.rebuilds)
    if (rebuild->data)
      add(rebuild->name, *rebuild->data);
  for (const auto &writeback : boundary.writebacks)
    for (auto [key, value] : llvm::zip(writeback->keys, writeback->values))
      add(writeback->target->name + "." + key->name, *value);
  json::Value tree = items.size() == 1
                         ? makeLeaf(out.outputs.front()->name)
                         : json::Object{{"object", "builtins.dict"},
                                        {"items", std::move(items)}};
  out.returns = spell(tree);
}

static uint32_t computeChecksum(StringRef bytes) {
  return llvm::crc32(llvm::arrayRefFromStringRef(bytes));
}

/// As a safetensors file of two tensors of bytes.
static void writeContainer(schema::ManifestT &manifest, StringRef code,
                           raw_ostream &stream) {
  schema::StoredTensorT &stored = append(manifest.tensors);
  stored.name = manifest.entries.front()->variants.front()->code;
  stored.crc32 = computeChecksum(code);
  schema::TensorTypeT &type = emplace(stored.type);
  type.dtype = schema::DType::U8;
  type.shape = {std::ssize(code)};
  type.strides = {1};
  std::string listed = schema::toBytes(manifest);

  auto describe = [](size_t start, size_t size) {
    return json::Object{{"dtype", "U8"},
                        {"shape", json::Array{size}},
                        {"data_offsets", json::Array{start, start + size}}};
  };
  std::string header = spell(json::Object{
      {"__metadata__",
       json::Object{
           {format::kVersionKey, std::to_string(format::kVersion)},
           {format::kChecksumKey, std::to_string(computeChecksum(listed))}}},
      {stored.name, describe(0, code.size())},
      {format::kManifest, describe(code.size(), listed.size())}});
  llvm::support::endian::write<uint64_t>(stream, header.size(),
                                         llvm::endianness::little);
  stream << header << code << listed;
}

LogicalResult husk::exportFile(ModuleOp module, const CodeImage &image,
                               const PTXKernels &ptx, raw_ostream &stream) {
  func::FuncOp entry = getEntryFunction(module);
  schema::BoundaryT boundary;
  if (!entry || failed(serializeBoundary(entry, boundary)))
    return failure();
  for (PackOp pack : entry.getOps<PackOp>())
    if (!pack.getLayout())
      return emitError(pack.getLoc(),
                       "a file needs a #husk.layout for this weight in "
                       "the module's husk.layouts; or pass --fuse=false");
  FailureOr<std::string> code = serializeExecutable(entry, image, ptx);
  if (failed(code))
    return failure();

  schema::ManifestT manifest;
  bool isForGPU = llvm::any_of(entry.getArgumentTypes(), [](Type type) {
    auto tensor = dyn_cast<husk::TensorType>(type);
    return tensor && isGPU(tensor.getDevice());
  });
  manifest.target = !isForGPU ? "cpu"
                    : ptx.kernels.empty()
                        ? "cuda"
                        : "cuda:sm_" + std::to_string(ptx.capability);
  schema::EntryT &main = append(manifest.entries);
  main.name = entry.getSymName();
  schema::VariantT &variant = append(main.variants);
  variant.code = format::kCode + std::string("0");
  variant.written = boundary.written;
  for (BlockArgument argument : entry.getArguments())
    if (failed(addInput(entry, argument, main)))
      return failure();
  addOutputs(boundary, main);
  writeContainer(manifest, *code, stream);
  return success();
}
