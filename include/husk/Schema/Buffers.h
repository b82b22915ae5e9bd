// Between the schema's objects and their bytes.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_SCHEMA_BUFFERS_H
#define HUSK_SCHEMA_BUFFERS_H

#include <flatbuffers/flatbuffers.h>

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace husk::schema {

/// The four letters that start a buffer of `Root`, after its first word.
template <typename Root>
inline constexpr const char *kIdentifier = nullptr;
template <>
inline constexpr const char *kIdentifier<struct Compiled> = "HSKC";
template <>
inline constexpr const char *kIdentifier<struct Executable> = "HSKX";
template <>
inline constexpr const char *kIdentifier<struct Manifest> = "HSKM";
template <>
inline constexpr const char *kIdentifier<struct Measurements> = "HSKW";

template <typename Object>
std::string toBytes(const Object &object) {
  using Root = typename Object::TableType;
  flatbuffers::FlatBufferBuilder builder;
  builder.Finish(Root::Pack(builder, &object), kIdentifier<Root>);
  return {reinterpret_cast<const char *>(builder.GetBufferPointer()),
          builder.GetSize()};
}

/// Bytes that are known to be a `Root`, at an address that suits its fields.
template <typename Root>
class Verified {
public:
  static std::optional<Verified> of(std::string_view bytes) {
    if (bytes.size() >= FLATBUFFERS_MAX_BUFFER_SIZE)
      return std::nullopt;
    Verified copy;
    copy.bytes.assign(bytes.begin(), bytes.end());
    // A table takes some bytes of its own, unless it is there many times.
    constexpr flatbuffers::uoffset_t kMaxDepth = 256;
    flatbuffers::Verifier verifier(
        copy.bytes.data(), bytes.size(), kMaxDepth,
        static_cast<flatbuffers::uoffset_t>(bytes.size()));
    if (!verifier.VerifyBuffer<Root>(kIdentifier<Root>))
      return std::nullopt;
    return copy;
  }
  const Root &get() const { return *flatbuffers::GetRoot<Root>(bytes.data()); }

private:
  std::vector<uint8_t> bytes;
};

/// Null if `bytes` are no `Object`.
template <typename Object>
std::unique_ptr<Object> fromBytes(std::string_view bytes) {
  auto verified = Verified<typename Object::TableType>::of(bytes);
  return std::unique_ptr<Object>(verified ? verified->get().UnPack() : nullptr);
}

/// Adds an element to a vector of tables.
template <typename Object>
Object &append(std::vector<std::unique_ptr<Object>> &objects) {
  return *objects.emplace_back(std::make_unique<Object>());
}

/// Sets a field that is a table.
template <typename Object>
Object &emplace(std::unique_ptr<Object> &field) {
  return *(field = std::make_unique<Object>());
}

/// Makes a union hold an `Object`.
template <typename Object, typename Union>
Object &choose(Union &field) {
  field.Set(Object());
  return *static_cast<Object *>(field.value);
}

} // namespace husk::schema

#endif // HUSK_SCHEMA_BUFFERS_H
