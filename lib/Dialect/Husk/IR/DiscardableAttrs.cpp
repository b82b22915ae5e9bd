// Verifies the dialect's attributes on ops and arguments that are not its own.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "mlir/Interfaces/FunctionInterfaces.h"

using namespace mlir;
using namespace husk;

namespace {
enum class Place : uint8_t { Module, Function, Argument, Result, Call, Pack };

struct Rule {
  StringLiteral name;
  Place place;
  /// `op` has the attribute, or is the function whose argument has it.
  bool (*holds)(Attribute value, Operation *op);
  StringLiteral wanted;
};
} // namespace

template <typename... Kinds>
static bool is(Attribute value, Operation *) {
  return isa<Kinds...>(value);
}

template <typename... Kinds>
static bool isListOf(Attribute value, Operation *) {
  auto list = dyn_cast<ArrayAttr>(value);
  return list && llvm::all_of(list, llvm::IsaPred<Kinds...>);
}

static bool isResultNumber(int64_t number, Operation *function) {
  return number >= 0 &&
         number < cast<FunctionOpInterface>(function).getNumResults();
}

static bool areResultNumbers(Attribute value, Operation *function) {
  auto numbers = dyn_cast<DenseI64ArrayAttr>(value);
  return numbers && llvm::all_of(numbers.asArrayRef(), [&](int64_t number) {
           return isResultNumber(number, function);
         });
}

static bool areReturned(Attribute value, Operation *function) {
  return isListOf<ResultAttr, LiteralAttr, FlatSymbolRefAttr>(value,
                                                              function) &&
         llvm::all_of(cast<ArrayAttr>(value), [&](Attribute element) {
           auto result = dyn_cast<ResultAttr>(element);
           return !result || isResultNumber(result.getIndex(), function);
         });
}

using enum Place;
static constexpr auto kRules = std::to_array<Rule>(
    {{kLayoutsAttr, Module, isListOf<LayoutAttr, ObstacleAttr, UnitAttr>,
      "a list of layouts and obstacles on a module"},
     {kArgumentsAttr, Function,
      isListOf<FlatSymbolRefAttr, LiteralAttr, IntegerAttr>,
      "a list of guards, literals and positions on a function"},
     {kReturnsAttr, Function, areReturned,
      "a list of objects, literals and results on a function"},
     {kOutputsAttr, Function, areResultNumbers,
      "numbers of results on a function"},
     {kSavedAttr, Function, areResultNumbers,
      "numbers of results on a function"},
     {kProductsAttr, Function, isListOf<UseAttr>,
      "a list of #husk.use on a function"},
     {kFrozenAttr, Function, is<UnitAttr>, "a mark on a function"},
     {kSpecificAttr, Function, is<UnitAttr>, "a mark on a function"},
     {kSharedBytesAttr, Function, is<IntegerAttr>, "an integer on a function"},
     {kInstanceAttr, Argument, is<FlatSymbolRefAttr, LiteralAttr>,
      "an instance or a literal on an argument"},
     {kSourceAttr, Argument, is<FlatSymbolRefAttr, IntegerAttr>,
      "a guard or a position on an argument"},
     {kStateAttr, Argument, is<UnitAttr>, "a mark on an argument"},
     {kTangentAttr, Argument, is<UnitAttr>, "a mark on an argument"},
     {kActivationAttr, Argument, is<UnitAttr>, "a mark on an argument"},
     {kPackAttr, Argument, is<IntegerAttr>, "an integer on an argument"},
     {kNameAttr, Argument, is<StringAttr>,
      "a string on an argument or a result"},
     {kNameAttr, Result, is<StringAttr>, "a string on an argument or a result"},
     {kTrainedAttr, Call, is<UnitAttr>, "a mark on a husk.op"},
     {kCorrectedAttr, Call, is<UnitAttr>, "a mark on a husk.op"},
     {kRotatedAttr, Call, is<UnitAttr>, "a mark on a husk.op"},
     {kSparseAttr, Call, is<IntegerAttr>, "an integer on a husk.op"},
     {kKernelAttr, Pack, is<StringAttr>, "a string on a husk.pack"}});

static LogicalResult verifyAt(std::optional<Place> place, Operation *op,
                              NamedAttribute attribute) {
  const Rule *broken = nullptr;
  for (const Rule &rule : kRules) {
    if (rule.name != attribute.getName().getValue())
      continue;
    if (rule.place == place && rule.holds(attribute.getValue(), op))
      return success();
    broken = &rule;
  }
  if (!broken)
    return op->emitOpError("has the unknown attribute ") << attribute.getName();
  return op->emitOpError("has ")
         << attribute.getName() << ", which must be " << broken->wanted;
}

LogicalResult HuskDialect::verifyOperationAttribute(Operation *op,
                                                    NamedAttribute attribute) {
  return verifyAt(isa<ModuleOp>(op)              ? Module
                  : isa<FunctionOpInterface>(op) ? Function
                  : isa<TorchOp>(op)             ? Call
                  : isa<PackOp>(op)              ? Pack
                                                 : std::optional<Place>(),
                  op, attribute);
}

LogicalResult HuskDialect::verifyRegionArgAttribute(Operation *op, unsigned,
                                                    unsigned,
                                                    NamedAttribute attribute) {
  return verifyAt(Argument, op, attribute);
}

LogicalResult
HuskDialect::verifyRegionResultAttribute(Operation *op, unsigned, unsigned,
                                         NamedAttribute attribute) {
  return verifyAt(Result, op, attribute);
}
