// Generates the kernel of `input @ weight`, the gradient of a product's input.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Decoder.h"
#include "FloatProduct.h"

using namespace mlir;
using namespace husk;

static constexpr int64_t kStepColumns = PackedLayout::kStepColumns;
static constexpr int64_t kTaskSteps =
    TransposedTiling::kTaskColumns / kStepColumns;

namespace {

/// The sum runs over the weight's rows, which the packed copy has side by side
/// in a register, and the scales change along it. So the weight is decoded to
/// floats and turned.
class TransposedKernel final : public FloatProduct {
public:
  TransposedKernel(KernelBuilder &b, const KernelSpec &spec,
                   const RowGroup &group)
      : FloatProduct(b, spec.unit, b.argument("outputs")), spec(spec),
        blockSteps(spec.layout.getBlockColumns() / kStepColumns),
        output(b.argument("output")),
        blocks(b, spec.layout, b.argument("columns")),
        decoder(b, spec, blocks, b.argument("weight"),
                group.getFirstPanel(b.argument("outputs"))),
        numSteps(blocks.count * blockSteps) {}

private:
  void decodeStep(Expr panel, Expr step, Expr place);
  void decode(Expr task, Expr firstPanel, Expr panels) override;
  void finish(Expr task, Expr firstRow, Expr rows) override;

  const KernelSpec &spec;
  int64_t blockSteps;
  Expr output;
  Blocks blocks;
  Decoder decoder;
  Expr numSteps;
};

} // namespace

/// `step` counts through all blocks of the panel.
void TransposedKernel::decodeStep(Expr panel, Expr step, Expr place) {
  Expr block = step / blockSteps, own = step - block * blockSteps;
  // Panels lie too far apart for the processor to foresee.
  int64_t bytes = spec.layout.getStepBytes();
  Strip ahead = decoder.getStrips(panel + kStagePanels, block).front();
  decoder.prefetch(ahead.codes + own * bytes, bytes);
  decoder.prefetch(ahead.planes, spec.layout.getCodesStart());

  for (const Strip &strip : decoder.getStrips(panel, block)) {
    Exprs columns;
    for (int64_t column = 0; column < kStepColumns; ++column)
      columns.push_back(decoder.load(Operand::Floats, strip, own, column));
    for (int64_t first = 0; first < kStepColumns; first += 4)
      storeTurned(ArrayRef(columns).slice(first, 4),
                  place + (strip.firstRow * kTaskColumns + first));
  }
}

void TransposedKernel::decode(Expr task, Expr firstPanel, Expr panels) {
  b.loop(b.index(0), panels, 1, [&](Expr panel) {
    // The last task repeats the last step, whose sums it does not store.
    b.loop(b.index(0), b.index(kTaskSteps), 1, [&](Expr step) {
      decodeStep(firstPanel + panel,
                 (task * kTaskSteps + step).min(numSteps + -1),
                 panel * (kPanelRows * kTaskColumns) + step * kStepColumns);
    });
  });
}

void TransposedKernel::finish(Expr task, Expr firstRow, Expr rows) {
  Expr firstStep = task * kTaskSteps;
  b.loop(firstStep, (firstStep + kTaskSteps).min(numSteps), 1, [&](Expr step) {
    Expr block = step / blockSteps;
    std::pair<Expr, Expr> range = blocks.getColumns(block);
    Expr column = range.first + (step - block * blockSteps) * kStepColumns;
    b.loop(b.index(0), rows, 1, [&](Expr row) {
      Expr place = row * kTaskColumns + (step - firstStep) * kStepColumns;
      decoder.storeStep(loadFloats(sums, place, kStepColumns), output,
                        (firstRow + row) * blocks.columns, column,
                        range.second - column);
    });
  });
}

void husk::generateTransposedKernel(ModuleOp module, StringRef name,
                                    const KernelSpec &spec) {
  Builder types(module);
  KernelBuilder builder(
      module, name, spec.unit, {"rows", "outputs", "columns"},
      {{"tiles", types.getF32Type()},
       {"weight", types.getI8Type()},
       {"output", KernelBuilder::getStorageType(spec.activation)}},
      spec.isRouted);
  Expr columns = builder.argument("columns");
  Expr tasks = (Blocks(builder, spec.layout, columns).count *
                (spec.layout.getBlockColumns() / kStepColumns))
                   .ceilDiv(kTaskSteps);
  FloatProduct::forEachGroup(
      builder, spec.unit, builder.argument("outputs"), columns, tasks,
      [&](const RowGroup &group) {
        TransposedKernel(builder, spec, group).generate(tasks);
      });
}
