// Between the schema's bytes and the classes of husk._base.schema.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Schema.h"
#include "husk/Schema/Boundary.h"
#include "husk/Schema/Buffers.h"
#include "husk/Schema/Husk_bfbs.h"
#include "husk/Schema/Manifest.h"

#include <flatbuffers/reflection.h>

#include <map>
#include <unordered_map>

namespace py = pybind11;
using flatbuffers::Table, flatbuffers::uoffset_t, flatbuffers::Vector;
using reflection::BaseType, reflection::Field, reflection::Object;

static const reflection::Schema &getSchema() {
  // The array that flatc writes is not aligned.
  static const std::vector<uint8_t> bytes(
      husk::schema::CompiledBinarySchema().begin(),
      husk::schema::CompiledBinarySchema().end());
  return *reflection::GetSchema(bytes.data());
}

static const Object &getTable(int number) {
  return *getSchema().objects()->Get(number);
}

static const Object &findTable(py::handle cls) {
  auto name = "husk.schema." + cls.attr("__name__").cast<std::string>();
  const Object *table = getSchema().objects()->LookupByKey(name.c_str());
  if (!table)
    throw py::type_error("there is no table " + name);
  return *table;
}

/// Calls `visit` with a zero of the C++ type for `type`.
template <typename Visit>
static auto visitScalar(BaseType type, Visit visit) {
  switch (type) {
  case reflection::UInt:
    return visit(uint32_t{0});
  case reflection::Long:
    return visit(int64_t{0});
  case reflection::Double:
    return visit(double{0});
  default:
    return visit(uint8_t{0});
  }
}

static bool isScalar(BaseType type) { return type <= reflection::Double; }

/// A union's field comes right after a hidden one, with the member that it
/// holds.
static flatbuffers::voffset_t getTagOffset(const Field &field) {
  return field.offset() - sizeof(flatbuffers::voffset_t);
}

namespace {

class Decoder {
public:
  py::object decodeTable(const Table *table, const Object &type);

private:
  py::object decodeField(const Table &table, const Field &field);
  py::object decodeVector(const Table &table, const Field &field);
  py::handle getClass(const flatbuffers::String *name) {
    py::object &cls = classes[name];
    if (!cls)
      cls = module.attr(std::strrchr(name->c_str(), '.') + 1);
    return cls;
  }
  template <typename T>
  py::object decodeScalar(T value, BaseType type, int enumeration) {
    if (type == reflection::Bool)
      return py::bool_(value != 0);
    if (enumeration < 0)
      return py::cast(value);
    return getClass(getSchema().enums()->Get(enumeration)->name())(value);
  }

  py::module_ module = py::module_::import("husk._base.schema");
  std::unordered_map<const void *, py::object> classes;
};

} // namespace

/// Text from IR need not be UTF-8.
static py::object decodeString(const flatbuffers::String *text) {
  return py::reinterpret_steal<py::object>(PyUnicode_DecodeUTF8(
      text ? text->c_str() : "", text ? text->size() : 0, "replace"));
}

py::object Decoder::decodeVector(const Table &table, const Field &field) {
  BaseType type = field.type()->element();
  int number = field.type()->index();
  const auto *raw = table.GetPointer<const Vector<uint8_t> *>(field.offset());
  uoffset_t count = raw ? raw->size() : 0;
  if (type == reflection::UByte && number < 0)
    return py::bytes(raw ? reinterpret_cast<const char *>(raw->data()) : "",
                     count);
  auto get = [&]<typename T>(uoffset_t position, T) {
    return reinterpret_cast<const Vector<T> *>(raw)->Get(position);
  };
  py::tuple elements(count);
  for (uoffset_t next = 0; next < count; ++next) {
    if (isScalar(type))
      elements[next] = visitScalar(type, [&](auto zero) {
        return decodeScalar(get(next, zero), type, number);
      });
    else if (type == reflection::String)
      elements[next] =
          decodeString(get(next, flatbuffers::Offset<flatbuffers::String>()));
    else
      elements[next] = decodeTable(get(next, flatbuffers::Offset<Table>()),
                                   getTable(number));
  }
  return std::move(elements);
}

py::object Decoder::decodeField(const Table &table, const Field &field) {
  BaseType type = field.type()->base_type();
  int number = field.type()->index();
  if (isScalar(type))
    return visitScalar(type, [&](auto zero) {
      return decodeScalar(table.GetField(field.offset(), zero), type, number);
    });
  if (type == reflection::String)
    return decodeString(
        table.GetPointer<const flatbuffers::String *>(field.offset()));
  if (type == reflection::Vector)
    return decodeVector(table, field);
  if (type == reflection::Union) {
    auto tag = table.GetField<uint8_t>(getTagOffset(field), 0);
    const auto *member =
        getSchema().enums()->Get(number)->values()->LookupByKey(tag);
    if (!member || tag == 0)
      throw py::value_error("a union holds nothing that is known");
    number = member->union_type()->index();
  }
  return decodeTable(table.GetPointer<const Table *>(field.offset()),
                     getTable(number));
}

py::object Decoder::decodeTable(const Table *table, const Object &type) {
  if (!table)
    return py::none();
  py::dict fields;
  for (const Field *field : *type.fields())
    if (field->type()->base_type() != reflection::UType)
      fields[field->name()->c_str()] = decodeField(*table, *field);
  return getClass(type.name())(**fields);
}

static uoffset_t encodeTable(flatbuffers::FlatBufferBuilder &builder,
                             py::handle object);

static uoffset_t encodePart(flatbuffers::FlatBufferBuilder &builder,
                            py::handle value) {
  if (!py::isinstance<py::str>(value))
    return value.is_none() ? 0 : encodeTable(builder, value);
  return builder
      .CreateString(
          value.attr("encode")("utf-8", "backslashreplace").cast<std::string>())
      .o;
}

static uoffset_t encodeVector(flatbuffers::FlatBufferBuilder &builder,
                              py::handle values, BaseType type) {
  if (py::isinstance<py::bytes>(values)) {
    auto bytes = values.cast<std::string_view>();
    return builder
        .CreateVector(reinterpret_cast<const uint8_t *>(bytes.data()),
                      bytes.size())
        .o;
  }
  auto collect = [&](auto convert) {
    std::vector<decltype(convert(values))> elements;
    for (py::handle value : values)
      elements.push_back(convert(value));
    return builder.CreateVector(elements).o;
  };
  if (!isScalar(type))
    return collect([&](py::handle value) {
      return flatbuffers::Offset<void>(encodePart(builder, value));
    });
  return visitScalar(type, [&]<typename T>(T) {
    return collect([](py::handle value) { return value.cast<T>(); });
  });
}

static uoffset_t encodeTable(flatbuffers::FlatBufferBuilder &builder,
                             py::handle object) {
  const Object &table = findTable(py::type::handle_of(object));
  // What a table refers to must be written before it.
  std::map<const Field *, uoffset_t> parts;
  for (const Field *field : *table.fields()) {
    if (isScalar(field->type()->base_type()))
      continue;
    py::object value = object.attr(field->name()->c_str());
    parts[field] = field->type()->base_type() == reflection::Vector
                       ? encodeVector(builder, value, field->type()->element())
                       : encodePart(builder, value);
  }
  uoffset_t start = builder.StartTable();
  for (const Field *field : *table.fields()) {
    BaseType type = field->type()->base_type();
    if (type == reflection::UType)
      continue;
    py::object value = object.attr(field->name()->c_str());
    if (isScalar(type))
      visitScalar(type, [&]<typename T>(T zero) {
        builder.AddElement(field->offset(), value.cast<T>(), zero);
      });
    else
      builder.AddOffset(field->offset(),
                        flatbuffers::Offset<void>(parts[field]));
    if (type != reflection::Union)
      continue;
    const Object &held = findTable(py::type::handle_of(value));
    for (const auto *member :
         *getSchema().enums()->Get(field->type()->index())->values())
      if (member->value() && &getTable(member->union_type()->index()) == &held)
        builder.AddElement<uint8_t>(getTagOffset(*field), member->value(), 0);
  }
  return builder.EndTable(start);
}

/// Calls `visit` with a null pointer to the C++ type of `cls`.
template <typename Visit>
static py::object visitRoot(py::handle cls, Visit visit) {
  using namespace husk::schema;
  auto name = cls.attr("__name__").cast<std::string>();
  if (name == "Compiled")
    return visit(static_cast<Compiled *>(nullptr));
  if (name == "Executable")
    return visit(static_cast<Executable *>(nullptr));
  if (name == "Manifest")
    return visit(static_cast<Manifest *>(nullptr));
  if (name == "Measurements")
    return visit(static_cast<Measurements *>(nullptr));
  throw py::type_error(name + " is no root of the schema");
}

void husk::python::bindSchema(py::module_ &module) {
  module.def("decode", [](const py::type &cls, std::string_view bytes) {
    return visitRoot(cls, [&]<typename Root>(Root *) {
      auto verified = schema::Verified<Root>::of(bytes);
      if (!verified)
        throw py::value_error("the bytes are malformed");
      return Decoder().decodeTable(
          reinterpret_cast<const Table *>(&verified->get()), findTable(cls));
    });
  });
  module.def("encode", [](const py::object &object) {
    return visitRoot(py::type::handle_of(object), [&]<typename Root>(Root *) {
      flatbuffers::FlatBufferBuilder builder;
      builder.Finish(flatbuffers::Offset<void>(encodeTable(builder, object)),
                     schema::kIdentifier<Root>);
      return py::object(
          py::bytes(reinterpret_cast<const char *>(builder.GetBufferPointer()),
                    builder.GetSize()));
    });
  });
}
