// The function that allocates and launches for one use of a weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "HostFunction.h"

using namespace mlir;

namespace husk::cuda {

using Layout = FragmentLayout;
static constexpr int64_t kBlockRows = kWarps * Layout::kStripRows;

static std::string print(Type type) {
  std::string text;
  llvm::raw_string_ostream(text) << type;
  return text;
}

HostFunction::HostFunction(gpu::GPUModuleOp kernels, WeightUse use,
                           const KernelSpec &spec, TypeRange arguments)
    : kernels(kernels), b(use.op->getLoc(), kernels.getContext()), spec(spec),
      suffix(getKernelName(spec.layout, spec.activation)),
      outputs(use.pack.getType().getRows()),
      columns(use.pack.getType().getColumns()),
      tiles(spec.layout.getNumTiles(columns)) {
  function =
      func::FuncOp::create(b.getLoc(), "", b.getFunctionType(arguments, {}));
  function->setPrivate();
  Block *body = function->addEntryBlock();
  b.setInsertionPointToEnd(body);
  input = cast<TensorValue>(body->getArgument(0));
  weight = body->getArgument(1);
  if (arguments.size() > 2)
    bias = cast<TensorValue>(body->getArgument(2));
  rows = ExtentOp::create(b, b.getI64Type(), input, 0);
}

TensorValue HostFunction::allocate(int64_t width, Type element) {
  return AllocOp::create(
      b, input.getType().getDense({ShapedType::kDynamic, width}, element),
      rows);
}

StringAttr HostFunction::launch(const Twine &name, Generator *generate,
                                Sizes grid, Sizes scalars, ValueRange inputs,
                                ValueRange outputs) {
  StringAttr symbol = b.getStringAttr(name);
  if (!kernels.lookupSymbol(symbol))
    generate(kernels, symbol, spec);
  auto toValue = [&](OpFoldResult size) -> Value {
    if (auto value = dyn_cast<Value>(size))
      return value;
    return arith::ConstantOp::create(b, cast<TypedAttr>(cast<Attribute>(size)));
  };
  SmallVector<Value> blocks = llvm::map_to_vector(grid, toValue);
  while (blocks.size() < 3)
    blocks.push_back(toValue(size(1)));
  GPULaunchOp::create(b,
                      SymbolRefAttr::get(kernels.getSymNameAttr(),
                                         FlatSymbolRefAttr::get(symbol)),
                      blocks[0], blocks[1], blocks[2],
                      llvm::map_to_vector(scalars, toValue), inputs, outputs);
  return symbol;
}

/// The input in the weight's stored columns, as `element`.
TensorValue HostFunction::prepare(Type element) {
  TensorValue prepared = allocate(tiles * Layout::kTileColumns, element);
  bool isOperand = element == spec.getOperand();
  launch((isOperand ? "prepare_" : "gather_") + suffix,
         isOperand ? generatePrepareKernel : generateGatherKernel,
         {rows, size(tiles)}, {size(columns), size(tiles)}, {input, weight},
         prepared);
  return prepared;
}

TensorValue HostFunction::decode(int64_t width) {
  TensorValue dense = AllocOp::create(
      b,
      input.getType().getDense({outputs, tiles * Layout::kTileColumns},
                               spec.activation),
      ValueRange());
  mainKernel = launch("decode_" + suffix, generateDecodeKernel,
                      {size(ceilDiv(outputs, kBlockRows)), size(tiles)},
                      {size(outputs), size(tiles)}, weight, dense);
  return b.narrow(dense, 1, width);
}

Value HostFunction::countRowTiles(Tier tier) {
  auto constant = [&](int64_t value) {
    return arith::ConstantIntOp::create(b, value, 64);
  };
  Value last = arith::AddIOp::create(b, rows, constant(tier.tileRows - 1));
  return arith::FloorDivSIOp::create(b, last, constant(tier.tileRows));
}

void HostFunction::finish(StringRef name, Value result) {
  func::ReturnOp::create(b, result);
  function->setSymName(name);
  function->setType(
      b.getFunctionType(function->getArgumentTypes(), result.getType()));
}

void HostFunction::lookUp() {
  Value result = allocate(columns, spec.activation);
  mainKernel = launch("rows_" + suffix, generateRowsKernel,
                      {rows, size(ceilDiv(tiles, kLookupTiles))},
                      {size(outputs), size(columns), size(tiles)},
                      {input, weight}, result);
  finish("look_up", result);
}

void HostFunction::multiply(Tier tier) {
  spec.tileRows = tier.tileRows;
  spec.stages = tier.stages;
  // The kernel copies whole vectors, as they are.
  bool isReady =
      !spec.layout.hasSources() && !spec.layout.hasFactors &&
      spec.getOperand() == spec.activation &&
      columns * getBytes(spec.activation) % Layout::kVectorBytes == 0;
  TensorValue operand = isReady ? input : prepare(spec.getOperand());

  // Another tensor takes the place of one that is not needed, and is not used.
  int64_t splits = tier.splits;
  int64_t padded = ceilDiv(outputs, Layout::kStripRows) * Layout::kStripRows;
  Value result = allocate(outputs, spec.getResult());
  Value partials =
      splits > 1 ? allocate(splits * padded, spec.getSum()) : result;
  Value addend = bias ? bias : weight;
  OpFoldResult hasBias = size(bias ? 1 : 0);

  mainKernel = launch(
      "multiply" + Twine(tier.tileRows) + "x" + Twine(tier.stages) + "_" +
          suffix,
      generateMultiplyKernel,
      {countRowTiles(tier), size(ceilDiv(outputs, kBlockRows)), size(splits)},
      {rows, size(outputs), size(getShape(operand)[1]), size(tiles), hasBias},
      {operand, weight, addend}, {partials, result});
  if (splits > 1)
    launch("reduce_" + print(spec.getResult()), generateReduceKernel,
           {rows, size(ceilDiv(outputs, DeviceBuilder::kThreads))},
           {rows, size(outputs), size(splits), hasBias}, {partials, addend},
           result);
  finish("multiply", result);
}

void HostFunction::decodeAndMultiply() {
  // An integer product takes only multiples of 8 columns, as stored ones are.
  bool isInteger = spec.activation.isInteger();
  bool isReady = !spec.layout.hasSources() && !spec.layout.hasFactors &&
                 (!isInteger || columns % 8 == 0);
  TensorValue operand = isReady ? input : prepare(spec.activation);

  TensorValue matrix = b.transpose(decode(getShape(operand)[1]));
  husk::TensorType type = input.getType().getDense(
      {ShapedType::kDynamic, outputs}, spec.getResult());
  finish("decode_and_multiply",
         bias ? b.call(aten::Addmm, {bias, operand, matrix}, type)
              : b.call(isInteger ? aten::IntMm : aten::Mm, {operand, matrix},
                       type));
}

void HostFunction::multiplyTransposed(Tier tier) {
  auto getType = [&](int64_t width) {
    return input.getType().getDense({ShapedType::kDynamic, width},
                                    spec.activation);
  };
  if (!tier.tileRows)
    return finish("decode_and_multiply_transposed",
                  b.call(aten::Mm, {input, decode(columns)}, getType(columns)));

  // The kernel copies whole vectors.
  spec.tileRows = tier.tileRows;
  int64_t width =
      llvm::alignTo(outputs, Layout::kVectorBytes / getBytes(spec.activation));
  TensorValue operand =
      width == outputs
          ? input
          : b.call(aten::Pad, {input, b.getI64ArrayAttr({0, width - outputs})},
                   getType(width));
  Value result = allocate(columns, spec.activation);
  mainKernel =
      launch("transposed_" + suffix, generateTransposedKernel,
             {countRowTiles(tier), size(tiles)},
             {rows, size(outputs), size(columns), size(width), size(tiles)},
             {operand, weight}, result);
  finish("multiply_transposed", result);
}

} // namespace husk::cuda
