// Makes a husk.decode of the ops that compute a weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Decoding.h"
#include "ElementFinder.h"
#include "husk/Dialect/Husk/IR/Elements.h"
#include "husk/Dialect/Husk/Transforms/RemoveWrites.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace husk;

/// Erases what the result does not need, and gives the `tensors` that it does.
static SmallVector<Value> prune(Block &body, ArrayRef<Value> tensors) {
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(body)))
    if (op.use_empty() && !isa<YieldOp>(op))
      op.erase();
  SmallVector<Value> kept;
  for (auto [argument, tensor] :
       llvm::zip(body.getArguments().drop_front(2), tensors))
    if (!argument.use_empty())
      kept.push_back(tensor);
  body.eraseArguments([](BlockArgument argument) {
    return argument.use_empty() && !argument.getType().isIndex();
  });
  return kept;
}

/// The write that keeps `function` from being rid of all, if there is one.
static std::optional<Culprit> tryRemovingWrites(func::FuncOp function,
                                                const Recipe &recipe) {
  Culprit culprit;
  ScopedDiagnosticHandler note(function.getContext(), [&](Diagnostic &error) {
    for (Operation *op : recipe.ops)
      if (op->getLoc() == error.getLocation())
        culprit = Culprit::of(cast<TorchOp>(op));
  });
  return succeeded(removeWrites(function)) ? std::nullopt
                                           : std::optional(culprit);
}

Decoding Decoding::find(const Weight &weight, const Recipe &recipe,
                        const Aliasing &aliasing) {
  Decoding found;
  found.ends = weight.ends;
  found.rows = weight.isAdjoint ? weight.columns : weight.rows;
  found.columns = weight.isAdjoint ? weight.rows : weight.columns;
  husk::TensorType type = weight.value.getType();
  if (weight.isOpaque || !type.getElementType().isFloat() ||
      type.getNumElements() > DecodeOp::kMaxElements)
    return found;

  IRMapping copies;
  OwningOpRef<func::FuncOp> function = recipe.outlinePlain(weight, copies);
  if (std::optional<Culprit> write = tryRemovingWrites(*function, recipe)) {
    found.culprit = *write;
    return found;
  }
  DenseMap<Value, Value> originals;
  for (auto [original, copy] : copies.getValueMap())
    if (aliasing.getWriters(original).empty())
      originals[copy] = original;

  auto body = std::make_unique<Block>();
  Location loc = weight.value.getLoc();
  Type index = IndexType::get(loc.getContext());
  Index row(body->addArgument(index, loc),
            weight.getNumMatrices() * found.rows),
      column(body->addArgument(index, loc), found.columns);
  ElementFinder finder(*body, originals, type);
  Indices at(type.getRank() - 2);
  if (weight.ends) {
    at[0] = finder.indices.divide(row, found.rows);
    row = finder.indices.wrap(row, found.rows);
  }
  if (weight.isTransposed != weight.isAdjoint)
    std::swap(row, column);
  at.append({row, column});
  Value element = finder.find(function->front().back().getOperand(0), at);
  found.culprit = finder.culprit;
  if (!element)
    return found;
  YieldOp::create(finder.b,
                  convertElement(finder.b, element, type.getElementType(),
                                 finder.b.getF32Type()));
  found.tensors = prune(*body, finder.tensors.getArrayRef());
  found.body = std::move(body);
  return found;
}

DecodeOp Decoding::create(TorchBuilder &builder, TensorValue input,
                          husk::TensorType result) {
  auto op =
      DecodeOp::create(builder, result, input, ends, tensors, ValueRange(),
                       rows, columns, IntegerAttr(), FlatSymbolRefAttr());
  op.getBody().push_back(body.release());
  return op;
}
