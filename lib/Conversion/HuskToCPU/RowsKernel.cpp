// Generates the kernel that decodes chosen rows of a packed weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Decoder.h"

using namespace mlir;
using namespace husk;

static constexpr int64_t kPanelRows = PackedLayout::kPanelRows;
static constexpr int64_t kStepColumns = PackedLayout::kStepColumns;

/// The floats of one step of `lane`. A row shares its registers with the others
/// of its panel, so they pass through `buffer` together.
static Expr decodeStep(KernelBuilder &b, Decoder &decoder,
                       ArrayRef<Strip> strips, Expr step, Expr lane,
                       Expr buffer) {
  SmallVector<std::pair<Expr, int64_t>> decoded;
  SmallVector<int32_t> starts;
  for (int64_t column = 0; column < kStepColumns; ++column) {
    starts.push_back(column * kPanelRows);
    for (const Strip &strip : strips)
      decoded.emplace_back(decoder.load(Operand::Floats, strip, step, column),
                           starts.back() + strip.firstRow);
  }
  for (auto [floats, position] : decoded)
    b.store(floats.bitcast(b.getI32Type()), buffer, b.index(position));
  return b.gather(buffer, lane, b.words(starts)).bitcast(b.getF32Type());
}

void husk::generateRowsKernel(ModuleOp module, StringRef name,
                              const KernelSpec &spec) {
  Builder types(module);
  KernelBuilder b(module, name, spec.unit, {"outputs", "columns"},
                  {{"indices", types.getI64Type()},
                   {"weight", types.getI8Type()},
                   {"output", KernelBuilder::getStorageType(spec.activation)}});
  const PackedLayout &layout = spec.layout;
  Expr zero = b.index(0), numRows = b.argument("outputs"),
       output = b.argument("output");
  Blocks blocks(b, layout, b.argument("columns"));
  Decoder decoder(b, spec, blocks, b.argument("weight"));
  Expr buffer = b.allocate(PackedLayout::kStepCodes);

  b.loop(b.argument("first"), b.argument("end"), 1, [&](Expr position) {
    Expr row =
        b.load(b.argument("indices"), position).convert(b.getIndexType());
    row = b.select(row < zero, row + numRows, row).max(zero).min(numRows + -1);
    b.loop(zero, blocks.count, 1, [&](Expr block) {
      SmallVector<Strip> strips = decoder.getStrips(row / kPanelRows, block);
      std::pair<Expr, Expr> range = blocks.getColumns(block);
      int64_t numSteps = layout.getBlockColumns() / kStepColumns;
      b.loop(zero, b.index(numSteps), 1, [&](Expr step) {
        Expr column = range.first + step * kStepColumns;
        decoder.storeStep(decodeStep(b, decoder, strips, step,
                                     row & (kPanelRows - 1), buffer),
                          output, position * blocks.columns, column,
                          range.second - column);
      });
    });
  });
}
