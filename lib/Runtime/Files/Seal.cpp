// The hashes by which a file of tensors is verified.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Seal.h"
#include "Devices/Parallel.h"
#include "Files/Disk.h"
#include "Files/Safetensors.h"

#include <nlohmann/json.hpp>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <iomanip>

namespace husk::runtime {

using Json = nlohmann::json;

static constexpr const char *kChecksums = "husk.checksums";

uint64_t computeHash(std::string_view bytes) {
  return XXH3_64bits(bytes.data(), bytes.size());
}

/// Of contiguous tensors, on all cores.
static Hashes computeHashes(const NamedTensors &tensors) {
  Hashes hashes;
  std::vector<std::pair<std::string_view, uint64_t *>> jobs;
  for (const auto &[name, tensor] : tensors)
    jobs.emplace_back(getBytes(tensor), &hashes[name]);
  parallelFor(std::ssize(jobs), 1, [&](int64_t first, int64_t last) {
    for (int64_t number = first; number < last; ++number)
      *jobs[number].second = computeHash(jobs[number].first);
  });
  return hashes;
}

static std::string spell(uint64_t hash) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::hex << std::setfill('0') << std::setw(16) << hash;
  return text.str();
}

static std::string spellType(const at::Tensor &tensor) {
  Json type = {getContainerName(tensor.scalar_type()), tensor.sizes().vec()};
  return spell(computeHash(type.dump()));
}

void seal(TensorFile &file, const Hashes &values) {
  Json listed = {{"metadata", Json::object()}, {"tensors", Json::object()}};
  for (const auto &[key, text] : file.metadata)
    if (key.starts_with("husk.") && key != kChecksums)
      listed["metadata"][key] = spell(computeHash(text));
  for (const auto &[name, tensor] : file.tensors)
    listed["tensors"][name] =
        spellType(tensor) + spell(values.contains(name) ? values.at(name) : 0);
  file.metadata[kChecksums] = listed.dump();
}

bool unseal(TensorFile &file, bool checksValues) {
  auto text = file.metadata.extract(kChecksums);
  if (!text)
    return false;
  auto check = [](bool holds, const std::string &name) {
    if (!holds)
      throw FileError(
          c10::str("is damaged: '", name,
                   "' is missing or does not match its checksum. If another "
                   "tool has changed it, remove the metadata '",
                   kChecksums, "'"));
  };
  const Json listed = parseJson(text.mapped());
  for (const auto &[key, expected] : listed.at("metadata").items())
    check(file.metadata.contains(key) &&
              expected == spell(computeHash(file.metadata[key])),
          key);
  Hashes values = checksValues ? computeHashes(file.tensors) : Hashes();
  for (const auto &[name, expected] : listed.at("tensors").items())
    check(file.tensors.contains(name) &&
              expected.get<std::string>().starts_with(
                  spellType(file.tensors[name]) +
                  (checksValues ? spell(values[name]) : "")),
          name);
  return true;
}

} // namespace husk::runtime
