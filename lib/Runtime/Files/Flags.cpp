// Stores what safetensors does not know about a tensor, as flags.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Flags.h"
#include "Files/Checksums.h"
#include "Files/Disk.h"
#include "Files/Safetensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/util/strides.h>
#include <nlohmann/json.hpp>

#include <set>

namespace husk::runtime {

using Json = nlohmann::json;

static constexpr const char *kFlags = "husk.flags";
/// Starts the name of bytes that are only there for others to be views of.
static constexpr std::string_view kStorage = "husk.storage.";
/// How many times its own size a tensor with the flag "strides" may span.
static constexpr int64_t kMaxSpread = 4096;

/// From the first byte of a tensor to its last. Throws on an overflow.
static int64_t getSpan(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                       c10::ScalarType dtype) {
  return static_cast<int64_t>(at::detail::computeStorageNbytes(
      sizes, strides, c10::elementSize(dtype)));
}

static int64_t getBegin(const at::Tensor &tensor) {
  return tensor.storage_offset() * tensor.element_size();
}

static int64_t getEnd(const at::Tensor &tensor) {
  return getBegin(tensor) +
         getSpan(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

static at::Tensor viewStorage(const at::Tensor &owner, c10::ScalarType dtype,
                              int64_t offset, c10::IntArrayRef sizes,
                              c10::IntArrayRef strides) {
  return at::empty({0}, owner.options().dtype(dtype))
      .set_(owner.storage(), offset, sizes, strides);
}

/// Whether no two elements share their memory, and the gaps are bounded.
static bool isSpreadOut(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  int64_t count = c10::multiply_integers(sizes);
  if (count == 0)
    return true;
  if (getSpan(sizes, strides, at::kByte) / kMaxSpread > count)
    return false;
  std::multimap<int64_t, int64_t> ordered;
  for (size_t dim = 0; dim < sizes.size(); ++dim)
    if (sizes[dim] > 1)
      ordered.emplace(strides[dim], sizes[dim]);
  int64_t reach = 0;
  for (auto [stride, size] : ordered) {
    if (stride <= reach)
      return false;
    reach += stride * (size - 1);
  }
  return true;
}

static void checkStorable(const std::string &name, const at::Tensor &tensor) {
  const char *obstacle =
      name.starts_with(kStorage) ? "has a reserved name"
      : !tensor.defined()        ? "is undefined"
      : tensor._is_zerotensor()
          ? "is a ZeroTensor, which has no memory; clone it first"
      : tensor.is_meta() ? "is on the meta device, and has no values"
      : tensor.layout() != at::kStrided || tensor.is_nested() ||
              tensor.is_quantized()
          ? "is sparse, nested or of a qint dtype"
      : tensor.numel() &&
              (!tensor.has_storage() ||
               std::cmp_greater(getEnd(tensor), tensor.storage().nbytes()))
          ? "has no memory for its values"
          : nullptr;
  if (obstacle)
    throw FileError(c10::str("can't hold '", name, "', which ", obstacle));
}

static void addBits(const at::Tensor &tensor, Json &flags) {
  if (tensor.is_conj())
    flags["conj"] = true;
  if (tensor.is_neg())
    flags["neg"] = true;
}

/// Whether the container can hold its values, in not many more bytes than it
/// spans.
static bool isWorthACopy(const at::Tensor &tensor) {
  constexpr int64_t kMaxRepeats = 64, kSmall = 1 << 20;
  auto size = static_cast<double>(tensor.numel()) * tensor.element_size();
  return isStorable(tensor.scalar_type()) &&
         size <= kSmall + kMaxRepeats * (getEnd(tensor) - getBegin(tensor));
}

/// Adds tensors that share one storage to `plain`, or to `flags` as views.
static void addGroup(const NamedTensors &group, bool forOthers,
                     NamedTensors &plain, Json &flags) {
  if (const auto &[name, tensor] = *group.begin();
      group.size() == 1 && isStorable(tensor.scalar_type()) &&
      isSpreadOut(tensor.sizes(), tensor.strides())) {
    plain[name] = tensor;
    Json own;
    if (tensor.strides() !=
        c10::IntArrayRef(c10::contiguous_strides(tensor.sizes())))
      own["strides"] = tensor.strides().vec();
    addBits(tensor, own);
    if (!own.is_null())
      flags[name] = own;
    return;
  }

  int64_t begin = INT64_MAX, end = 0, widest = 1;
  for (const auto &[name, tensor] : group) {
    begin = std::min(begin, getBegin(tensor));
    end = std::max(end, getEnd(tensor));
    widest = std::max(widest, tensor.element_size());
  }
  begin -= begin % widest;
  auto whole = std::ranges::find_if(group, [&](auto &entry) {
    const at::Tensor &tensor = entry.second;
    return tensor.strides() ==
               c10::IntArrayRef(c10::contiguous_strides(tensor.sizes())) &&
           !tensor.is_conj() && !tensor.is_neg() &&
           isStorable(tensor.scalar_type()) && getBegin(tensor) == begin &&
           getEnd(tensor) == end;
  });
  std::string base = whole != group.end()
                         ? whole->first
                         : c10::str(kStorage, plain.size() + flags.size());

  // The same view under a second name, as a tied weight is, is stored once.
  std::set<Json> shown;
  int64_t copied = 0;
  bool isRebuilt = forOthers && whole == group.end();
  auto describe = [&](const at::Tensor &tensor) {
    Json own = {
        {"view",
         {{"of", base},
          {"dtype", c10::toString(tensor.scalar_type())},
          {"shape", tensor.sizes().vec()},
          {"strides", tensor.strides().vec()},
          {"offset", (getBegin(tensor) - begin) / tensor.element_size()}}}};
    addBits(tensor, own);
    return own;
  };
  if (whole != group.end())
    shown.insert(describe(plain[base] = whole->second));
  for (const auto &[name, tensor] : group) {
    if (name == base)
      continue;
    flags[name] = describe(tensor);
    if (!shown.insert(flags[name]).second)
      continue;
    if (forOthers && isWorthACopy(tensor)) {
      flags[name]["copy"] = true;
      copied += static_cast<int64_t>((plain[name] = tensor).nbytes());
    }
    // A copy of bools would not keep their bytes.
    isRebuilt = isRebuilt && plain.contains(name) &&
                tensor.dtype() == group.begin()->second.dtype() &&
                isSpreadOut(tensor.sizes(), tensor.strides());
  }
  if (isRebuilt && (end - begin) / kMaxSpread <= copied)
    flags[base] = {{"bytes", end - begin}};
  else if (whole == group.end())
    plain[base] = end == begin ? at::empty({0}, at::kByte)
                               : viewStorage(group.begin()->second, at::kByte,
                                             begin, {end - begin}, {1});
}

TensorFile addFlags(const TensorFile &file, bool forOthers) {
  std::vector<NamedTensors> groups;
  std::map<const void *, size_t> numbers;
  for (const auto &[name, tensor] : file.tensors) {
    checkStorable(name, tensor);
    size_t number = groups.size();
    if (tensor.numel())
      number =
          numbers.try_emplace(tensor.storage().unsafeGetStorageImpl(), number)
              .first->second;
    groups.resize(std::max(groups.size(), number + 1));
    groups[number][name] = tensor;
  }
  TensorFile plain{{}, file.metadata};
  Json flags;
  for (const NamedTensors &group : groups)
    addGroup(group, forOthers, plain.tensors, flags);
  plain.metadata.erase(kFlags);
  if (!flags.is_null())
    plain.metadata[kFlags] = flags.dump();
  return plain;
}

static at::Tensor makeView(const std::string &name, const Json &view,
                           const NamedTensors &plain) {
  auto base = plain.find(view.at("of"));
  std::vector<int64_t> sizes = parseSizes(view.at("shape")),
                       strides = parseSizes(view.at("strides"));
  int64_t offset = parseSizes(Json::array({view.at("offset")}))[0];
  for (int number = 0; number < static_cast<int>(c10::ScalarType::Undefined);
       ++number) {
    auto dtype = static_cast<c10::ScalarType>(number);
    if (view.at("dtype") != c10::toString(dtype) || c10::isQIntType(dtype))
      continue;
    auto width = static_cast<int64_t>(c10::elementSize(dtype));
    if (base == plain.end() || sizes.size() != strides.size() ||
        reinterpret_cast<uintptr_t>(base->second.const_data_ptr()) % width ||
        getSpan(sizes, strides, dtype) >
            std::ssize(getBytes(base->second)) - offset * width)
      throw FileError(
          c10::str("is damaged: '", name, "' is no view of what it holds"));
    return viewStorage(base->second, dtype, offset, sizes, strides);
  }
  throw FileError(
      c10::str("gives '", name, "' the unknown dtype ", view["dtype"].dump()));
}

static at::Tensor restore(const std::string &name, const Json &flags,
                          const NamedTensors &plain) {
  static const std::set<std::string> known = {"conj", "copy", "neg", "strides",
                                              "view"};
  for (const auto &[flag, value] : flags.get_ref<const Json::object_t &>())
    if (!known.contains(flag))
      throw FileError(c10::str("gives '", name, "' the unknown flag '", flag,
                               "'; a newer Husk may know it"));
  auto setBits = [&](const at::Tensor &tensor) {
    if (flags.value("conj", false) && !tensor.is_complex())
      throw FileError(c10::str("is damaged: '", name,
                               "' is real, but has the flag 'conj'"));
    tensor._set_conj(flags.value("conj", false));
    tensor._set_neg(flags.value("neg", false));
    return tensor;
  };
  auto values = plain.find(name);
  if ((values != plain.end()) !=
      (!flags.contains("view") || flags.contains("copy")))
    throw FileError(c10::str("is damaged: the flags of '", name,
                             "' do not fit its tensors"));
  if (flags.contains("view"))
    return setBits(makeView(name, flags["view"], plain));
  c10::IntArrayRef sizes = values->second.sizes();
  std::vector<int64_t> strides = flags.contains("strides")
                                     ? parseSizes(flags["strides"])
                                     : values->second.strides().vec();
  if (sizes.size() != strides.size() || !isSpreadOut(sizes, strides))
    throw FileError(c10::str("is damaged: the strides of '", name,
                             "' do not fit its shape"));
  c10::ScalarType dtype = values->second.scalar_type();
  at::Tensor memory = at::empty({getSpan(sizes, strides, dtype)}, at::kByte);
  return setBits(viewStorage(memory, dtype, 0, sizes, strides))
      .copy_(values->second);
}

/// Makes the storages that are not stored, but consist of their views' copies.
static NamedTensors allocateStorages(Json &flags, const NamedTensors &plain) {
  NamedTensors storages;
  auto room = static_cast<int64_t>(flags.size());
  for (const auto &[name, tensor] : plain)
    room += static_cast<int64_t>(tensor.nbytes());
  for (const auto &[name, own] : flags.get_ref<const Json::object_t &>()) {
    if (!name.starts_with(kStorage))
      continue;
    std::vector<int64_t> size = parseSizes(Json::array({own.at("bytes")}));
    room -= size[0] / kMaxSpread;
    if (room < 0)
      throw FileError(
          "is damaged: it has a storage that is far larger than its views");
    storages[name] = at::zeros(size, at::kByte);
  }
  for (const auto &[name, storage] : storages)
    flags.erase(name);
  return storages;
}

void applyFlags(TensorFile &file, bool mayBeEdited) {
  auto text = file.metadata.extract(kFlags);
  if (!text)
    return;
  Json flags = parseJson(text.mapped());
  const NamedTensors storages = allocateStorages(flags, file.tensors);
  NamedTensors plain = storages;
  plain.insert(file.tensors.begin(), file.tensors.end());
  for (const auto &[name, own] : flags.items()) {
    at::Tensor &tensor = file.tensors[name] = restore(name, own, plain);
    if (own.contains("copy") && storages.contains(own.at("view").at("of")))
      tensor.copy_(plain.at(name));
  }
  for (const auto &[name, own] : flags.items()) {
    if (!mayBeEdited || !own.contains("copy"))
      continue;
    const at::Tensor &view = file.tensors[name], &copy = plain.at(name);
    if (view.sizes() != copy.sizes() || view.dtype() != copy.dtype() ||
        getBytes(getValues(view)) != getBytes(copy))
      file.tensors[name] = copy;
  }
  std::erase_if(file.tensors,
                [](auto &entry) { return entry.first.starts_with(kStorage); });
}

} // namespace husk::runtime
