// Generates the kernel that multiplies by a list of nonzero weights.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Kernels.h"

using namespace mlir;
using namespace husk;

void husk::generateSparseKernel(ModuleOp module, StringRef name,
                                const KernelSpec &spec) {
  constexpr int64_t kRows = 4;
  Builder types(module);
  Type stored = KernelBuilder::getStorageType(spec.activation);
  KernelBuilder b(
      module, name, spec.unit, {"rows", "outputs", "columns"},
      {{"input", stored}, {"weight", types.getI32Type()}, {"output", stored}});
  Expr rows = b.argument("rows"), outputs = b.argument("outputs"),
       weight = b.argument("weight");
  auto loadIndex = [&](Expr position) {
    return b.load(weight, position).convert(b.getIndexType());
  };
  Expr zeros = b.constant(VectorType::get(kRows, b.getF32Type()), 0);

  b.loop(b.index(0), rows, kRows, [&](Expr firstRow) {
    // The last rows repeat the very last.
    auto getRow = [&](int64_t lane) {
      return (firstRow + lane).min(rows + -1);
    };
    auto addEntry = [&](Expr entry, const Exprs &sums) {
      Expr position = outputs + entry * 2 + 1, column = loadIndex(position);
      Exprs inputs;
      for (int64_t lane = 0; lane < kRows; ++lane)
        inputs.push_back(b.load(b.argument("input"),
                                getRow(lane) * b.argument("columns") + column));
      Expr value = b.load(weight, position + 1).bitcast(b.getF32Type());
      return Exprs{b.fma(b.widen(b.join(inputs), spec.activation),
                         b.splat(value, kRows), sums[0])};
    };
    b.loop(b.argument("first"), b.argument("end"), 1, [&](Expr output) {
      Expr sums = b.loop(loadIndex(output), loadIndex(output + 1), 1, {zeros},
                         addEntry)[0];
      sums = b.narrow(sums, spec.activation);
      for (int64_t lane = 0; lane < kRows; ++lane)
        b.store(sums[lane], b.argument("output"),
                getRow(lane) * outputs + output);
    });
  });
}
