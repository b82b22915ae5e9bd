// The evaluator's getattr, setattr and delattr, with CPython's own errors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Evaluator.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace husk;

namespace {
/// What Python calls the parts of one kind of access.
struct Vocabulary {
  Access access;
  StringRef hook, descriptorMethod, propertyFunction;
};
} // namespace

static constexpr std::array<Vocabulary, 3> kVocabulary = {
    {{Access::Get, "__getattribute__", "__get__", "getter"},
     {Access::Set, "__setattr__", "__set__", "setter"},
     {Access::Delete, "__delattr__", "__delete__", "deleter"}}};

static constexpr StringRef kDictionary = "__dict__",
                           kDictionaryText = "<__dict__>";

static const Vocabulary &getVocabulary(Access access) {
  return kVocabulary[static_cast<size_t>(access)];
}

/// The cases of a property or a descriptor for `access`, or null.
static ArrayAttr getCases(auto member, Access access) {
  return std::array{member.getGetterAttr(), member.getSetterAttr(),
                    member.getDeleterAttr()}[static_cast<size_t>(access)];
}

static bool isAttributeError(const Outcome &outcome) {
  return outcome.getRaised() && outcome.getRaised()->type == "AttributeError";
}

StringRef Evaluator::Request::getClassName() const {
  return cls ? ClassOp(cls).getSymName() : "Tensor";
}

Raised Evaluator::Request::raise(const Twine &message) const {
  return {op->getLoc(), "AttributeError", message.str()};
}

Raised Evaluator::Request::raiseMissing() const {
  return raise("'" + getClassName() + "' object has no attribute '" +
               name.getValue() + "'");
}

Outcome Evaluator::runMember(const Request &request, Member member,
                             ArrayAttr cases) {
  Values arguments = {request.object};
  arguments.append(request.arguments);
  return callCase(request.op, member, cases, request.caseIndex, arguments);
}

std::optional<Outcome> Evaluator::runHook(Request request, StringRef hook) {
  auto method = dyn_cast_if_present<MethodOp>(
      hierarchy.find(request.cls, hook).member.getOperation());
  if (!method)
    return std::nullopt;
  request.arguments.insert(
      request.arguments.begin(),
      materializeText("'" + request.name.getValue() + "'"));
  return runMember(request, method, method.getCases());
}

Outcome Evaluator::accessBuiltin(const Request &request,
                                 const TensorAttribute &builtin) {
  Operation *op = request.op;
  if (request.access != Access::Get && !builtin.isWritable)
    return request.raise("attribute '" + builtin.name +
                         "' of 'torch._C.TensorBase' objects is not writable");

  // On a subclass, even these go through `__torch_function__`.
  auto type = dyn_cast<husk::TensorType>(request.object.getType());
  if (type && request.access == Access::Get) {
    if (std::optional<std::string> text =
            builtin.spell ? builtin.spell(type) : std::nullopt)
      return Values{materializeText(*text)};
    if (!builtin.view.empty() && op->getNumResults() == 1 &&
        isa<husk::TensorType>(op->getResultTypes()[0])) {
      auto view = TorchOp::create(
          builder, op->getLoc(), op->getResultTypes(), builtin.view,
          builder.getArrayAttr(builder.getAttr<OperandAttr>()), request.object);
      view.setAliases({0});
      return Values(view.getResults());
    }
  }
  if (probing && request.access == Access::Get)
    return Values{materializeText("<Tensor." + builtin.name + ">")};
  return op->emitOpError("reaches the built-in Tensor.")
         << builtin.name << ", whose effect here is known only to PyTorch";
}

Outcome Evaluator::accessSlot(const Request &request, SlotOp slot) {
  return accessEntry(request.op, request.access,
                     {request.object, slot.getKey()}, request.arguments,
                     [&]() -> Outcome {
                       if (request.access == Access::Get)
                         return request.raiseMissing();
                       return request.raise(request.name.getValue());
                     });
}

/// Reads `object.__dict__`, which the hooks see like any other name. Raises a
/// TypeError with `message` if there is none.
Outcome Evaluator::findDictionary(Request request, const Twine &message) {
  request.name = builder.getStringAttr(kDictionary);
  request.arguments.clear();
  Outcome outcome = accessWithHooks(request);
  if (isAttributeError(outcome))
    return Raised{request.op->getLoc(), "TypeError", message.str()};
  if (Values *found = outcome.getValues();
      found && *found != Values{materializeText(kDictionaryText)})
    return request.op->emitOpError("finds a __dict__ that a hook has made up");
  return outcome;
}

Outcome Evaluator::accessCached(const Request &request,
                                CachedPropertyOp property) {
  Outcome dictionary = findDictionary(
      request, "No '__dict__' attribute on '" + request.getClassName() +
                   "' instance to cache '" + request.name.getValue() +
                   "' property.");
  if (!dictionary.getValues())
    return dictionary;
  // `super()` gets here past the dictionary.
  Heap::Place place(request.object, request.name);
  FailureOr<Value> cached = load(request.op, place);
  if (failed(cached))
    return failure();
  if (*cached)
    return Values{*cached};
  Outcome outcome = runMember(request, property, property.getCases());
  if (Values *values = outcome.getValues(); values && !values->empty())
    heap.store(place, values->front());
  return outcome;
}

Outcome Evaluator::accessOnClass(const Request &request, Resolution found) {
  if (found.builtin)
    return accessBuiltin(request, *found.builtin);
  if (!found.member)
    return request.raiseMissing();
  StringRef name = request.name;
  if (request.access != Access::Get && !found.member.isDataDescriptor())
    return request.raise("'" + request.getClassName() + "' object attribute '" +
                         name + "' is read-only");

  const Vocabulary &words = getVocabulary(request.access);
  return TypeSwitch<Operation *, Outcome>(found.member)
      .Case([&](AttributeOp attribute) {
        return Values{materialize(attribute.getValue())};
      })
      .Case([&](SlotOp slot) { return accessSlot(request, slot); })
      .Case([&](CachedPropertyOp property) {
        return accessCached(request, property);
      })
      .Case([&](PropertyOp property) -> Outcome {
        if (ArrayAttr cases = getCases(property, request.access))
          return runMember(request, property, cases);
        return request.raise("property '" + name + "' of '" +
                             request.getClassName() + "' object has no " +
                             words.propertyFunction);
      })
      .Case([&](DescriptorOp descriptor) -> Outcome {
        if (ArrayAttr cases = getCases(descriptor, request.access))
          return runMember(request, descriptor, cases);
        if (request.access == Access::Get)
          return Values{materializeText("<descriptor " + name + ">")};
        return request.raise(words.descriptorMethod);
      })
      .Default([&](Operation *member) {
        // Each access makes an object of its own.
        StringRef owner = cast<ClassOp>(member->getParentOp()).getSymName();
        Operation *text = materializeText("<method " + owner + "." + name + ">")
                              .getDefiningOp();
        Value bound = OpBuilder(text).clone(*text)->getResult(0);
        methods[bound] = {dyn_cast<MethodOp>(member), request.object};
        return Values{bound};
      });
}

/// `object.__getattribute__`, `object.__setattr__` and `object.__delattr__`.
Outcome Evaluator::accessGenerically(const Request &request) {
  if (request.name == kDictionary && request.access == Access::Get &&
      hierarchy.hasDictionary(request.cls))
    return Values{materializeText(kDictionaryText)};
  Heap::Place place(request.object, request.name);
  Resolution found = hierarchy.resolve(request.access, request.cls,
                                       request.name, bool(heap.lookup(place)));
  if (!found.inDictionary)
    return accessOnClass(request, found);
  return accessEntry(request.op, request.access, place, request.arguments,
                     [&]() -> Outcome { return request.raiseMissing(); });
}

Outcome Evaluator::accessWithHooks(const Request &request) {
  bool hasLastResort =
      request.access == Access::Get &&
      isa_and_present<MethodOp>(
          hierarchy.find(request.cls, "__getattr__").member.getOperation());
  catching += hasLastResort;
  std::optional<Outcome> hooked =
      runHook(request, getVocabulary(request.access).hook);
  Outcome outcome = hooked ? std::move(*hooked) : accessGenerically(request);
  catching -= hasLastResort;
  if (hasLastResort && isAttributeError(outcome))
    return runHook(request, "__getattr__").value_or(outcome);
  return outcome;
}

Outcome Evaluator::access(const Request &request, AttributeAccess op) {
  if (op.getGeneric())
    return accessGenerically(request);
  if (op.getSpecial())
    return accessOnClass(request, hierarchy.find(request.cls, request.name));
  if (!op.getSuperOfAttr())
    return accessWithHooks(request);
  Resolution found =
      hierarchy.find(request.cls, request.name,
                     symbols.lookup<ClassOp>(op.getSuperOfAttr().getAttr()));
  if (!found)
    return request.raise("'super' object has no attribute '" +
                         request.name.getValue() + "'");
  return accessOnClass(request, found);
}

/// A call of one of `object`'s own hooks, whose first argument is a name.
Outcome Evaluator::callObjectHook(Request request, Access access) {
  size_t count = access == Access::Set ? 2 : 1;
  auto literal = request.arguments.size() == count
                     ? request.arguments.front().getDefiningOp<LiteralOp>()
                     : LiteralOp();
  StringRef name = literal ? literal.getValue().getText().getValue() : "";
  if (!name.consume_front("'") || !name.consume_back("'"))
    return request.op->emitOpError("must pass a known string")
           << (count > 1 ? " and a value" : "");
  request.access = access;
  request.name = builder.getStringAttr(name);
  request.arguments.erase(request.arguments.begin());
  return accessGenerically(request);
}

Outcome Evaluator::callMethod(Request request, CallMethodOp op) {
  ClassOp after =
      op.getSuperOf() ? symbols.lookup<ClassOp>(*op.getSuperOf()) : ClassOp();
  for (const Vocabulary &words : kVocabulary)
    if (request.name == words.hook &&
        !hierarchy.find(request.cls, words.hook, after))
      return callObjectHook(request, words.access);

  Request lookup = request;
  lookup.arguments.clear();
  lookup.caseIndex = 0;
  Outcome outcome = access(lookup, op);
  Values *found = outcome.getValues();
  if (!found)
    return outcome;
  if (auto [method, object] =
          methods.lookup(found->empty() ? Value() : found->front());
      method) {
    request.object = object;
    return runMember(request, method, method.getCases());
  }
  return Raised{op.getLoc(), "TypeError",
                "the attribute '" + request.name.str() + "' is not a method"};
}

Outcome Evaluator::evaluate(AttributeAccess op) {
  Value object = op->getOperand(0);
  FailureOr<ClassOp> cls = getClass(op, object);
  if (failed(cls))
    return failure();
  if (FlatSymbolRefAttr after = op.getSuperOfAttr()) {
    auto base = symbols.lookup<ClassOp>(after.getAttr());
    if (!*cls || !llvm::is_contained(hierarchy.getOrder(*cls), base))
      return Raised{
          op.getLoc(), "TypeError",
          "super(type, obj): obj must be an instance or subtype of type"};
  }
  Request request{.op = op,
                  .access = isa<SetAttrOp>(op)   ? Access::Set
                            : isa<DelAttrOp>(op) ? Access::Delete
                                                 : Access::Get,
                  .object = object,
                  .name = op.getNameAttr(),
                  .arguments = op->getOperands().drop_front(),
                  .caseIndex = op.getCaseIndex(),
                  .cls = *cls};
  if (auto call = dyn_cast<CallMethodOp>(*op))
    return callMethod(request, call);
  if (!isa<HasAttrOp>(op))
    return access(request, op);

  llvm::SaveAndRestore catches(catching, catching + 1);
  llvm::SaveAndRestore probes(probing, true);
  Outcome outcome = access(request, op);
  if (outcome.getValues() || isAttributeError(outcome))
    return Values{materialize(builder.getBoolAttr(outcome.getValues()))};
  return outcome;
}

Outcome Evaluator::evaluate(VarsOp op) {
  FailureOr<ClassOp> cls = getClass(op, op.getObject());
  if (failed(cls))
    return failure();
  Outcome outcome =
      findDictionary({.op = op,
                      .object = op.getObject(),
                      .name = {},
                      .arguments = {},
                      .cls = *cls},
                     "vars() argument must have __dict__ attribute");
  if (!outcome.getValues())
    return outcome;
  if (LocationAttr branch = heap.get(op.getObject()).orderDecidedAt)
    return emitPathDependent(op.getLoc(), "the order of the entries", branch);

  SmallVector<std::string> names;
  for (Attribute key : heap.get(op.getObject()).entries.keys()) {
    if (auto name = dyn_cast<StringAttr>(key)) {
      if (failed(load(op, {op.getObject(), key})))
        return failure();
      names.push_back("'" + name.str() + "'");
    }
  }
  return Values{materializeText("[" + llvm::join(names, ", ") + "]")};
}
