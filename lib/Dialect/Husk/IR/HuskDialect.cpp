// Registration of the dialect, and the custom syntax of its ops.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Builders.h"

using namespace mlir;
using namespace husk;

/// entries ::= `{` (key `=` value (`,` key `=` value)*)? `}`
static ParseResult parseEntries(OpAsmParser &parser, ArrayAttr &keys,
                                ArrayAttr &values) {
  SmallVector<Attribute> parsedKeys, parsedValues;
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::Braces, [&] {
        return failure(parser.parseAttribute(parsedKeys.emplace_back()) ||
                       parser.parseEqual() ||
                       parser.parseAttribute(parsedValues.emplace_back()));
      }))
    return failure();
  keys = parser.getBuilder().getArrayAttr(parsedKeys);
  values = parser.getBuilder().getArrayAttr(parsedValues);
  return success();
}

static void printEntries(OpAsmPrinter &printer, Operation *, ArrayAttr keys,
                         ArrayAttr values) {
  printer << '{';
  llvm::interleaveComma(llvm::zip(keys, values), printer, [&](auto entry) {
    printer << std::get<0>(entry) << " = " << std::get<1>(entry);
  });
  printer << '}';
}

/// argument ::= ssa-use | attribute | `[` (argument (`,` argument)*)? `]`
static ParseResult
parseArguments(OpAsmParser &parser, ArrayAttr &arguments,
               SmallVectorImpl<OpAsmParser::UnresolvedOperand> &operands,
               bool nested = false) {
  SmallVector<Attribute> parsed;
  auto parseArgument = [&]() -> ParseResult {
    OpAsmParser::UnresolvedOperand operand;
    if (OptionalParseResult result = parser.parseOptionalOperand(operand);
        result.has_value()) {
      operands.push_back(operand);
      parsed.push_back(OperandAttr::get(parser.getContext()));
      return *result;
    }
    if (failed(parser.parseOptionalLSquare()))
      return parser.parseAttribute(parsed.emplace_back());
    ArrayAttr list = parser.getBuilder().getArrayAttr({});
    if (failed(parser.parseOptionalRSquare()) &&
        (parseArguments(parser, list, operands, true) || parser.parseRSquare()))
      return failure();
    parsed.push_back(list);
    return success();
  };
  using Delimiter = AsmParser::Delimiter;
  if (parser.parseCommaSeparatedList(
          nested ? Delimiter::None : Delimiter::Paren, parseArgument))
    return failure();
  arguments = parser.getBuilder().getArrayAttr(parsed);
  return success();
}

/// Prints `arguments`, and takes the operands that it uses off `operands`.
static void printArgumentList(OpAsmPrinter &printer, ArrayAttr arguments,
                              ValueRange &operands) {
  llvm::interleaveComma(arguments, printer, [&](Attribute argument) {
    if (isa<OperandAttr>(argument)) {
      printer << operands.front();
      operands = operands.drop_front();
    } else if (auto list = dyn_cast<ArrayAttr>(argument)) {
      printer << '[';
      printArgumentList(printer, list, operands);
      printer << ']';
    } else if (isa<IntegerAttr>(argument)) {
      printer.printAttributeWithoutType(argument);
    } else {
      printer << argument;
    }
  });
}

static void printArguments(OpAsmPrinter &printer, Operation *,
                           ArrayAttr arguments, ValueRange operands) {
  printer << '(';
  printArgumentList(printer, arguments, operands);
  printer << ')';
}

/// Takes no text: the type follows from the literal or truth value.
static ParseResult parseTypeOf(OpAsmParser &parser, Attribute value,
                               Type &type) {
  Builder &builder = parser.getBuilder();
  type = isa<BoolAttr>(value) ? Type(builder.getI1Type())
                              : builder.getType<LiteralType>();
  return success();
}

static void printTypeOf(OpAsmPrinter &, Operation *, Attribute, Type) {}

#include "husk/Dialect/Husk/IR/HuskDialect.cpp.inc"
#include "husk/Dialect/Husk/IR/HuskEnums.cpp.inc"
#include "husk/Dialect/Husk/IR/HuskInterfaces.cpp.inc"

#define GET_OP_CLASSES
#include "husk/Dialect/Husk/IR/HuskOps.cpp.inc"

void HuskDialect::initialize() {
  registerTypes();
  registerAttributes();
  addOperations<
#define GET_OP_LIST
#include "husk/Dialect/Husk/IR/HuskOps.cpp.inc"
      >();
}

Operation *HuskDialect::materializeConstant(OpBuilder &builder, Attribute value,
                                            Type type, Location loc) {
  return arith::ConstantOp::materialize(builder, value, type, loc);
}
