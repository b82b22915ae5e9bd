// Serializes what a program's caller needs to know.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Serialize.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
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

/// Null for a number. A tensor has the arguments that it may be a view of.
static json::Array serializeResultTypes(func::FuncOp entry,
                                        const Aliasing &aliasing) {
  json::Array types;
  for (Value result : entry.front().getTerminator()->getOperands()) {
    auto tensor = dyn_cast<husk::TensorType>(result.getType());
    if (!tensor) {
      types.push_back(nullptr);
      continue;
    }
    json::Array viewed;
    for (Value alias : aliasing.getAliases(result))
      if (auto argument = dyn_cast<BlockArgument>(alias))
        viewed.push_back(argument.getArgNumber());
    json::Object fields = serializeType(tensor);
    fields["views"] = std::move(viewed);
    types.push_back(std::move(fields));
  }
  return types;
}

/// For each guard on a value that is not constant: what it says, and the
/// arguments that the value depends on, through operands and through memory.
static json::Array serializeValueGuards(func::FuncOp entry,
                                        const Aliasing &aliasing) {
  json::Array guards;
  for (AssumeValueOp guard : entry.getOps<AssumeValueOp>()) {
    SetVector<Value> values;
    values.insert(guard->getOperand(0));
    json::Array arguments;
    bool isRandom = false;
    for (size_t next = 0; next < values.size(); ++next) {
      Value value = values[next];
      SmallVector<Operation *> sources(aliasing.getWriters(value));
      if (auto argument = dyn_cast<BlockArgument>(value))
        arguments.push_back(argument.getArgNumber());
      else
        sources.push_back(value.getDefiningOp());
      // A kernel fills what has been allocated.
      if (value.getDefiningOp<AllocOp>())
        for (Value alias : aliasing.getAliases(value))
          llvm::append_range(sources, alias.getUsers());
      for (Operation *source : sources) {
        values.insert_range(source->getOperands());
        isRandom |= isa<TorchOp>(source) && cast<TorchOp>(source).getOrdered();
      }
    }
    if (isRandom || !arguments.empty())
      guards.push_back(
          json::Object{{"message", serializeText(guard.getMessage())},
                       {"random", isRandom},
                       {"arguments", std::move(arguments)}});
  }
  return guards;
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
    if (PackOp pack = packs.lookup(products.size())) {
      if (auto kernel = pack->getAttrOfType<StringAttr>(kKernelAttr))
        product["kernel"] = serializeText(kernel);
      json::Array arguments;
      for (Value source : pack.getOperands())
        if (auto argument = dyn_cast<BlockArgument>(source))
          arguments.push_back(argument.getArgNumber());
      product["arguments"] = std::move(arguments);
    }
    products.push_back(std::move(product));
  }
  return products;
}

/// Why a CUDA graph could not stand for `entry`, or nothing.
static StringRef findCaptureObstacle(func::FuncOp entry,
                                     const Aliasing &aliasing) {
  llvm::SmallDenseSet<StringRef> devices;
  for (Operation &op : entry.front()) {
    for (Type type : op.getOperandTypes())
      if (auto tensor = dyn_cast<husk::TensorType>(type))
        devices.insert(tensor.getDevice());
    auto call = dyn_cast<TorchOp>(op);
    if (isa<AssumeValueOp, ItemOp>(op))
      return "it reads the value of a tensor into Python";
    if (call && call.is(Operator::Resizes))
      return "it resizes a tensor";
    if ((call && call.getGrad()) || entry->hasAttr(kSavedAttr))
      return "it records gradients";
    if (call && call.getOrdered() && !call.isKnown())
      return "it calls an operator whose effects are unknown";
  }
  for (Value result : entry.front().getTerminator()->getOperands())
    if (isa<husk::TensorType>(result.getType()) && aliasing.isExternal(result))
      return "it returns an argument, or a view of one";
  if (!llvm::all_of(devices, isGPU))
    return "it computes with a tensor that is not on a GPU";
  if (devices.size() > 1)
    return "it computes on more than one GPU";
  return {};
}

static json::Object serializeCapture(func::FuncOp entry,
                                     const Aliasing &aliasing) {
  json::Array written, packed;
  for (BlockArgument argument : entry.getArguments()) {
    if (!aliasing.getWriters(argument).empty())
      written.push_back(argument.getArgNumber());
    if (llvm::any_of(argument.getUsers(), llvm::IsaPred<PackOp>))
      packed.push_back(argument.getArgNumber());
  }
  return json::Object{{"obstacle", findCaptureObstacle(entry, aliasing)},
                      {"written", std::move(written)},
                      {"packed", std::move(packed)}};
}

/// For a forward pass, its results that have tangents, those that are saved,
/// and which of the latter are state.
static json::Value serializeBackward(func::FuncOp entry) {
  auto outputs = entry->getAttrOfType<DenseI64ArrayAttr>(kOutputsAttr);
  auto saved = entry->getAttrOfType<DenseI64ArrayAttr>(kSavedAttr);
  if (!outputs || !saved)
    return nullptr;
  json::Array state;
  for (OpOperand &result : entry.front().getTerminator()->getOpOperands())
    if (auto argument = dyn_cast<BlockArgument>(result.get());
        argument && entry.getArgAttr(argument.getArgNumber(), kStateAttr))
      state.push_back(result.getOperandNumber());
  return json::Object{{"outputs", json::Array(outputs.asArrayRef())},
                      {"saved", json::Array(saved.asArrayRef())},
                      {"state", std::move(state)}};
}

FailureOr<json::Object> husk::serializeBoundary(func::FuncOp entry) {
  auto returns = entry->getAttrOfType<ArrayAttr>(kReturnsAttr);
  if (!returns)
    return entry.emitOpError("has not been desugared");

  json::Array sources, guards, rebuilds, writebacks;
  for (unsigned position : llvm::seq(entry.getNumArguments())) {
    if (auto pack = entry.getArgAttrOfType<IntegerAttr>(position, kPackAttr))
      sources.push_back(json::Array{"packed", pack.getInt()});
    else
      sources.push_back(serialize(entry.getArgAttr(position, kSourceAttr)));
  }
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
  Aliasing aliasing(entry.front());
  return json::Object{{"sources", std::move(sources)},
                      {"backward", serializeBackward(entry)},
                      {"value_guards", serializeValueGuards(entry, aliasing)},
                      {"result_types", serializeResultTypes(entry, aliasing)},
                      {"guards", std::move(guards)},
                      {"rebuilds", std::move(rebuilds)},
                      {"writebacks", std::move(writebacks)},
                      {"returns", serializeAll(returns)},
                      {"capture", serializeCapture(entry, aliasing)},
                      {"products", serializeProducts(entry)}};
}
