// Lowers husk.decode to a checked call of its kernels.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/ElementGenerator.h"
#include "Lowering.h"
#include "SquareProduct.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace husk::cuda {

/// Up to so many rows, decoding for each takes less time than a tile.
static constexpr int64_t kMaxSingleRows = 4;

/// Gives the function of `callee`, which launches the kernel of `generate`.
static FlatSymbolRefAttr launch(Callee &callee, DecodeOp op, const Twine &name,
                                DecodingGenerator *generate) {
  TorchBuilder &b = callee.b;
  SmallVector<Value> inputs = llvm::to_vector_of<Value>(callee.getArguments());
  if (op.getEnds())
    callee.ends = inputs.pop_back_val();
  for (Value &tensor : llvm::drop_begin(inputs))
    tensor = getMemory(b, cast<TensorValue>(tensor));
  husk::TensorType type = op.getType();
  Type element = type.getElementType();
  Value rows = materializeSize(b, ShapedType::kDynamic, inputs[0], 0);
  Value result = AllocOp::create(
      b, type.getDense({ShapedType::kDynamic, getWidth(type)}, element), rows);

  SmallVector<OpFoldResult> grid = {rows}, scalars;
  if (generate == generateDecodingRowKernel) {
    grid = {callee.size(ceilDiv(op.getSize(0), kWarps)), rows};
  } else if (generate == generateDecodingTileKernel) {
    grid = {callee.countTiles(rows, getDecodingTileRows(element)),
            callee.size(ceilDiv(op.getSize(0), SquareProduct::kSide))};
    scalars = {rows};
    int64_t width = llvm::alignTo(op.getSize(1), DeviceBuilder::kVectorBytes /
                                                     getBytes(element));
    if (width != op.getSize(1))
      inputs[0] = b.call(
          aten::Pad, {inputs[0], b.getI64ArrayAttr({0, width - op.getSize(1)})},
          type.getDense({ShapedType::kDynamic, width}, element));
  }
  callee.launch(
      name, [&](StringRef own) { generate(callee.target.kernels, own, op); },
      {grid, scalars, inputs, result, /*counts=*/false, /*routes=*/true});
  return callee.finish("decode", result);
}

void Lowering::lower(DecodeOp op) {
  TorchBuilder b(op.getLoc(), op);
  FlatUse flat(b, {op, nullptr}, op.isLookup() ? 0 : op.getSize(1));
  std::string stem = target.nameKernel("decode", describeKernel(op));
  expandMath(op);
  SmallVector<Type> types = {flat.type};
  llvm::append_range(types, op.getTensors().getTypes());
  SmallVector<Value> ends(bool(op.getEnds()), op.getEnds());
  llvm::append_range(types, ValueRange(ends).getTypes());

  Callees callees;
  auto add = [&](StringRef suffix, DecodingGenerator *generate) {
    Callee callee(target, op.getLoc(), types);
    callees.functions.push_back(launch(callee, op, stem + suffix, generate));
    callees.kernel = callees.kernel ? callees.kernel : callee.kernel;
  };
  APInt rows;
  bool isKnown = matchPattern(flat.rows, m_ConstantInt(&rows));
  if (op.isLookup()) {
    add("_lookup", generateDecodingLookupKernel);
  } else if (op.getEnds()) {
    add("_tiles", generateDecodingTileKernel);
  } else {
    if (!isKnown || rows.sle(kMaxSingleRows))
      add("_row", generateDecodingRowKernel);
    if (!isKnown || rows.sgt(kMaxSingleRows))
      add("_tiles", generateDecodingTileKernel);
    callees.limits.assign(callees.functions.size() - 1, kMaxSingleRows);
  }

  reportKernel(op, callees.kernel);
  auto call = CheckedCallOp::create(
      b, flat.getResultType(), b.getArrayAttr(callees.functions),
      b.getDenseI64ArrayAttr(callees.limits), op.getUnfusedAttr(), flat.input,
      op.getTensors(), ends, ValueRange(), ValueRange(), op.getSources(),
      DenseI64ArrayAttr(), callees.kernel,
      op.getEnds() ? nullptr : op.getRowsAttr());
  flat.replace(b, call.getResult(0));
}

} // namespace husk::cuda
