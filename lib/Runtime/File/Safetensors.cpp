// The safetensors container as its specification has it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Safetensors.h"
#include "Disk.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <nlohmann/json.hpp>
#include <zlib.h>

#include <bit>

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

static at::Tensor parseTensor(const std::string &name, const Json &fields,
                              const at::Tensor &data) {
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
  if (range[1] > data.numel())
    throw FileError(c10::str("is truncated: '", name, "' ends ",
                             range[1] - data.numel(), " bytes past its end"));

  char *start = const_cast<char *>(getBytes(data).data()) + range[0];
  if (size && reinterpret_cast<uintptr_t>(start) % elementSize == 0)
    return at::from_blob(start, shape, [data](void *) {}, dtype);
  at::Tensor copy = at::empty(shape, dtype);
  std::copy_n(start, size, static_cast<char *>(copy.mutable_data_ptr()));
  return copy;
}

TensorFile parseSafetensors(const at::Tensor &bytes) {
  std::string_view text = getBytes(bytes);
  uint64_t length = 0;
  if (text.size() <= sizeof length)
    throw FileError("is truncated: it has no header");
  std::memcpy(&length, text.data(), sizeof length);
  text.remove_prefix(sizeof length);
  if (length > kMaxHeader || text.front() != '{')
    throw FileError("is not in the safetensors format");
  if (length > text.size())
    throw FileError("is truncated: it ends in its header");
  Json header = parseJson(text.substr(0, length));
  at::Tensor data =
      bytes.slice(0, static_cast<int64_t>(sizeof length + length));

  TensorFile file;
  std::vector<std::array<int64_t, 2>> ranges;
  for (const auto &[name, fields] : header.items()) {
    if (name != kMetadata) {
      file.tensors[name] = parseTensor(name, fields, data);
      ranges.push_back(fields.at("data_offsets"));
    } else if (!fields.is_null()) {
      fields.get_to(file.metadata);
    }
  }
  std::ranges::sort(ranges);
  ranges.push_back({data.numel(), data.numel()});
  int64_t end = 0;
  for (auto [begin, next] : ranges)
    if (std::exchange(end, next) != begin)
      throw FileError("is damaged: its tensors overlap or leave bytes over");
  return file;
}

/// This copies nothing for a plain tensor on the CPU.
static at::Tensor getValues(const at::Tensor &tensor) {
  return tensor.resolve_conj().resolve_neg().contiguous().cpu();
}

void writeSafetensors(const TensorFile &file,
                      const std::filesystem::path &path) {
  std::vector<std::pair<std::string, at::Tensor>> ordered(file.tensors.begin(),
                                                          file.tensors.end());
  std::ranges::stable_sort(ordered, std::greater(), [](auto &entry) {
    return std::countr_zero(entry.second.nbytes() | kAlignment);
  });
  Json header = Json::object();
  if (file.tensors.contains(kMetadata))
    throw FileError(c10::str("can't hold a tensor named ", kMetadata));
  if (!file.metadata.empty())
    header[kMetadata] = file.metadata;
  size_t end = 0;
  for (const auto &[name, tensor] : ordered) {
    size_t begin = std::exchange(end, end + tensor.nbytes());
    header[name] = {{"dtype", getDtypeNames().at(tensor.scalar_type())},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {begin, end}}};
  }
  std::string text = header.dump();
  text.append(-(sizeof(uint64_t) + text.size()) % kAlignment, ' ');
  uint64_t length = text.size();
  if (length > kMaxHeader)
    throw FileError("would have a longer header than safetensors allows");

  Replacement replacement(path);
  replacement.append({reinterpret_cast<const char *>(&length), sizeof length});
  replacement.append(text);
  for (const auto &[name, tensor] : ordered)
    replacement.append(getBytes(getValues(tensor)));
  replacement.commit();
}

uint32_t computeChecksum(const at::Tensor &tensor) {
  at::Tensor values = getValues(tensor);
  return crc32_z(0, static_cast<const Bytef *>(values.const_data_ptr()),
                 values.nbytes());
}

} // namespace husk::runtime
