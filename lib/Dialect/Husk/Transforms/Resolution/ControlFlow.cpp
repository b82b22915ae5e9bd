// The evaluator's regions: exceptions, and entries that become the results of
// branches and loops.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Evaluator.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/IR/Matchers.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace husk;

/// One way through a region, and the state at its end.
struct Evaluator::Path {
  Outcome outcome;
  Heap heap;
  Block *block;

  /// Whether `value` can leave the region. Objects can't, since each must have
  /// one name; nor can the attributes of a tensor that is made in it.
  bool canYield(Value value) const {
    return value && !isa<ObjectType>(value.getType()) &&
           !(isInside(value, block->getParentOp()) && heap.hasEntries(value));
  }

  /// Ends the region. A path that raises never gets as far as the values.
  void yield(Values values, Location loc) const {
    auto builder = OpBuilder::atBlockEnd(block);
    if (const Raised *raised = outcome.getRaised()) {
      RaiseOp::create(builder, raised->loc, raised->type, raised->message);
      for (Value &value : values)
        value = ub::PoisonOp::create(builder, loc, value.getType());
    }
    scf::YieldOp::create(builder, loc, values);
  }
};

Value Evaluator::valueOf(Heap::Entry entry) {
  auto held = dyn_cast_if_present<Attribute>(entry);
  if (!held)
    return dyn_cast_if_present<Value>(entry);
  return isa<LocationAttr>(held) ? Value() : materialize(held);
}

/// Evaluates `block` into `into`, and leaves the heap as it was.
Evaluator::Path Evaluator::follow(Block &block, ValueRange arguments,
                                  Frame &frame, Block &into) {
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPointToEnd(&into);
  Heap before = heap;
  Outcome outcome = run(block, arguments, frame);
  if (const Raised *raised = outcome.getRaised(); raised && catching)
    outcome = emitPathDependent(raised->loc, "catching this " + raised->type,
                                into.getParentOp()->getLoc());
  return {std::move(outcome), std::exchange(heap, std::move(before)), &into};
}

Outcome Evaluator::evaluate(TryOp op, Frame &frame) {
  ++catching;
  Outcome outcome = run(op.getBody().front(), {}, frame);
  --catching;
  const Raised *raised = outcome.getRaised();
  if (!raised ||
      (op.getException() != raised->type && op.getException() != "Exception"))
    return outcome;
  return run(op.getHandler().front(), materializeText(raised->str()), frame);
}

Outcome Evaluator::evaluate(scf::IfOp op, Frame &frame) {
  Location loc = frame.locate(op);
  Value condition = frame.mapping.lookup(op.getCondition());
  if (APInt known; matchPattern(condition, m_ConstantInt(&known))) {
    Region &taken = known.isZero() ? op.getElseRegion() : op.getThenRegion();
    return taken.empty() ? Values() : run(taken.front(), {}, frame);
  }

  // The results are not known until both paths have been followed.
  auto draft = scf::IfOp::create(builder, loc, TypeRange(), condition,
                                 /*addThenBlock=*/true, /*addElseBlock=*/true);
  Path first = follow(*op.thenBlock(), {}, frame, *draft.thenBlock());
  Path second = op.elseBlock() && !first.outcome.isDiagnostic()
                    ? follow(*op.elseBlock(), {}, frame, *draft.elseBlock())
                    : Path{Values(), heap, draft.elseBlock()};
  if (first.outcome.isDiagnostic() || second.outcome.isDiagnostic())
    return failure();
  if (first.outcome.getRaised() && second.outcome.getRaised())
    return emitError(first.outcome.getRaised()->loc,
                     first.outcome.getRaised()->str());
  // A path that raises agrees with whatever the other does.
  Path &a = first.outcome.getValues() ? first : second;
  Path &b = second.outcome.getValues() ? second : first;

  // Gives the value itself, or the number of the result that will carry it.
  Values fromA, fromB;
  auto join = [&](Value x, Value y) -> Heap::Entry {
    if (x && x == y && !isInside(x, draft))
      return x;
    if (!a.canYield(x) || !b.canYield(y) || x.getType() != y.getType())
      return LocationAttr(loc);
    fromA.push_back(x);
    fromB.push_back(y);
    return builder.getIndexAttr(fromA.size() - 1);
  };
  SmallVector<Heap::Entry> results;
  for (auto [x, y] : llvm::zip(*a.outcome.getValues(), *b.outcome.getValues()))
    if (results.emplace_back(join(x, y)) == Heap::Entry(LocationAttr(loc)))
      return emitPathDependent(loc, "the object that this gives", loc);
  heap = a.heap;
  SmallVector<std::pair<Heap::Place, Heap::Entry>> changes;
  for (Heap::Place place : heap.compare(b.heap, draft))
    changes.emplace_back(place, join(valueOf(a.heap.lookup(place)),
                                     valueOf(b.heap.lookup(place))));

  first.yield(fromA, loc);
  second.yield(fromB, loc);
  auto joined =
      scf::IfOp::create(builder, loc, ValueRange(fromA).getTypes(), condition,
                        /*addThenBlock=*/false, /*addElseBlock=*/false);
  joined.getThenRegion().takeBody(draft.getThenRegion());
  joined.getElseRegion().takeBody(draft.getElseRegion());
  draft.erase();

  auto finish = [&](Heap::Entry entry) -> Heap::Entry {
    auto number = dyn_cast_if_present<IntegerAttr>(dyn_cast<Attribute>(entry));
    return number ? joined.getResult(number.getInt()) : entry;
  };
  for (auto [place, entry] : changes)
    heap.store(place, finish(entry));
  return llvm::map_to_vector(
      results, [&](Heap::Entry entry) { return cast<Value>(finish(entry)); });
}

/// Finds what a loop carries by trial: it evaluates the body, and starts again
/// with one more argument for each entry that the body turns out to change.
class Evaluator::Loop {
public:
  Loop(Evaluator &evaluator, scf::ForOp original, Frame &frame)
      : evaluator(evaluator), heap(evaluator.heap), original(original),
        frame(frame), loc(frame.locate(original)), before(heap),
        given(frame.lookup(original.getInitArgs())) {}

  Outcome evaluate();

private:
  void start();
  Values mergeWithObjects(ValueRange carriedValues) const;
  bool learn(Path &path);
  Outcome finish(Path &path);

  Evaluator &evaluator;
  Heap &heap;
  scf::ForOp original, loop;
  Frame &frame;
  Location loc;
  Heap before;
  /// The initial values of the loop's own arguments.
  Values given;
  /// The entries that change: those that an argument can carry, and the rest.
  SetVector<Heap::Place> carried, lost;
};

static bool isObject(Value value) { return isa<ObjectType>(value.getType()); }

/// Makes an empty loop, and the heap as its body finds it.
void Evaluator::Loop::start() {
  heap = before;
  Values initial = llvm::filter_to_vector(given, std::not_fn(isObject));
  for (Heap::Place place : carried)
    initial.push_back(evaluator.valueOf(heap.lookup(place)));
  Values range = frame.lookup(original.getOperands().take_front(3));
  loop = scf::ForOp::create(
      evaluator.builder, loc, range[0], range[1], range[2], initial,
      [](OpBuilder &, Location, Value, ValueRange) {},
      original.getUnsignedCmp());
  for (auto [place, value] :
       llvm::zip(carried, loop.getRegionIterArgs().take_back(carried.size())))
    heap.store(place, value);
  for (Heap::Place place : lost)
    heap.store(place, LocationAttr(loc));
}

/// The values of the loop's own arguments. An object among them never changes.
Values Evaluator::Loop::mergeWithObjects(ValueRange carriedValues) const {
  auto next = carriedValues.begin();
  return llvm::map_to_vector(
      given, [&](Value value) { return isObject(value) ? value : *next++; });
}

/// Returns whether `path` changes an entry in a way that was not foreseen.
bool Evaluator::Loop::learn(Path &path) {
  bool isNew = false;
  for (Heap::Place place : heap.compare(path.heap, loop)) {
    Value first = evaluator.valueOf(before.lookup(place));
    Value next = evaluator.valueOf(path.heap.lookup(place));
    if (lost.contains(place) ||
        (first && first == next && !carried.contains(place)))
      continue;
    if (path.canYield(first) && path.canYield(next) &&
        first.getType() == next.getType()) {
      isNew |= carried.insert(place);
    } else {
      carried.remove(place);
      isNew |= lost.insert(place);
    }
  }
  return isNew;
}

Outcome Evaluator::Loop::finish(Path &path) {
  Values yielded(loop.getRegionIterArgs());
  if (Values *own = path.outcome.getValues()) {
    yielded.clear();
    for (auto [first, next] : llvm::zip(given, *own)) {
      if (isObject(first)
              ? first != next
              : !path.canYield(next) || first.getType() != next.getType())
        return emitPathDependent(loc, "the object that this carries", loc);
      if (!isObject(first))
        yielded.push_back(next);
    }
    for (Heap::Place place : carried)
      yielded.push_back(evaluator.valueOf(path.heap.lookup(place)));
  }
  path.yield(yielded, loc);
  for (auto [place, value] :
       llvm::zip(carried, loop.getResults().take_back(carried.size())))
    heap.store(place, value);
  return mergeWithObjects(loop.getResults());
}

Outcome Evaluator::Loop::evaluate() {
  for (;; loop.erase()) {
    start();
    Values arguments = {loop.getInductionVar()};
    arguments.append(mergeWithObjects(loop.getRegionIterArgs()));
    Path path = evaluator.follow(*original.getBody(), arguments, frame,
                                 *loop.getBody());
    if (path.outcome.isDiagnostic())
      return failure();
    const Raised *raised = path.outcome.getRaised();
    if (std::optional<APInt> count = loop.getStaticTripCount();
        raised && count && !count->isZero())
      return emitError(raised->loc, raised->str());
    if (raised || !learn(path))
      return finish(path);
  }
}

Outcome Evaluator::evaluate(scf::ForOp op, Frame &frame) {
  return Loop(*this, op, frame).evaluate();
}
