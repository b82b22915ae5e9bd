// Brings the input's columns into the order in which the weight is stored.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Tile.h"

using namespace mlir;
using gpu::Dimension;

namespace husk::cuda {

static_assert(DeviceBuilder::kThreads == FragmentLayout::kTileColumns);

static void generate(gpu::GPUModuleOp module, StringRef name,
                     const KernelSpec &spec, Type result) {
  DeviceBuilder b(module, name, {"columns", "tiles"},
                  {"input", "weight", "prepared"});
  Expr columns = b.argument("columns"), tiles = b.argument("tiles");
  Expr row = b.getBlock(Dimension::x);
  Expr stored =
      b.getBlock(Dimension::y) * FragmentLayout::kTileColumns + b.getThread();
  int64_t inBytes = getBytes(spec.activation), outBytes = getBytes(result);
  Expr from = b.at(b.argument("input"), row, columns * inBytes);
  Expr to = b.at(b.at(b.argument("prepared"), row,
                      tiles * (FragmentLayout::kTileColumns * outBytes)),
                 stored * outBytes);

  auto copy = [&](Expr source, Expr factor) {
    Expr value = b.load(b.at(from, source * inBytes), spec.activation);
    if (factor)
      value = value.convert(b.getF32Type()) * factor;
    b.store(value.convert(result), to);
  };
  Weight(b, spec.layout, b.argument("weight"), tiles)
      .findSource(stored, columns, copy,
                  [&] { b.store(b.constant(result, 0), to); });
}

void generatePrepareKernel(gpu::GPUModuleOp module, StringRef name,
                           const KernelSpec &spec) {
  generate(module, name, spec, spec.getOperand());
}

void generateGatherKernel(gpu::GPUModuleOp module, StringRef name,
                          const KernelSpec &spec) {
  generate(module, name, spec, spec.activation);
}

} // namespace husk::cuda
