// The checksums of tensors, and of a file of them.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Checksums.h"
#include "Disk.h"
#include "Parallel.h"
#include "Safetensors.h"

#include <nlohmann/json.hpp>
#include <zlib.h>

#include <iomanip>

namespace husk::runtime {

using Json = nlohmann::json;

static constexpr const char *kChecksums = "husk.checksums";
/// What a thread takes at a time.
static constexpr size_t kPiece = 2 << 20;

uint32_t computeChecksum(std::string_view bytes) {
  return crc32_z(0, reinterpret_cast<const Bytef *>(bytes.data()),
                 bytes.size());
}

uint32_t computeChecksum(const at::Tensor &tensor) {
  return computeChecksum(getBytes(getValues(tensor)));
}

Checksums computeChecksums(const NamedTensors &tensors) {
  struct Piece {
    std::string_view bytes;
    uint32_t *whole;
    uint32_t own;
  };
  Checksums checksums;
  std::vector<Piece> pieces;
  for (const auto &[name, tensor] : tensors) {
    uint32_t &whole = checksums[name];
    // Only one copy is alive at a time.
    if (at::Tensor values = getValues(tensor); !values.is_same(tensor))
      whole = computeChecksum(values);
    else
      for (size_t begin = 0; begin < tensor.nbytes(); begin += kPiece)
        pieces.push_back({getBytes(tensor).substr(begin, kPiece), &whole, 0});
  }
  parallelFor(std::ssize(pieces), 1, [&](int64_t first, int64_t last) {
    for (int64_t number = first; number < last; ++number)
      pieces[number].own = computeChecksum(pieces[number].bytes);
  });
  for (const auto &[bytes, whole, own] : pieces)
    *whole = crc32_combine(*whole, own, std::ssize(bytes));
  return checksums;
}

static std::string spell(uint32_t checksum) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::hex << std::setfill('0') << std::setw(8) << checksum;
  return text.str();
}

static std::string spellType(const at::Tensor &tensor) {
  Json type = {getContainerName(tensor.scalar_type()), tensor.sizes().vec()};
  return spell(computeChecksum(type.dump()));
}

void seal(TensorFile &file, const Checksums &values) {
  Json listed = {{"metadata", Json::object()}, {"tensors", Json::object()}};
  for (const auto &[key, text] : file.metadata)
    if (key.starts_with("husk.") && key != kChecksums)
      listed["metadata"][key] = spell(computeChecksum(text));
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
              expected == spell(computeChecksum(file.metadata[key])),
          key);
  Checksums values =
      checksValues ? computeChecksums(file.tensors) : Checksums();
  for (const auto &[name, expected] : listed.at("tensors").items())
    check(file.tensors.contains(name) &&
              expected.get<std::string>().starts_with(
                  spellType(file.tensors[name]) +
                  (checksValues ? spell(values[name]) : "")),
          name);
  return true;
}

} // namespace husk::runtime
