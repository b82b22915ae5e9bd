// The version and the checksums of a .husk file.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Checksums.h"
#include "Files/Disk.h"
#include "Files/Errors.h"
#include "Files/Flags.h"
#include "Files/Safetensors.h"
#include "Files/Store.h"
#include "Files/Version1.h"
#include "Machine/Journal.h"
#include "husk/Runtime/Program.h"
#include "husk/Schema/Buffers.h"
#include "husk/Support/ProgramFormat.h"

#include <ATen/ops/from_blob.h>

#include <charconv>

namespace husk::runtime {

using Json = nlohmann::json;

using namespace format;

static bool isPlainBytes(const at::Tensor &tensor) {
  return tensor.dim() == 1 && tensor.is_contiguous();
}

static at::Tensor toTensor(std::string bytes) {
  return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone();
}

void ProgramFile::write(const std::filesystem::path &path,
                        std::string_view manifest, NamedTensors tensors) {
  schema::ManifestT fields = readManifest(manifest);
  auto noAutograd = belowAutograd();
  for (const auto &[name, checksum] : computeChecksums(tensors)) {
    schema::StoredTensorT &stored = schema::append(fields.tensors);
    stored.name = name;
    stored.crc32 = checksum;
    schema::emplace(stored.type) = describeStored(tensors[name]);
  }
  at::Tensor bytes = tensors[kManifest] = toTensor(schema::toBytes(fields));
  TensorFile file{std::move(tensors),
                  {{kVersionKey, std::to_string(kVersion)},
                   {kChecksumKey, std::to_string(computeChecksum(bytes))}}};
  blameFile(path, [&] {
    writeSafetensors(addFlags(file, /*forOthers=*/false), path,
                     /*seals=*/false);
  });
}

static int parseVersion(const Json &metadata) {
  if (!metadata.contains(kVersionKey))
    throw FileError("is a safetensors file, but holds no Husk program");
  std::string text = metadata[kVersionKey];
  int version = 0;
  std::from_chars(text.data(), text.data() + text.size(), version);
  if (version < 1 || text != std::to_string(version))
    throw FileError(c10::str("is damaged: its version is '", text, "'"));
  if (version > kVersion)
    throw FileError(c10::str("has format version ", version,
                             ", and this Husk reads up to version ", kVersion,
                             "; use a newer Husk"));
  return version;
}

/// All but the values of the weights.
static void check(const NamedTensors &tensors,
                  const schema::ManifestT &manifest) {
  std::set<std::string_view> listed;
  for (const auto &stored : manifest.tensors) {
    const std::string &name = stored->name;
    listed.insert(name);
    if (!tensors.contains(name) ||
        describeStored(tensors.at(name)) != *stored->type)
      throw FileError(c10::str("is damaged: '", name,
                               "' is missing, or has another dtype or shape"));
    if (name.starts_with(kAlwaysVerified) &&
        computeChecksum(tensors.at(name)) != stored->crc32)
      throw FileError(
          c10::str("is damaged: '", name, "' does not match its checksum"));
    if (name.starts_with(kCode) && !isPlainBytes(tensors.at(name)))
      throw FileError(
          c10::str("is damaged: '", name, "' is no string of bytes"));
  }
  if (tensors.size() != listed.size())
    throw FileError(
        "is damaged: it has a tensor that its manifest does not list");
}

static std::string upgradeVersion1(std::string_view text,
                                   NamedTensors &tensors) {
  schema::ManifestT manifest = translateManifest(text, tensors);
  check(tensors, manifest);
  for (const auto &stored : manifest.tensors) {
    if (!stored->name.starts_with(kCode))
      continue;
    at::Tensor &code = tensors[stored->name];
    code = toTensor(translateCode(getBytes(code)));
    *stored->type = describeStored(code);
    stored->crc32 = computeChecksum(code);
  }
  return schema::toBytes(manifest);
}

ProgramFile ProgramFile::parse(const at::Tensor &bytes) {
  return expectWellFormed([&] {
    TensorFile file = TensorFile::parse(bytes);
    int version = parseVersion(file.metadata);
    auto held = file.tensors.extract(kManifest);
    if (!held || !isPlainBytes(held.mapped()) ||
        std::to_string(computeChecksum(held.mapped())) !=
            file.metadata[kChecksumKey])
      throw FileError("is damaged: its manifest does not match its checksum");

    std::string manifest(getBytes(held.mapped()));
    if (version == 1)
      manifest = upgradeVersion1(manifest, file.tensors);
    check(file.tensors, readManifest(manifest));
    return ProgramFile{
        version, std::move(manifest), std::move(file.tensors), {}};
  });
}

ProgramFile ProgramFile::read(const std::filesystem::path &path,
                              Loading loading) {
  return blameFile(path, [&] {
    Source source(path, loading);
    // A wrong file is refused by its header, before all of it is read.
    expectWellFormed([&] {
      parseVersion(parseHeader(source).first.value("__metadata__", Json()));
    });
    ProgramFile file = parse(source.take(0, source.getSize()));
    file.path = path;
    if (loading == Loading::Read)
      if (std::vector<std::string> damaged = file.findDamage();
          !damaged.empty())
        throw FileError(c10::str("is damaged: '", damaged[0],
                                 "' does not match its checksum"));
    return file;
  });
}

std::vector<std::string> ProgramFile::findDamage() const {
  return expectWellFormed([&] {
    Checksums actual = computeChecksums(tensors);
    std::vector<std::string> damaged;
    for (schema::ManifestT fields = readManifest(manifest);
         const auto &stored : fields.tensors)
      if (actual.at(stored->name) != stored->crc32)
        damaged.push_back(stored->name);
    return damaged;
  });
}

bool ProgramFile::isForGPU() const {
  return readManifest(manifest).target != "cpu";
}

} // namespace husk::runtime
