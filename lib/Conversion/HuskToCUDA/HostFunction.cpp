// The function that allocates and launches for one use of a weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "HostFunction.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace husk::cuda {

using Layout = FragmentLayout;

HostFunction::HostFunction(Target &target, Location location,
                           const KernelSpec &spec, TypeRange arguments)
    : Callee(target, location, arguments), spec(spec),
      suffix(getKernelName(spec.layout, spec.activation)),
      input(cast<TensorValue>(getArguments()[0])), weight(getArguments()[1]),
      rows(constant(1)), outputs(cast<PackedType>(weight.getType()).getRows()),
      columns(cast<PackedType>(weight.getType()).getColumns()),
      tiles(spec.layout.getNumTiles(columns)) {
  if (spec.isRouted) {
    ends = getArguments().back();
    outputs = spec.matrixRows;
  }
  bool isIndices = input.getType().getElementType().isInteger(64);
  for (auto [dim, own] : llvm::enumerate(getShape(input).drop_back(!isIndices)))
    rows = compute<arith::MulIOp>(
        rows, materializeSize(b, own, input, static_cast<int64_t>(dim)));
}

TensorValue HostFunction::allocate(int64_t width, Type element) {
  return AllocOp::create(
      b, input.getType().getDense({ShapedType::kDynamic, width}, element),
      rows);
}

void HostFunction::launch(const Twine &name, Generator *generate,
                          const Launch &launch) {
  Callee::launch(
      name, [&](StringRef own) { generate(target.kernels, own, spec); },
      launch);
}

/// The input in the weight's stored columns, as `element`.
TensorValue HostFunction::prepare(Type element) {
  TensorValue prepared = allocate(tiles * Layout::kTileColumns, element);
  bool isOperand = element == spec.getOperand();
  launch((isOperand ? "prepare_" : "gather_") + suffix,
         isOperand ? generatePrepareKernel : generateGatherKernel,
         {{rows, size(tiles)},
          {size(columns), size(tiles)},
          {input, weight},
          prepared});
  return prepared;
}

TensorValue HostFunction::decode(int64_t width) {
  TensorValue dense = AllocOp::create(
      b,
      input.getType().getDense({outputs, tiles * Layout::kTileColumns},
                               spec.activation),
      ValueRange());
  launch("decode_" + suffix, generateDecodeKernel,
         {{size(ceilDiv(outputs, kBlockRows)), size(tiles)},
          {size(outputs), size(tiles)},
          weight,
          dense});
  return b.narrow(dense, 1, width);
}

FlatSymbolRefAttr HostFunction::lookUp() {
  Value result = allocate(columns, spec.activation);
  launch("rows_" + suffix, generateRowsKernel,
         {{rows, size(ceilDiv(tiles, kLookupTiles))},
          {size(outputs), size(columns), size(tiles)},
          {input, weight},
          result});
  return finish("look_up", result);
}

SmallVector<Value> HostFunction::multiplyAll(Tier tier,
                                             ArrayRef<Factor> factors,
                                             ValueRange others) {
  spec.tileRows = tier.tileRows;
  spec.stages = tier.stages;
  TensorValue operand =
      spec.layout.takesInputAsItIs(columns, getBytes(spec.activation))
          ? input
          : prepare(spec.getOperand());
  SmallVector<OpFoldResult> scalars = {rows, size(getWidth(operand.getType())),
                                       size(tiles)};
  SmallVector<Value> inputs = {operand}, results;
  auto addResult = [&](int64_t width, Type element) {
    SmallVector<int64_t> shape(getShape(input));
    shape.back() = width;
    results.push_back(
        husk::allocate(b, input.getType().getDense(shape, element),
                       [&](int64_t dim) {
                         return materializeSize(b, shape[dim], input, dim);
                       })
            .view);
  };
  // Another tensor takes the place of one that is not needed, and is not used.
  int64_t blocks = 0;
  for (auto [own, bias] : factors) {
    int64_t width = ends ? outputs : cast<PackedType>(own.getType()).getRows();
    blocks += ceilDiv(width, kBlockRows);
    scalars.append({size(width), size(bias ? 1 : 0)});
    inputs.append({own, bias ? bias : own});
    if (!spec.epilogue)
      addResult(width, spec.getResult());
  }
  llvm::append_range(inputs, others);

  std::string name =
      llvm::formatv("multiply{0}x{1}_{2}", tier.tileRows, tier.stages, suffix);
  if (spec.weights > 1)
    name += llvm::formatv("_times{0}", spec.weights).str();
  if (spec.epilogue) {
    addResult(outputs, spec.epilogue->map.getType().getElementType());
    name += target.nameKernel(
        "_then", llvm::formatv("{0}{1}",
                               llvm::make_range(spec.epilogue->products.begin(),
                                                spec.epilogue->products.end()),
                               describe(spec.epilogue->map))
                     .str());
  }
  bool hasParts = tier.splits > 1 || spec.epilogue;
  SmallVector<Value> written = {
      hasParts ? allocate(tier.splits * blocks * kBlockRows, spec.getSum())
               : results.front()};
  llvm::append_range(written, results);
  launch(name, generateMultiplyKernel,
         {{countTiles(rows, tier.tileRows), size(blocks), size(tier.splits)},
          scalars,
          inputs,
          written,
          /*counts=*/true,
          /*routes=*/true});
  return results;
}

FlatSymbolRefAttr HostFunction::multiply(Tier tier) {
  Value bias = getArguments().size() > 2 && !ends ? getArguments()[2] : Value();
  return finish("multiply", multiplyAll(tier, Factor{weight, bias}, {}));
}

FlatSymbolRefAttr HostFunction::multiplySparse() {
  Value result = allocate(outputs, spec.activation);
  launch("multiply_" + suffix, generateSparseKernel,
         {{compute<arith::MulIOp>(rows, size(ceilDiv(outputs, kWarps)))},
          {size(outputs), size(columns)},
          {input, weight},
          result});
  return finish("multiply_sparse", result);
}

FlatSymbolRefAttr HostFunction::decodeAndMultiply() {
  Value bias = getArguments().size() > 2 ? getArguments()[2] : Value();
  // An integer product takes only multiples of 8 columns, as stored ones are.
  bool isInteger = spec.activation.isInteger();
  bool isReady = !spec.layout.hasSources() && !spec.layout.hasFactors &&
                 (!isInteger || columns % 8 == 0);
  TensorValue operand = isReady ? input : prepare(spec.activation);

  TensorValue matrix = b.transpose(decode(getShape(operand)[1]));
  husk::TensorType type = input.getType().getDense(
      {ShapedType::kDynamic, outputs}, spec.getResult());
  return finish("decode_and_multiply",
                bias ? b.call(aten::Addmm, {bias, operand, matrix}, type)
                     : b.call(isInteger ? aten::IntMm : aten::Mm,
                              {operand, matrix}, type));
}

FlatSymbolRefAttr HostFunction::multiplyTransposed(Tier tier) {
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
  launch("transposed_" + suffix, generateTransposedKernel,
         {{countTiles(rows, tier.tileRows), size(tiles)},
          {rows, size(outputs), size(columns), size(width), size(tiles)},
          {operand, weight},
          result,
          /*counts=*/false,
          /*routes=*/true});
  return finish("multiply_transposed", result);
}

} // namespace husk::cuda
