// Serializes what a program's caller needs to know.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Serialize.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace husk;
namespace json = llvm::json;

/// A key or a value of a boundary op, as a pair of its kind and its content.
static json::Value serialize(Attribute attribute) {
  auto pair = [](StringRef kind, json::Value content) -> json::Value {
    return json::Array{kind, std::move(content)};
  };
  if (!attribute)
    return nullptr;
  return llvm::TypeSwitch<Attribute, json::Value>(attribute)
      .Case([&](StringAttr name) {
        return pair("attribute", serializeText(name));
      })
      .Case<ItemAttr, SlotAttr, LiteralAttr>([&](auto text) {
        return pair(text.getMnemonic(), serializeText(text.getText()));
      })
      .Case([&](FlatSymbolRefAttr name) {
        return pair("object", serializeText(name.getValue()));
      })
      .Case(
          [&](ResultAttr result) { return pair("result", result.getIndex()); })
      .Case([&](IntegerAttr position) {
        return pair("argument", position.getInt());
      })
      .Default([](Attribute) { return nullptr; });
}

static json::Array serializeAll(ArrayAttr attributes) {
  return json::Array(llvm::map_range(attributes, serialize));
}

static json::Array serializeProducts(func::FuncOp entry) {
  DenseMap<uint64_t, PackOp> packs;
  for (PackOp pack : entry.getOps<PackOp>())
    packs[pack.getIndex()] = pack;

  json::Array products;
  auto reports = entry->getAttrOfType<ArrayAttr>(kProductsAttr);
  for (Attribute attribute :
       reports ? reports.getValue() : ArrayRef<Attribute>()) {
    json::Object product;
    if (auto report = dyn_cast<DictionaryAttr>(attribute)) {
      product["source"] = serialize(report.get("source"));
      if (auto shape = report.getAs<DenseI64ArrayAttr>("shape"))
        product["shape"] = json::Array(shape.asArrayRef());
      for (StringRef name : {"kind", "line", "reason", "op", "op_line"})
        if (auto text = report.getAs<StringAttr>(name))
          product[name] = serializeText(text);
    }
    if (PackOp pack = packs.lookup(products.size()))
      if (auto kernel = pack->getAttrOfType<StringAttr>(kKernelAttr))
        product["kernel"] = serializeText(kernel);
    products.push_back(std::move(product));
  }
  return products;
}

FailureOr<json::Object> husk::serializeBoundary(func::FuncOp entry) {
  auto returns = entry->getAttrOfType<ArrayAttr>(kReturnsAttr);
  if (!returns)
    return entry.emitOpError("has not been desugared");

  json::Array sources, guards, rebuilds, writebacks;
  for (unsigned position = 0; position < entry.getNumArguments(); ++position)
    sources.push_back(serialize(entry.getArgAttr(position, kSourceAttr)));
  for (Operation &op : entry->getParentOfType<ModuleOp>()) {
    if (auto guard = dyn_cast<GuardOp>(op)) {
      guards.push_back(serializeText(guard.getSymName()));
    } else if (auto rebuild = dyn_cast<RebuildOp>(op)) {
      json::Object fields{{"name", serializeText(rebuild.getSymName())},
                          {"class", serializeText(rebuild.getCls())},
                          {"data", serialize(rebuild.getDataAttr())}};
      if (StringAttr device = rebuild.getWrapperAttr())
        fields["wrapper"] = serializeText(device);
      rebuilds.push_back(std::move(fields));
    } else if (auto writeback = dyn_cast<WriteBackOp>(op)) {
      writebacks.push_back(
          json::Object{{"target", serialize(writeback.getTarget())},
                       {"erased", serializeAll(writeback.getErased())},
                       {"keys", serializeAll(writeback.getKeys())},
                       {"values", serializeAll(writeback.getValues())}});
    }
  }
  return json::Object{{"sources", std::move(sources)},
                      {"guards", std::move(guards)},
                      {"rebuilds", std::move(rebuilds)},
                      {"writebacks", std::move(writebacks)},
                      {"returns", serializeAll(returns)},
                      {"products", serializeProducts(entry)}};
}
