// Serializes what a program's caller needs to know.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Serialize.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace husk;
using schema::append, schema::emplace;
using References = std::vector<std::unique_ptr<schema::ReferenceT>>;

/// A key or a value of a boundary op.
static void serialize(Attribute attribute, schema::ReferenceT &out) {
  using Kind = schema::ReferenceKind;
  auto name = [&](Kind kind, StringRef text) {
    out.kind = kind;
    out.name = text;
  };
  auto number = [&](Kind kind, int64_t position) {
    out.kind = kind;
    out.number = position;
  };
  if (attribute)
    llvm::TypeSwitch<Attribute>(attribute)
        .Case([&](StringAttr own) { name(Kind::Attribute, own); })
        .Case([&](ItemAttr own) { name(Kind::Item, own.getText()); })
        .Case([&](SlotAttr own) { name(Kind::Slot, own.getText()); })
        .Case([&](LiteralAttr own) { name(Kind::Literal, own.getText()); })
        .Case(
            [&](FlatSymbolRefAttr own) { name(Kind::Object, own.getValue()); })
        .Case([&](ResultAttr own) { number(Kind::Result, own.getIndex()); })
        .Case([&](IntegerAttr own) { number(Kind::Argument, own.getInt()); });
}

static References serializeAll(ArrayAttr attributes) {
  References references;
  for (Attribute attribute : attributes)
    serialize(attribute, append(references));
  return references;
}

/// The places of those of `values` that are arguments of the function.
static std::vector<uint32_t> listArguments(auto &&values) {
  std::vector<uint32_t> places;
  for (Value value : values)
    if (auto argument = dyn_cast<BlockArgument>(value);
        argument && isa<func::FuncOp>(argument.getOwner()->getParentOp()))
      places.push_back(argument.getArgNumber());
  return places;
}

static void serializeObjects(ModuleOp module, schema::BoundaryT &out) {
  // Most keys and literals occur in many guards.
  DenseMap<Attribute, uint32_t> places;
  auto share = [&](ArrayAttr attributes, std::vector<uint32_t> &own) {
    for (Attribute attribute : attributes) {
      auto [found, isNew] = places.try_emplace(attribute, places.size());
      if (isNew)
        serialize(attribute, append(out.entries));
      own.push_back(found->second);
    }
  };
  for (GuardOp op : module.getOps<GuardOp>()) {
    schema::GuardT &guard = append(out.guards);
    guard.name = op.getSymName();
    if (std::optional<husk::TensorType> type = op.getType())
      serializeType(*type, emplace(guard.type));
    share(op.getKeys(), guard.keys);
    share(op.getValues(), guard.values);
  }
  for (RebuildOp op : module.getOps<RebuildOp>()) {
    schema::RebuildT &rebuild = append(out.rebuilds);
    rebuild.name = op.getSymName();
    rebuild.cls = op.getCls();
    rebuild.wrapper = op.getWrapper().value_or("");
    if (op.getDataAttr())
      serialize(op.getDataAttr(), emplace(rebuild.data));
  }
  for (WriteBackOp op : module.getOps<WriteBackOp>()) {
    schema::WriteBackT &writeback = append(out.writebacks);
    serialize(op.getTarget(), emplace(writeback.target));
    writeback.erased = serializeAll(op.getErased());
    writeback.keys = serializeAll(op.getKeys());
    writeback.values = serializeAll(op.getValues());
  }
}

static void serializeValueGuard(AssumeValueOp op, const Aliasing &aliasing,
                                schema::BoundaryT &out) {
  SetVector<Value> values;
  values.insert(op->getOperand(0));
  bool isRandom = false;
  for (size_t next = 0; next < values.size(); ++next) {
    Value value = values[next];
    SmallVector<Operation *> sources = aliasing.getAllWriters(value);
    if (Operation *source = value.getDefiningOp())
      sources.push_back(source);
    // A kernel fills what has been allocated.
    if (value.getDefiningOp<AllocOp>())
      for (Value alias : aliasing.getAliases(value))
        llvm::append_range(sources, alias.getUsers());
    for (Operation *source : sources) {
      values.insert_range(source->getOperands());
      isRandom |= isa<TorchOp>(source) && cast<TorchOp>(source).getOrdered();
    }
  }
  std::vector<uint32_t> arguments = listArguments(values);
  if (!isRandom && arguments.empty())
    return;
  schema::ValueGuardT &guard = append(out.value_guards);
  guard.message = op.getMessage();
  guard.is_random = isRandom;
  guard.arguments = std::move(arguments);
}

static void serializeWeights(func::FuncOp entry, schema::BoundaryT &out) {
  auto uses = entry->getAttrOfType<ArrayAttr>(kProductsAttr);
  if (!uses)
    return;
  for (UseAttr own : uses.getAsRange<UseAttr>()) {
    schema::WeightUseT &use = append(out.weights);
    use.is_lookup = own.getLookup();
    use.rows = own.getRows();
    use.columns = own.getColumns();
    use.line = own.getLine().getValue();
    use.source = own.getSource() ? own.getSource().getValue() : "";
    if (own.getObstacle())
      own.getObstacle().getValue().write(emplace(use.obstacle));
    auto spell = [](StringAttr text) { return text ? text.str() : ""; };
    use.op = spell(own.getOp());
    use.op_line = spell(own.getOpLine());
    use.kernel = spell(own.getKernel());
    use.bits = own.getBits() ? own.getBits().getValueAsDouble() : 0;
    use.is_corrected = own.getCorrected();
    use.is_rotated = own.getRotated();
    use.undecoded_op = spell(own.getUndecodedOp());
    use.undecoded_line = spell(own.getUndecodedLine());
  }
  for (PackOp pack : entry.getOps<PackOp>()) {
    if (pack.getIndex() >= out.weights.size())
      continue;
    schema::WeightUseT &use = *out.weights[pack.getIndex()];
    use.arguments = listArguments(pack.getOperands());
    if (LayoutAttr layout = pack.getLayoutAttr())
      layout.getValue().write(emplace(use.layout));
    if (auto kernel = pack->getAttrOfType<StringAttr>(kKernelAttr))
      use.kernel = kernel.getValue();
  }
}

static schema::CaptureObstacle findCaptureObstacle(func::FuncOp entry,
                                                   const Aliasing &aliasing) {
  using enum schema::CaptureObstacle;
  llvm::SmallDenseSet<StringRef> devices;
  for (Operation &op : entry.front()) {
    for (Type type : op.getOperandTypes())
      if (auto tensor = dyn_cast<husk::TensorType>(type))
        devices.insert(tensor.getDevice());
    auto call = dyn_cast<TorchOp>(op);
    if (isa<AssumeValueOp, ItemOp>(op))
      return ReadsValues;
    if (call && call.is(Operator::Resizes))
      return Resizes;
    if ((call && call.getGrad()) || entry->hasAttr(kSavedAttr))
      return RecordsGradients;
    if ((call && call.getOrdered() && !call.isKnown()) ||
        (op.getNumRegions() && !isa<MapOp>(op)))
      return UnknownEffects;
  }
  for (Value result : entry.front().getTerminator()->getOperands())
    if (isa<husk::TensorType>(result.getType()) && aliasing.isExternal(result))
      return ReturnsArgument;
  if (!llvm::all_of(devices, isGPU))
    return LeavesGPU;
  return devices.size() > 1 ? SeveralGPUs : Absent;
}

static bool suitsGraph(func::FuncOp entry) {
  constexpr int64_t kMinLaunches = 8, kMaxElements = 1 << 26;
  int64_t launches = 0, elements = 0;
  auto isFixed = [](Type type) {
    auto tensor = dyn_cast<husk::TensorType>(type);
    return tensor ? tensor.hasStaticShape() : isa<PackedType>(type);
  };
  for (Operation &op : entry.front()) {
    auto call = dyn_cast<TorchOp>(op);
    launches += isa<CheckedCallOp>(op) || (call && call.getAliases().empty());
    for (Type type : op.getResultTypes())
      if (auto tensor = dyn_cast<husk::TensorType>(type);
          tensor && tensor.hasStaticShape())
        elements += tensor.getNumElements();
  }
  return llvm::all_of(entry.getArgumentTypes(), isFixed) &&
         launches >= kMinLaunches && elements <= kMaxElements;
}

static void serializeBackward(func::FuncOp entry, schema::BoundaryT &out) {
  auto outputs = entry->getAttrOfType<DenseI64ArrayAttr>(kOutputsAttr);
  auto saved = entry->getAttrOfType<DenseI64ArrayAttr>(kSavedAttr);
  if (!outputs || !saved)
    return;
  schema::BackwardT &backward = emplace(out.backward);
  backward.outputs = outputs.asArrayRef();
  backward.saved = saved.asArrayRef();
  for (OpOperand &result : entry.front().getTerminator()->getOpOperands())
    if (auto argument = dyn_cast<BlockArgument>(result.get());
        argument && entry.getArgAttr(argument.getArgNumber(), kStateAttr))
      backward.state.push_back(result.getOperandNumber());
}

LogicalResult husk::serializeBoundary(func::FuncOp entry,
                                      schema::BoundaryT &out) {
  auto returns = entry->getAttrOfType<ArrayAttr>(kReturnsAttr);
  if (!returns)
    return entry.emitOpError("has not been desugared");
  out.returns = serializeAll(returns);
  Aliasing aliasing(entry.front());
  for (unsigned position : llvm::seq(entry.getNumArguments())) {
    schema::ReferenceT &source = append(out.sources);
    serialize(entry.getArgAttr(position, kSourceAttr), source);
    if (auto pack = entry.getArgAttrOfType<IntegerAttr>(position, kPackAttr)) {
      source.kind = schema::ReferenceKind::Packed;
      source.number = pack.getInt();
    }
    if (!aliasing.getAllWriters(entry.getArgument(position)).empty())
      out.written.push_back(position);
  }
  for (Value value : entry.front().getTerminator()->getOperands()) {
    schema::ResultTypeT &result = append(out.results);
    if (auto tensor = dyn_cast<husk::TensorType>(value.getType())) {
      serializeType(tensor, emplace(result.type));
      result.views = listArguments(aliasing.getAliases(value));
    }
  }
  serializeObjects(entry->getParentOfType<ModuleOp>(), out);
  for (AssumeValueOp op : entry.getOps<AssumeValueOp>())
    serializeValueGuard(op, aliasing, out);
  serializeWeights(entry, out);
  serializeBackward(entry, out);
  out.capture_obstacle = findCaptureObstacle(entry, aliasing);
  out.suits_graph = out.capture_obstacle == schema::CaptureObstacle::Absent &&
                    suitsGraph(entry);
  return success();
}
