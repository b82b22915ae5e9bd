// Attribute lookup and handler order, as CPython and PyTorch define them.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/Lookup.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace husk;

/// The class of plain tensors, behind whose own members the built-in ones lie.
static constexpr StringRef kTensorClass = "Tensor";
static constexpr unsigned kMaxInheritance = 200;

ClassOp ClassHierarchy::getClass(Type type) const {
  auto object = dyn_cast<ObjectType>(type);
  return symbols.lookup<ClassOp>(object ? object.getCls().getValue()
                                        : kTensorClass);
}

/// The merge step of C3: appends, again and again, the first head that is in no
/// list's tail.
static LogicalResult merge(SmallVector<ArrayRef<ClassOp>> lists,
                           SmallVectorImpl<ClassOp> &order) {
  llvm::SmallDenseMap<ClassOp, unsigned> inTails;
  for (ArrayRef<ClassOp> list : lists)
    for (ClassOp cls : list.drop_front(!list.empty()))
      ++inTails[cls];
  while (true) {
    llvm::erase_if(lists, [](ArrayRef<ClassOp> list) { return list.empty(); });
    if (lists.empty())
      return success();
    const auto *next = llvm::find_if(lists, [&](ArrayRef<ClassOp> list) {
      return inTails.lookup(list.front()) == 0;
    });
    if (next == lists.end())
      return failure();
    order.push_back(next->front());
    for (ArrayRef<ClassOp> &list : lists) {
      if (list.front() != order.back())
        continue;
      list = list.drop_front();
      if (!list.empty())
        --inTails[list.front()];
    }
  }
}

ArrayRef<ClassOp> ClassHierarchy::getOrder(ClassOp cls, unsigned depth) {
  // The entry stays empty while the bases are visited, which exposes a cycle.
  auto [entry, isNew] = orders.try_emplace(cls);
  if (!isNew) {
    if (entry->second.empty())
      cls.emitOpError("inherits from itself");
    return entry->second;
  }
  if (depth > kMaxInheritance) {
    cls.emitOpError("has more than ")
        << kMaxInheritance << " generations of subclasses";
    return {};
  }

  SmallVector<ClassOp> bases;
  SmallVector<ArrayRef<ClassOp>> lists;
  for (auto name : cls.getBases().getAsRange<FlatSymbolRefAttr>()) {
    auto base = symbols.lookup<ClassOp>(name.getAttr());
    if (!base) {
      cls.emitOpError("has the base ") << name << ", which is not a class";
      return {};
    }
    bases.push_back(base);
    if (lists.emplace_back(getOrder(base, depth + 1)).empty())
      return {};
  }
  lists.push_back(bases);

  SmallVector<ClassOp> order = {cls};
  if (failed(merge(lists, order))) {
    cls.emitOpError("has no consistent method resolution order for the bases ")
        << cls.getBases();
    return {};
  }
  return entry->second = std::move(order);
}

bool ClassHierarchy::hasDictionary(ClassOp cls) {
  return !cls || !llvm::all_of(getOrder(cls), [](ClassOp owner) {
    return owner.getSlotted();
  });
}

Resolution ClassHierarchy::find(ClassOp cls, StringRef name, ClassOp after) {
  if (!cls)
    return {.member = {}, .builtin = findTensorAttribute(name)};
  bool hasStarted = !after;
  for (ClassOp owner : getOrder(cls)) {
    if (Member member = hasStarted ? owner.findOwnMember(name) : Member())
      return {.member = member};
    hasStarted |= owner == after;
    if (hasStarted && owner.getSymName() == kTensorClass)
      if (const TensorAttribute *builtin = findTensorAttribute(name))
        return {.member = {}, .builtin = builtin};
  }
  return {};
}

Resolution ClassHierarchy::resolve(Access access, ClassOp cls, StringRef name,
                                   bool isInDictionary) {
  Resolution found = find(cls, name);
  bool comesFirst =
      found.builtin || (found.member && found.member.isDataDescriptor() &&
                        (access != Access::Get || found.member.hasGetter()));
  bool usesDictionary =
      access == Access::Get ? isInDictionary : hasDictionary(cls);
  if (usesDictionary && !comesFirst)
    return {.inDictionary = true, .member = {}};
  return found;
}

HandlersOp ClassHierarchy::getHandlers(ClassOp cls, Protocol protocol) {
  return dyn_cast_if_present<HandlersOp>(
      find(cls, stringifyProtocol(protocol)).member.getOperation());
}

SmallVector<ClassOp> ClassHierarchy::orderHandlers(Protocol protocol,
                                                   TypeRange types) {
  SmallVector<ClassOp> classes;
  for (Type type : llvm::make_filter_range(types, llvm::IsaPred<ObjectType>)) {
    ClassOp cls = getClass(type);
    if (!getHandlers(cls, protocol) || llvm::is_contained(classes, cls))
      continue;
    auto *firstBase = llvm::find_if(classes, [&](ClassOp earlier) {
      return llvm::is_contained(getOrder(cls), earlier);
    });
    classes.insert(firstBase, cls);
  }
  return classes;
}

/// Lists `cls` and its ancestors by whose entry survives in a table that each
/// class copies from its bases, one after the other, and then adds to.
static void orderCopies(ClassOp cls, const SymbolTable &symbols,
                        SetVector<ClassOp> &order) {
  if (order.insert(cls))
    for (Attribute base : llvm::reverse(cls.getBases()))
      orderCopies(
          symbols.lookup<ClassOp>(cast<FlatSymbolRefAttr>(base).getAttr()),
          symbols, order);
}

HandlersOp ClassHierarchy::findTable(ClassOp cls, Protocol protocol,
                                     StringRef name) {
  HandlersOp first = getHandlers(cls, protocol);
  std::optional<Inheritance> inherits = first.getInherits();
  SetVector<ClassOp> order;
  if (inherits == Inheritance::Order)
    order.insert_range(getOrder(cls));
  else if (inherits == Inheritance::Copy)
    orderCopies(cls, symbols, order);
  for (ClassOp owner : order) {
    auto own = dyn_cast_if_present<HandlersOp>(
        owner.findOwnMember(stringifyProtocol(protocol)).getOperation());
    if (own && own.getTable().contains(name))
      return own;
  }
  return first;
}

bool husk::conforms(TypeRange given, TypeRange declared) {
  return llvm::equal(given, declared, [](Type actual, Type expected) {
    return actual == expected || isa<AnyType>(expected);
  });
}

FailureOr<FlatSymbolRefAttr> husk::selectCase(Operation *user, Member member,
                                              ArrayAttr cases, uint64_t index,
                                              TypeRange arguments,
                                              const SymbolTable &symbols) {
  auto complain = [&] {
    InFlightDiagnostic error = user->emitOpError();
    error << "reaches \"" << member.getMemberName() << "\" of class @"
          << cast<ClassOp>(member->getParentOp()).getSymName() << ", ";
    error.attachNote(member.getLoc()) << "defined here";
    return error;
  };
  if (!cases || index >= cases.size())
    return complain() << "but the trace holds no case " << index << " of it";

  auto name = cast<FlatSymbolRefAttr>(cases[index]);
  TypeRange declared =
      symbols.lookup<FunctionOpInterface>(name.getAttr()).getArgumentTypes();
  if (!conforms(arguments, declared))
    return complain() << "whose case " << name << " takes (" << declared
                      << ") and not (" << arguments << ")";
  return name;
}
