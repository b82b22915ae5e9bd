// Builds a callee of `husk.checked_call`.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Callee.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace husk::cuda {

std::string Target::nameKernel(StringRef stem, StringRef description) {
  llvm::StringMap<size_t> &own = numbers[stem];
  return (stem + Twine(own.try_emplace(description, own.size()).first->second))
      .str();
}

Callee::Callee(Target &target, Location location, TypeRange arguments)
    : target(target), b(location, location.getContext()),
      function(func::FuncOp::create(location, "",
                                    b.getFunctionType(arguments, {}))) {
  function->setPrivate();
  b.setInsertionPointToEnd(function->addEntryBlock());
}

Value Callee::constant(int64_t value) {
  return arith::ConstantIntOp::create(b, value, 64);
}

Value Callee::toValue(OpFoldResult size) {
  if (auto value = dyn_cast<Value>(size))
    return value;
  return arith::ConstantOp::create(b, cast<TypedAttr>(cast<Attribute>(size)));
}

Value Callee::divideUp(Value count, int64_t divisor) {
  return compute<arith::FloorDivSIOp>(
      compute<arith::AddIOp>(count, size(divisor - 1)), size(divisor));
}

Value Callee::countTiles(Value rows, int64_t tileRows) {
  if (!ends || tileRows == 1)
    return divideUp(rows, tileRows);
  // Each group may end with a tile that it does not fill, and so may the rows
  // that are in none.
  return compute<arith::AddIOp>(
      compute<arith::FloorDivSIOp>(rows, size(tileRows)),
      compute<arith::MinSIOp>(rows, size(getShape(ends)[0] + 1)));
}

void Callee::launch(const Twine &name, function_ref<void(StringRef)> generate,
                    const Launch &launch) {
  kernel = b.getStringAttr((ends && launch.routes ? "routed_" : "") + name);
  if (!target.kernels.lookupSymbol(kernel))
    generate(kernel);
  auto toValues = [&](Sizes sizes) {
    return llvm::map_to_vector(sizes,
                               [&](OpFoldResult own) { return toValue(own); });
  };
  SmallVector<Value> blocks = toValues(launch.grid);
  while (blocks.size() < 3)
    blocks.push_back(constant(1));
  SmallVector<Value> scalars = toValues(launch.scalars), inputs(launch.inputs);
  if (ends && launch.routes) {
    scalars.push_back(constant(getShape(ends)[0]));
    inputs.insert(inputs.begin(), ends);
  }
  GPULaunchOp::create(b,
                      SymbolRefAttr::get(target.kernels.getSymNameAttr(),
                                         FlatSymbolRefAttr::get(kernel)),
                      blocks[0], blocks[1], blocks[2], scalars, inputs,
                      launch.outputs, launch.counts);
}

FlatSymbolRefAttr Callee::finish(StringRef name, ValueRange results) {
  func::ReturnOp::create(b, results);
  for (Operation &op :
       llvm::make_early_inc_range(llvm::reverse(function->front())))
    if (op.use_empty() && isa<arith::ArithDialect>(op.getDialect()))
      op.erase();
  function->setSymName(name);
  function->setType(
      b.getFunctionType(function->getArgumentTypes(), results.getTypes()));
  return target.functions.add(std::move(function));
}

std::string describe(Operation *op) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  op->print(stream, OpPrintingFlags().assumeVerified().useLocalScope());
  return text;
}

} // namespace husk::cuda
