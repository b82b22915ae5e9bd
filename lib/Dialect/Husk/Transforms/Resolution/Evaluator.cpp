// The evaluator's calls, entries and dispatch.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Evaluator.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Matchers.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace husk;

static constexpr unsigned kMaxDepth = 200;

Location Evaluator::Frame::locate(Operation *op) const {
  return caller ? CallSiteLoc::get(op->getLoc(), caller->getLoc())
                : op->getLoc();
}

Values Evaluator::Frame::lookup(ValueRange values) const {
  return llvm::map_to_vector(
      values, [&](Value value) { return mapping.lookup(value); });
}

Evaluator::Evaluator(Block &body, const SymbolTable &symbols, uint64_t maxSteps)
    : body(body), builder(OpBuilder::atBlockEnd(&body)), symbols(symbols),
      hierarchy(symbols), heap(symbols), stepsLeft(maxSteps) {}

Value Evaluator::materialize(Attribute held) {
  Value &value = materialized[held];
  if (value)
    return value;
  auto first = OpBuilder::atBlockBegin(&body);
  if (lastMaterialized)
    first.setInsertionPointAfter(lastMaterialized);
  Location loc = body.getParentOp()->getLoc();
  if (auto literal = dyn_cast<LiteralAttr>(held))
    value =
        LiteralOp::create(first, loc, first.getType<LiteralType>(), literal);
  else if (auto name = dyn_cast<FlatSymbolRefAttr>(held))
    value = InputOp::create(
        first, loc, symbols.lookup<InstanceOp>(name.getAttr()).getType(), name);
  else
    value = arith::ConstantOp::create(first, loc, cast<TypedAttr>(held));
  lastMaterialized = value.getDefiningOp();
  return value;
}

Value Evaluator::materializeText(const Twine &text) {
  return materialize(builder.getAttr<LiteralAttr>(builder.getStringAttr(text)));
}

/// The branch or loop that decides which value `value` is, if there is one.
static Operation *findChoice(Value value) {
  auto argument = dyn_cast<BlockArgument>(value);
  Operation *op =
      argument ? argument.getOwner()->getParentOp() : value.getDefiningOp();
  return isa<scf::IfOp, scf::ForOp>(op) ? op : nullptr;
}

FailureOr<ClassOp> Evaluator::getClass(Operation *op, Value object) {
  if (!isa<ObjectType, husk::TensorType>(object.getType()))
    return op->emitOpError("needs a tensor or an object, but finds ")
           << object.getType();
  if (Operation *branch = findChoice(object))
    return emitPathDependent(op->getLoc(), "which tensor has these attributes",
                             branch->getLoc());
  if (InstanceOp instance = heap.get(object).snapshot)
    return symbols.lookup<ClassOp>(instance.getCls());
  return hierarchy.getClass(object.getType());
}

FailureOr<Value> Evaluator::load(Operation *op, Heap::Place place) {
  Heap::Entry entry = heap.lookup(place);
  if (auto branch = dyn_cast_if_present<LocationAttr>(
          dyn_cast_if_present<Attribute>(entry)))
    return emitPathDependent(op->getLoc(), describeEntry(place.second), branch);
  return valueOf(entry);
}

Outcome Evaluator::call(Operation *op, FlatSymbolRefAttr callee,
                        ValueRange arguments) {
  auto function = symbols.lookup<func::FuncOp>(callee.getAttr());
  if (!function || !function.getBody().hasOneBlock())
    return op->emitOpError("runs ") << callee << ", which is not one block";
  if (depth >= kMaxDepth) {
    // The call stack would be as long as the limit, so leave it out.
    return emitError(function.getLoc(), "RecursionError: ")
           << callee << " runs without end; a wrapper may hold itself";
  }
  Frame frame{.mapping = {}, .caller = op};
  return run(function.front(), arguments, frame);
}

Outcome Evaluator::callCase(Operation *op, Member member, ArrayAttr cases,
                            uint64_t index, ValueRange arguments) {
  auto callee =
      selectCase(op, member, cases, index, arguments.getTypes(), symbols);
  return failed(callee) ? failure() : call(op, *callee, arguments);
}

/// `husk.load`, `husk.store` and `husk.erase`.
Outcome Evaluator::accessEntry(Operation *op, Access access, Heap::Place place,
                               ValueRange arguments,
                               function_ref<Outcome()> onMissing) {
  if (access == Access::Set) {
    heap.store(place, arguments.front());
    return Values();
  }
  FailureOr<Value> found = load(op, place);
  if (failed(found))
    return failure();
  if (!*found)
    return onMissing();
  if (access == Access::Get)
    return Values{*found};
  heap.erase(place);
  return Values();
}

Outcome Evaluator::evaluateEntry(Operation *op, Access access, Attribute key) {
  Value object = op->getOperand(0);
  if (failed(getClass(op, object)))
    return failure();
  return accessEntry(op, access, {object, key}, op->getOperands().drop_front(),
                     [&]() -> Outcome {
                       auto name = dyn_cast<StringAttr>(key);
                       return Raised{op->getLoc(), "KeyError",
                                     name ? "'" + name.str() + "'"
                                          : llvm::formatv("{0}", key).str()};
                     });
}

Outcome Evaluator::evaluate(IsOp op) {
  for (Value operand : op->getOperands()) {
    if (Operation *branch = findChoice(operand))
      return emitPathDependent(op.getLoc(), "the identity of an operand",
                               branch->getLoc());
    if (operand.getType().isIntOrFloat())
      return op.emitOpError("finds a number, which has no identity");
  }
  return Values{materialize(builder.getBoolAttr(op.getLhs() == op.getRhs()))};
}

Outcome Evaluator::evaluate(ExpectOp op) {
  auto spell = [](Attribute value) -> Attribute {
    auto literal = dyn_cast<LiteralAttr>(value);
    return literal ? literal.getText() : value;
  };
  Attribute found;
  if (auto literal = op.getValue().getDefiningOp<LiteralOp>())
    found = literal.getValue();
  else if (!matchPattern(op.getValue(), m_Constant(&found)))
    return op.emitOpError("checks a value that is not known");
  if (found != op.getExpected())
    return op.emitOpError("finds ")
           << spell(found) << ", but the trace saw " << spell(op.getExpected());
  return Values();
}

Outcome Evaluator::evaluate(DispatchOp op) {
  SmallVector<ClassOp> order =
      hierarchy.orderHandlers(op.getProtocol(), op.getArguments().getTypes());
  for (uint64_t turn = op.getAfter(); turn < order.size(); ++turn) {
    HandlersOp handlers =
        hierarchy.findTable(order[turn], op.getProtocol(), op.getName());
    Outcome outcome = callCase(
        op, handlers, handlers.getTable().getAs<ArrayAttr>(op.getName()),
        op.getCaseIndex(), op.getOperands());
    Values *values = outcome.getValues();
    auto literal = values && values->size() == 1
                       ? values->front().getDefiningOp<LiteralOp>()
                       : LiteralOp();
    if (!literal || literal.getValue().getText() != "NotImplemented")
      return outcome;
  }
  return Raised{op.getLoc(), "TypeError",
                llvm::formatv("no {0} handles '{1}'",
                              stringifyProtocol(op.getProtocol()),
                              op.getName())};
}

std::optional<Outcome> Evaluator::tryToEvaluate(Operation *op) {
  using Result = std::optional<Outcome>;
  return TypeSwitch<Operation *, Result>(op)
      .Case<AttributeAccess, VarsOp, IsOp, ExpectOp, DispatchOp>(
          [&](auto op) { return evaluate(op); })
      .Case([&](func::CallOp op) {
        return call(op, op.getCalleeAttr(), op.getOperands());
      })
      .Case([&](LoadOp op) {
        return evaluateEntry(op, Access::Get, op.getKey());
      })
      .Case([&](StoreOp op) {
        return evaluateEntry(op, Access::Set, op.getKey());
      })
      .Case([&](EraseOp op) {
        return evaluateEntry(op, Access::Delete, op.getKey());
      })
      .Case(
          [&](InputOp op) { return Values{materialize(op.getInstanceAttr())}; })
      .Case([&](LiteralOp op) { return Values{materialize(op.getValue())}; })
      .Case([](RaiseOp op) {
        return Raised{op.getLoc(), op.getException().str(),
                      op.getMessage().str()};
      })
      .Case([](DataOp op) -> Result {
        auto created = op.getObject().getDefiningOp<NewOp>();
        if (!created)
          return std::nullopt;
        if (created.getWrapper())
          return op.emitOpError("reads a wrapper, which has no data");
        return Values{created.getData()};
      })
      // Logic on the answers of `husk.hasattr` and `husk.is` decides branches.
      .Case<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(
          [&](Operation *op) -> Result {
            SmallVector<OpFoldResult> folded;
            if (failed(op->fold(folded)) || folded.empty())
              return std::nullopt;
            return Values{valueOf(folded.front())};
          })
      .Default([](Operation *) { return std::nullopt; });
}

/// Checks that `original` declares what it has found.
static LogicalResult checkResults(Operation *original, Location loc,
                                  ValueRange found) {
  if (conforms(found.getTypes(), original->getResultTypes()))
    return success();
  InFlightDiagnostic error = emitError(loc)
                             << "'" << original->getName() << "' op finds ("
                             << found.getTypes() << ")";
  if (auto access = dyn_cast<AttributeAccess>(original))
    error << " under " << access.getNameAttr();
  return error << ", but the trace saw (" << original->getResultTypes() << ")";
}

/// Whether the regions of `op` mean the same without evaluation.
static bool holdsOnlyPlainOps(Operation *op) {
  auto isPython = llvm::IsaPred<ObjectType, LiteralType, AnyType>;
  return !op->walk([&](Operation *nested) {
              bool isPlain =
                  isa<TorchOp, ExtentOp, ItemOp>(nested) ||
                  (!isa_and_present<HuskDialect>(nested->getDialect()) &&
                   !isa<func::CallOp>(nested));
              return isPlain &&
                             llvm::none_of(nested->getOperandTypes(), isPython)
                         ? WalkResult::advance()
                         : WalkResult::interrupt();
            }).wasInterrupted();
}

Outcome Evaluator::step(Operation *original, Frame &frame) {
  Location loc = frame.locate(original);
  if (stepsLeft-- == 0)
    return emitError(loc,
                     "the program takes more than max-steps ops to evaluate");
  for (Type type : llvm::concat<Type>(original->getOperandTypes(),
                                      original->getResultTypes()))
    if (auto object = dyn_cast<ObjectType>(type);
        object && !hierarchy.getClass(object))
      return emitError(loc) << object.getCls() << " is not a class";

  if (isa<TryOp, scf::IfOp, scf::ForOp>(original))
    return TypeSwitch<Operation *, Outcome>(original)
        .Case<TryOp, scf::IfOp, scf::ForOp>(
            [&](auto op) { return evaluate(op, frame); });
  if (original->getNumRegions() != 0 && !holdsOnlyPlainOps(original))
    return emitError(
               loc,
               "objects can be followed through scf.if and scf.for, but not ")
           << original->getName();

  Operation *op = builder.clone(*original, frame.mapping);
  op->setLoc(loc);
  std::optional<Outcome> outcome = tryToEvaluate(op);
  if (!outcome)
    return Values(op->getResults());
  op->erase();
  return std::move(*outcome);
}

Outcome Evaluator::run(Block &block, ValueRange arguments, Frame &frame) {
  llvm::SaveAndRestore deeper(depth, depth + 1);
  frame.mapping.map(block.getArguments(), arguments);
  for (Operation &op : block.without_terminator()) {
    Outcome outcome = step(&op, frame);
    Values *results = outcome.getValues();
    if (!results)
      return outcome;
    if (failed(checkResults(&op, frame.locate(&op), *results)))
      return failure();
    frame.mapping.map(op.getResults(), *results);
  }
  return frame.lookup(block.getTerminator()->getOperands());
}

LogicalResult Evaluator::runEntry(func::FuncOp entry) {
  Values arguments(body.getArguments());
  for (auto [position, value] : llvm::enumerate(arguments)) {
    Attribute held = entry.getArgAttr(position, kInstanceAttr);
    if (!held && !isa<ObjectType, LiteralType, AnyType>(value.getType()))
      continue;
    auto name = dyn_cast_if_present<FlatSymbolRefAttr>(held);
    if (!isa_and_present<LiteralAttr>(held) &&
        !(name && symbols.lookup<InstanceOp>(name.getAttr())))
      return entry.emitOpError("needs an instance or a literal in the ")
             << kInstanceAttr << " attribute of argument " << position;
    Type declared = value.getType();
    value = materialize(held);
    if (!conforms(value.getType(), declared))
      return entry.emitOpError("takes ")
             << declared << " as argument " << position << ", but " << held
             << " is " << value.getType();
  }

  Frame frame;
  Outcome outcome = run(entry.front(), arguments, frame);
  if (const Raised *raised = outcome.getRaised())
    return emitError(raised->loc, raised->str());
  Values *returned = outcome.getValues();
  Location end = entry.front().getTerminator()->getLoc();
  if (!returned || failed(heap.emitChanges(builder, *returned, end)))
    return failure();
  func::ReturnOp::create(builder, end, *returned);
  return success();
}
