// Makes the entry function take and return plain tensors, and describes the
// objects around it with boundary ops.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/IR/Iterators.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/SetVector.h"

namespace husk {
#define GEN_PASS_DEF_FLATTENSIGNATUREPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

namespace {

/// Describes what outlives the entry function, and collects the values that
/// the function must return for that.
class Epilogue {
public:
  Epilogue(func::FuncOp entry, const SymbolTable &symbols)
      : entry(entry), symbols(symbols), builder(entry) {}

  void build();

private:
  /// How the caller comes by `value`.
  Attribute describe(Value value);
  Attribute rebuild(NewOp op);

  func::FuncOp entry;
  const SymbolTable &symbols;
  OpBuilder builder;
  DenseMap<Value, Attribute> described;
  SmallVector<Value> results;
  unsigned numNames = 0;
};

} // namespace

Attribute Epilogue::rebuild(NewOp op) {
  std::string name;
  do
    name = "new" + std::to_string(numNames++);
  while (symbols.lookup(name));
  Attribute data = op.getData() ? describe(op.getData()) : Attribute();
  StringAttr device;
  if (op.getWrapper())
    device = builder.getStringAttr(op.getType().getTensor().getDevice());
  return FlatSymbolRefAttr::get(
      RebuildOp::create(builder, op.getLoc(), builder.getStringAttr(name),
                        op.getType().getCls(), data, device));
}

Attribute Epilogue::describe(Value value) {
  if (Attribute known = described.lookup(value))
    return known;
  Attribute description;
  if (auto input = value.getDefiningOp<InputOp>()) {
    description = input.getInstanceAttr();
  } else if (auto literal = value.getDefiningOp<LiteralOp>()) {
    description = literal.getValue();
  } else if (auto created = value.getDefiningOp<NewOp>()) {
    description = rebuild(created);
  } else {
    description = ResultAttr::get(value.getContext(), results.size());
    results.push_back(value);
  }
  return described[value] = description;
}

void Epilogue::build() {
  struct Changes {
    SmallVector<Attribute> erased, keys, values;
  };
  llvm::MapVector<Attribute, Changes> changes;
  Operation *terminator = entry.front().getTerminator();
  auto returns = llvm::map_to_vector(
      terminator->getOperands(), [&](Value value) { return describe(value); });

  for (Operation &op : llvm::make_early_inc_range(entry.front())) {
    if (auto store = dyn_cast<StoreOp>(op)) {
      Attribute value = describe(store.getValue());
      Changes &target = changes[describe(store.getObject())];
      target.keys.push_back(store.getKey());
      target.values.push_back(value);
      op.erase();
    } else if (auto erase = dyn_cast<EraseOp>(op)) {
      changes[describe(erase.getObject())].erased.push_back(erase.getKey());
      op.erase();
    }
  }
  for (auto &[target, change] : changes)
    WriteBackOp::create(builder, terminator->getLoc(), target,
                        builder.getArrayAttr(change.erased),
                        builder.getArrayAttr(change.keys),
                        builder.getArrayAttr(change.values));
  entry->setAttr(kReturnsAttr, builder.getArrayAttr(returns));
  terminator->setOperands(results);
}

static void eraseUnusedObjects(func::FuncOp entry) {
  entry.walk<WalkOrder::PostOrder, ReverseIterator>([](Operation *op) {
    if (isa<NewOp, DataOp, InputOp, LiteralOp>(op) && op->use_empty())
      op->erase();
  });
}

/// Gives `entry` one argument for each tensor or number that it uses.
static void flattenArguments(func::FuncOp entry, const SymbolTable &symbols) {
  Builder builder(entry);
  Block &body = entry.front();
  SmallVector<Attribute> given;
  SmallVector<DictionaryAttr> attributes;
  auto addArgument = [&](Value old, Attribute source, bool isState) {
    old.replaceAllUsesWith(body.addArgument(old.getType(), old.getLoc()));
    NamedAttrList list;
    list.set(kSourceAttr, source);
    if (isState)
      list.set(kStateAttr, builder.getUnitAttr());
    attributes.push_back(list.getDictionary(builder.getContext()));
  };

  unsigned numOld = entry.getNumArguments();
  for (unsigned position = 0; position < numOld; ++position) {
    Attribute held = entry.getArgAttr(position, kInstanceAttr);
    given.push_back(held ? held : builder.getI64IntegerAttr(position));
    if (!held)
      addArgument(body.getArgument(position), given.back(), false);
  }

  eraseUnusedObjects(entry);

  for (InputOp input : llvm::make_early_inc_range(body.getOps<InputOp>())) {
    bool isState = symbols.lookup<InstanceOp>(input.getInstance()).getState();
    // The tensor of a subclass with storage is the object itself.
    auto object = dyn_cast<ObjectType>(input.getType());
    if (object) {
      input.getResult().setType(object.getTensor());
      for (Operation *data : llvm::to_vector(input->getUsers()))
        data->replaceAllUsesWith(input);
    }
    addArgument(input, input.getInstanceAttr(), isState);
  }
  eraseUnusedObjects(entry);

  body.eraseArguments(0, numOld);
  entry.setType(builder.getFunctionType(
      body.getArgumentTypes(), body.getTerminator()->getOperandTypes()));
  entry.setAllArgAttrs(attributes);
  entry->setAttr(kArgumentsAttr, builder.getArrayAttr(given));
}

/// Guards every class, and every instance reachable from one or from the
/// arguments, which `reachable` starts with. A holder comes before what it
/// holds. No part is left out: the tracer cannot see every read, so an entry
/// that no op loads may still have steered the trace.
static void emitGuards(ModuleOp module, const SymbolTable &symbols,
                       SetVector<Attribute> &reachable) {
  auto builder = OpBuilder::atBlockBegin(module.getBody());
  for (ClassOp cls : module.getOps<ClassOp>()) {
    SmallVector<Attribute> keys, values;
    for (AttributeOp attribute : cls.getMembers().getOps<AttributeOp>()) {
      keys.push_back(attribute.getNameAttr());
      values.push_back(attribute.getValue());
    }
    reachable.insert_range(values);
    GuardOp::create(builder, cls.getLoc(), cls.getSymNameAttr(),
                    FlatSymbolRefAttr(), TypeAttr(), builder.getArrayAttr(keys),
                    builder.getArrayAttr(values));
  }

  for (size_t next = 0; next < reachable.size(); ++next) {
    auto name = dyn_cast<FlatSymbolRefAttr>(reachable[next]);
    if (!name)
      continue;
    auto instance = symbols.lookup<InstanceOp>(name.getAttr());
    Type tensor = instance.getType();
    if (auto object = dyn_cast<ObjectType>(tensor))
      tensor = object.getTensor();
    tensor = dyn_cast_if_present<husk::TensorType>(tensor);
    GuardOp::create(builder, instance.getLoc(), instance.getSymNameAttr(),
                    instance.getClsAttr(),
                    tensor ? TypeAttr::get(tensor) : TypeAttr(),
                    instance.getKeys(), instance.getValues());
    reachable.insert_range(instance.getValues());
  }
}

/// Checks what --husk-resolve-attributes promises.
static LogicalResult checkResolved(func::FuncOp entry) {
  auto isPython = llvm::IsaPred<ObjectType, LiteralType, AnyType>;
  for (BlockArgument argument : entry.getArguments()) {
    bool isHeld =
        entry.getArgAttr(argument.getArgNumber(), kInstanceAttr) != nullptr;
    if (isHeld ? !argument.use_empty() : isPython(argument.getType()))
      return entry.emitOpError("has an unresolved argument; run "
                               "--husk-resolve-attributes first");
  }
  WalkResult result = entry.walk([&](Operation *op) -> WalkResult {
    bool staysHere = isa<InputOp, StoreOp, EraseOp, func::ReturnOp>(op) &&
                     op->getParentOp() == entry;
    if (staysHere || isa<LiteralOp, NewOp, DataOp>(op))
      return WalkResult::advance();
    if (isa<AttributeAccess, DispatchOp, LoadOp, StoreOp, EraseOp, InputOp,
            VarsOp, IsOp, ExpectOp, TryOp, func::CallOp>(op))
      return op->emitOpError(
          "is unresolved; run --husk-resolve-attributes first");
    if (llvm::any_of(op->getOperandTypes(), isPython) ||
        llvm::any_of(op->getResultTypes(), isPython))
      return op->emitOpError("handles a Python value at run time");
    return WalkResult::advance();
  });
  return failure(result.wasInterrupted());
}

namespace {
struct FlattenSignaturePass final
    : husk::impl::FlattenSignaturePassBase<FlattenSignaturePass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    func::FuncOp entry = getEntryFunction(module);
    if (!entry || failed(checkResolved(entry)))
      return signalPassFailure();
    if (entry->hasAttr(kReturnsAttr))
      return markAllAnalysesPreserved();

    SymbolTable symbols(module);
    SetVector<Attribute> reachable;
    for (unsigned position = 0; position < entry.getNumArguments(); ++position)
      if (Attribute held = entry.getArgAttr(position, kInstanceAttr))
        reachable.insert(held);

    emitGuards(module, symbols, reachable);
    for (InputOp input : entry.getOps<InputOp>()) {
      if (!reachable.contains(input.getInstanceAttr())) {
        input.emitOpError(
            "takes an instance that no argument or class leads to");
        return signalPassFailure();
      }
    }
    Epilogue(entry, symbols).build();
    flattenArguments(entry, symbols);
    for (Operation &op : llvm::make_early_inc_range(module))
      if (isa<ClassOp, InstanceOp, func::FuncOp>(op) && &op != entry)
        op.erase();
  }
};
} // namespace
