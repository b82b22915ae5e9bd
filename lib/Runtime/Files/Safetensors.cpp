// The safetensors container as its specification has it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Safetensors.h"
#include "Files/Checksums.h"
#include "Files/Disk.h"
#include "Files/Seal.h"

#include <nlohmann/json.hpp>

#include <bit>
#include <future>

namespace husk::runtime {

using Json = nlohmann::json;
static_assert(std::endian::native == std::endian::little);

static constexpr const char *kMetadata = "__metadata__";
static constexpr uint64_t kMaxHeader = 100'000'000;
/// A cache line. The format allows no gaps, so the order of tensors aligns
/// them.
static constexpr size_t kAlignment = 64;

static const std::map<c10::ScalarType, std::string> &getDtypeNames() {
  using enum c10::ScalarType;
  static const std::map<c10::ScalarType, std::string> names = {
      {Bool, "BOOL"},
      {Byte, "U8"},
      {Char, "I8"},
      {UInt16, "U16"},
      {Short, "I16"},
      {UInt32, "U32"},
      {Int, "I32"},
      {UInt64, "U64"},
      {Long, "I64"},
      {Half, "F16"},
      {BFloat16, "BF16"},
      {Float, "F32"},
      {Double, "F64"},
      {ComplexFloat, "C64"},
      {Float8_e4m3fn, "F8_E4M3"},
      {Float8_e5m2, "F8_E5M2"},
      {Float8_e4m3fnuz, "F8_E4M3FNUZ"},
      {Float8_e5m2fnuz, "F8_E5M2FNUZ"},
      {Float8_e8m0fnu, "F8_E8M0"}};
  return names;
}

bool isStorable(c10::ScalarType dtype) {
  return getDtypeNames().contains(dtype);
}

std::string getContainerName(c10::ScalarType dtype) {
  return isStorable(dtype) ? getDtypeNames().at(dtype) : "";
}

Json parseJson(std::string_view text) {
  constexpr int kMaxDepth = 1000;
  int depth = 0;
  bool isString = false;
  for (size_t at = 0; at < text.size(); ++at) {
    char next = text[at];
    at += isString && next == '\\';
    isString ^= next == '"';
    if (!isString)
      depth += (next == '[' || next == '{') - (next == ']' || next == '}');
    if (depth > kMaxDepth)
      throw FileError(
          c10::str("has JSON nested more than ", kMaxDepth, " deep"));
  }
  return Json::parse(text);
}

std::vector<int64_t> parseSizes(const Json &list) {
  // This leaves room to count bytes.
  constexpr uint64_t kLimit = uint64_t(1) << 56;
  if (!list.is_array() || list.size() > 64 ||
      !std::ranges::all_of(list, [](const Json &size) {
        return size.is_number_unsigned() && size.get<uint64_t>() < kLimit;
      }))
    throw FileError("has sizes that are not a list of natural numbers");
  return list.get<std::vector<int64_t>>();
}

/// The values of all tensors follow `start`.
static at::Tensor parseTensor(const std::string &name, const Json &fields,
                              Source &source, int64_t start) {
  std::vector<int64_t> shape = parseSizes(fields.at("shape")),
                       range = parseSizes(fields.at("data_offsets"));
  std::string dtypeName = fields.at("dtype");
  auto named = std::ranges::find_if(
      getDtypeNames(), [&](auto &entry) { return entry.second == dtypeName; });
  c10::ScalarType dtype = at::kFloat4_e2m1fn_x2;
  if (named != getDtypeNames().end())
    dtype = named->first;
  else if (dtypeName == "F4" && !shape.empty() && shape.back() % 2 == 0)
    shape.back() /= 2;
  else
    throw FileError(
        c10::str("gives '", name, "' the unknown dtype ", dtypeName));

  auto elementSize = static_cast<int64_t>(c10::elementSize(dtype));
  int64_t size = elementSize;
  bool overflows = false;
  for (int64_t extent : shape)
    overflows |=
        __builtin_mul_overflow(size, std::max<int64_t>(extent, 1), &size);
  if (std::ranges::count(shape, 0))
    size = 0;
  if (overflows || range.size() != 2 || range[1] - range[0] != size)
    throw FileError(
        c10::str("is damaged: the bytes of '", name, "' do not fit its shape"));
  if (int64_t beyond = start + range[1] - source.getSize(); beyond > 0)
    throw FileError(c10::str("is truncated: '", name, "' ends ", beyond,
                             " bytes past its end"));
  return source.request(start + range[0], shape, dtype);
}

/// Before any memory is taken for the tensors.
static void checkRanges(const Json &header, int64_t size) {
  std::vector<std::vector<int64_t>> ranges;
  for (const auto &[name, fields] : header.items())
    if (name != kMetadata)
      ranges.push_back(parseSizes(fields.at("data_offsets")));
  std::ranges::sort(ranges);
  int64_t end = 0;
  bool fits = true;
  for (const std::vector<int64_t> &range : ranges)
    fits =
        fits && range.size() == 2 && std::exchange(end, range[1]) == range[0];
  if (!fits || end < size)
    throw FileError("is damaged: its tensors overlap or leave bytes over");
}

std::pair<Json, int64_t> parseHeader(Source &source) {
  uint64_t length = 0;
  constexpr int64_t kPrefix = sizeof length;
  if (source.getSize() <= kPrefix)
    throw FileError("is truncated: it has no header");
  at::Tensor prefix = source.take(0, kPrefix + 1);
  std::memcpy(&length, prefix.const_data_ptr(), kPrefix);
  if (length > kMaxHeader || getBytes(prefix).back() != '{')
    throw FileError("is not in the safetensors format");
  int64_t start = kPrefix + static_cast<int64_t>(length);
  if (start > source.getSize())
    throw FileError("is truncated: it ends in its header");
  return {parseJson(getBytes(source.take(kPrefix, start - kPrefix))), start};
}

TensorFile parseSafetensors(Source &source) {
  const auto [header, start] = parseHeader(source);
  checkRanges(header, source.getSize() - start);

  TensorFile file;
  for (const auto &[name, fields] : header.items()) {
    if (name != kMetadata)
      file.tensors[name] = parseTensor(name, fields, source, start);
    else if (!fields.is_null())
      fields.get_to(file.metadata);
  }
  source.finish();
  return file;
}

static void writeHeader(Json header, const TensorFile &file,
                        Replacement &replacement) {
  if (!file.metadata.empty())
    header[kMetadata] = file.metadata;
  std::string text = header.dump();
  text.append(-(sizeof(uint64_t) + text.size()) % kAlignment, ' ');
  uint64_t length = text.size();
  if (length > kMaxHeader)
    throw FileError("would have a longer header than safetensors allows");
  replacement.rewind();
  replacement.append({reinterpret_cast<const char *>(&length), sizeof length});
  replacement.append(text);
}

/// Another thread computes the checksum meanwhile, where that is worth its
/// start.
static uint64_t appendChecked(std::string_view bytes,
                              Replacement &replacement) {
  constexpr size_t kWorthAThread = 256 << 10;
  auto checksum = std::async(
      bytes.size() < kWorthAThread ? std::launch::deferred : std::launch::async,
      [=] { return computeHash(bytes); });
  replacement.append(bytes);
  return checksum.get();
}

void writeSafetensors(TensorFile file, const std::filesystem::path &path,
                      bool seals) {
  std::vector<std::pair<std::string, at::Tensor>> ordered(file.tensors.begin(),
                                                          file.tensors.end());
  std::ranges::stable_sort(ordered, std::greater(), [](auto &entry) {
    return std::countr_zero(entry.second.nbytes() | kAlignment);
  });
  Json header = Json::object();
  if (file.tensors.contains(kMetadata))
    throw FileError(c10::str("can't hold a tensor named ", kMetadata));
  size_t end = 0;
  for (const auto &[name, tensor] : ordered) {
    size_t begin = std::exchange(end, end + tensor.nbytes());
    header[name] = {{"dtype", getDtypeNames().at(tensor.scalar_type())},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {begin, end}}};
  }

  Replacement replacement(path);
  Hashes checksums;
  if (seals)
    seal(file, checksums);
  writeHeader(header, file, replacement);
  for (const auto &[name, tensor] : ordered) {
    at::Tensor values = getValues(tensor);
    if (seals)
      checksums[name] = appendChecked(getBytes(values), replacement);
    else
      replacement.append(getBytes(values));
  }
  if (seals) {
    seal(file, checksums);
    writeHeader(header, file, replacement);
  }
  replacement.commit();
}

} // namespace husk::runtime
