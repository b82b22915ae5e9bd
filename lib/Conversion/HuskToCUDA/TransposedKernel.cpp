// The kernel of `input @ weight`, the gradient of a product's input.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Routing.h"
#include "SquareProduct.h"
#include "Tile.h"

using namespace mlir;
using gpu::Dimension;

namespace husk::cuda {

using Layout = FragmentLayout;

namespace {

/// The sum runs over the weight's rows, across the fragments of the packed
/// copy.
class TransposedKernel final : public SquareProduct {
public:
  TransposedKernel(DeviceBuilder &b, const KernelSpec &spec,
                   const RowGroup &group)
      : SquareProduct(b, spec.activation, spec.tileRows, b.argument("outputs"),
                      b.argument("width")),
        weight(b, spec.layout, b.argument("weight"), b.argument("tiles"),
               group.getFirstStrip(inputs)) {}

private:
  void decode(Expr first) override;
  void store(Expr column, ArrayRef<std::pair<Expr, Expr>> sums) override {
    Expr columns = b.argument("columns");
    weight.findSource(
        b.getBlock(Dimension::y) * kSide + column, columns,
        [&](Expr source, Expr factor) {
          storeColumn(sums, source, columns, factor);
        },
        [] {});
  }

  Weight weight;
};

} // namespace

/// A warp past the last strip repeats it, and meets only zeros of the input.
void TransposedKernel::decode(Expr first) {
  Expr strip = (first / Layout::kStripRows + warp)
                   .min((inputs + -1) / Layout::kStripRows);
  Tile own(weight, weight.getTile(strip, b.getBlock(Dimension::y)), lane,
           Tile::loadRowPlanes(weight, strip, lane));
  Expr top = warp * Layout::kStripRows + (lane & ~3);
  for (int64_t step = 0; step < Layout::kSteps; ++step) {
    for (int64_t value = 0; value < Layout::kStepValues; value += 2) {
      Expr pair =
          b.join({own.decode(step, value), own.decode(step, value + 1)});
      b.store(pair.convert(activation),
              locate(square, top + Layout::getRow(step, value),
                     (lane & 3) * 2 + Layout::getColumn(step, value)));
    }
  }
}

void generateTransposedKernel(gpu::GPUModuleOp module, StringRef name,
                              const KernelSpec &spec) {
  DeviceBuilder b(module, name,
                  {"rows", "outputs", "columns", "width", "tiles"},
                  {"input", "weight", "output"}, spec.isRouted);
  enterGroup(b,
             {"output", spec.activation, b.argument("columns"), spec.tileRows},
             [&](const RowGroup &group) {
               group.enterRows("input",
                               b.argument("width") * getBytes(spec.activation));
               TransposedKernel(b, spec, group).generate();
             });
}

} // namespace husk::cuda
