// The version and the checksums of a .husk file.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Checksums.h"
#include "Disk.h"
#include "Errors.h"
#include "Flags.h"
#include "Journal.h"
#include "Safetensors.h"
#include "husk/Runtime/Program.h"

#include <ATen/ops/from_blob.h>

#include <charconv>

namespace husk::runtime {

using Json = nlohmann::json;

static constexpr const char *kManifest = "husk.manifest",
                            *kVersionKey = "husk.program",
                            *kChecksumKey = "husk.checksum";

/// All that a kernel relies on, apart from the values.
static std::string describeLayout(const at::Tensor &tensor) {
  return c10::str(tensor.scalar_type(), tensor.sizes(), tensor.strides(),
                  tensor.is_conj() ? "c" : "", tensor.is_neg() ? "n" : "");
}

void ProgramFile::write(const std::filesystem::path &path,
                        std::string_view manifest, NamedTensors tensors) {
  Json fields = parseJson(manifest);
  fields["tensors"] = Json::object();
  auto noAutograd = belowAutograd();
  Checksums checksums = computeChecksums(tensors);
  for (const auto &[name, tensor] : tensors)
    fields["tensors"][name] = {{"layout", describeLayout(tensor)},
                               {"crc32", checksums[name]}};
  std::string text = fields.dump();
  at::Tensor bytes = at::from_blob(text.data(), {std::ssize(text)}, at::kByte);
  tensors[kManifest] = bytes;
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
  if (version > ProgramFile::kVersion)
    throw FileError(c10::str("has format version ", version,
                             ", and this Husk reads up to version ",
                             ProgramFile::kVersion, "; use a newer Husk"));
  return version;
}

ProgramFile ProgramFile::parse(const at::Tensor &bytes) {
  return expectWellFormed([&] {
    TensorFile file = TensorFile::parse(bytes);
    int version = parseVersion(file.metadata);
    auto manifest = file.tensors.extract(kManifest);
    if (!manifest || manifest.mapped().dim() != 1 ||
        !manifest.mapped().is_contiguous() ||
        std::to_string(computeChecksum(manifest.mapped())) !=
            file.metadata[kChecksumKey])
      throw FileError("is damaged: its manifest does not match its checksum");

    std::string text(getBytes(manifest.mapped()));
    Json fields = parseJson(text);
    for (const auto &[name, expected] : fields.at("tensors").items()) {
      auto found = file.tensors.find(name);
      if (found == file.tensors.end() ||
          describeLayout(found->second) != expected.value("layout", ""))
        throw FileError(
            c10::str("is damaged: '", name,
                     "' is missing, or has another dtype or shape"));
      if (name.starts_with("husk.") && computeChecksum(found->second) !=
                                           expected.at("crc32").get<uint32_t>())
        throw FileError(
            c10::str("is damaged: '", name, "' does not match its checksum"));
    }
    if (file.tensors.size() != fields["tensors"].size())
      throw FileError(
          "is damaged: it has a tensor that its manifest does not list");
    return ProgramFile{version, std::move(text), std::move(file.tensors), {}};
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
    Json listed = parseJson(manifest).at("tensors");
    std::vector<std::string> damaged;
    for (const auto &[name, checksum] : computeChecksums(tensors))
      if (listed.at(name).at("crc32") != checksum)
        damaged.push_back(name);
    return damaged;
  });
}

} // namespace husk::runtime
