// The kernel that multiplies by a list of the weights that are not zero.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Kernels.h"

using namespace mlir;
using gpu::Dimension;

namespace husk::cuda {

/// A warp has one output of one row.
void generateSparseKernel(gpu::GPUModuleOp module, StringRef name,
                          const KernelSpec &spec) {
  constexpr int64_t kLanes = DeviceBuilder::kWarpSize;
  DeviceBuilder b(module, name, {"outputs", "columns"},
                  {"input", "weight", "output"});
  Expr outputs = b.argument("outputs"), blocks = outputs.ceilDiv(kWarps);
  Expr row = b.getBlock(Dimension::x) / blocks,
       lane = b.getThread() & (kLanes - 1);
  Expr output = (b.getBlock(Dimension::x) - row * blocks) * kWarps +
                b.getThread() / kLanes;
  int64_t bytes = getBytes(spec.activation);
  Expr inputs = b.at(b.argument("input"), row, b.argument("columns") * bytes);
  auto loadWord = [&](Expr position) {
    return b.load(b.at(b.argument("weight"), position, b.integer(4)),
                  b.getI32Type());
  };
  auto addEntry = [&](Expr entry, const Exprs &sums) {
    Expr position = outputs + entry * 2 + 1;
    Expr input =
        b.load(b.at(inputs, loadWord(position) * bytes), spec.activation);
    return Exprs{b.fma(input.convert(b.getF32Type()),
                       loadWord(position + 1).bitcast(b.getF32Type()),
                       sums[0])};
  };
  b.when(output < outputs, [&] {
    Expr sum = b.sumLanes(b.loop(loadWord(output) + lane, loadWord(output + 1),
                                 kLanes, {b.real(0)}, addEntry)[0]);
    b.when(lane < 1, [&] {
      b.store(sum.convert(spec.activation),
              b.at(b.at(b.argument("output"), row, outputs * bytes),
                   output * bytes));
    });
  });
}

} // namespace husk::cuda
