// Reads what husk-compile is given.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Input.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"
#include "husk/Schema/Buffers.h"
#include "mlir/AsmParser/AsmParser.h"
#include "mlir/AsmParser/AsmParserState.h"
#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Parser/Parser.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;
using namespace husk;

static OwningOpRef<ModuleOp> parseWithNames(llvm::SourceMgr &sources,
                                            MLIRContext &context) {
  Block block;
  AsmParserState state;
  if (failed(parseAsmSourceFile(sources, &block, &context, &state)))
    return {};
  block.walk([&](func::FuncOp function) {
    if (function.isExternal())
      return;
    for (auto [argument, own] :
         llvm::zip(function.getArguments(),
                   state.getBlockDef(&function.front())->arguments)) {
      StringRef name(own.loc.Start.getPointer(),
                     own.loc.End.getPointer() - own.loc.Start.getPointer());
      argument.setLoc(NameLoc::get(StringAttr::get(&context, name.drop_front()),
                                   argument.getLoc()));
    }
  });
  return mlir::detail::constructContainerOpForParserIfNecessary<ModuleOp>(
      &block, &context, UnknownLoc::get(&context));
}

static LogicalResult attach(const schema::MeasurementsT &measured,
                            ModuleOp module) {
  // No program has more products than its text has bytes.
  SmallVector<Attribute> layouts;
  for (const auto &weight : measured.weights) {
    Attribute own;
    if (weight->layout)
      own = LayoutAttr::from(module.getLoc(),
                             PackedLayout::read(*weight->layout));
    else if (weight->obstacle)
      own = ObstacleAttr::get(module.getContext(), Obstacle(*weight->obstacle));
    if (!own || weight->index >= measured.ir.size())
      return emitError(module.getLoc(), "the measurement of weight ")
             << weight->index << " is malformed";
    if (weight->index >= layouts.size())
      layouts.resize(weight->index + 1, UnitAttr::get(module.getContext()));
    layouts[weight->index] = own;
  }
  module->setAttr(kLayoutsAttr, ArrayAttr::get(module.getContext(), layouts));
  return success();
}

OwningOpRef<ModuleOp> husk::readInput(std::unique_ptr<llvm::MemoryBuffer> input,
                                      llvm::SourceMgr &sources,
                                      MLIRContext &context, bool keepsNames) {
  auto measured = schema::fromBytes<schema::MeasurementsT>(input->getBuffer());
  if (measured)
    input = llvm::MemoryBuffer::getMemBufferCopy(
        llvm::toStringRef(measured->ir), input->getBufferIdentifier());
  bool hasNames = keepsNames && !isBytecode(*input);
  sources.AddNewSourceBuffer(std::move(input), llvm::SMLoc());
  OwningOpRef<ModuleOp> module =
      hasNames ? parseWithNames(sources, context)
               : parseSourceFile<ModuleOp>(sources, &context);
  if (module && measured) {
    context.loadDialect<HuskDialect>();
    if (failed(attach(*measured, *module)))
      return {};
  }
  return module;
}
