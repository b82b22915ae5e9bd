// Lets the kernel of a plain product serve each group of a routed one.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Routing.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace husk;

static constexpr int64_t kPanelRows = PackedLayout::kPanelRows;

void RowGroup::enterRows(StringRef name, Expr width) const {
  if (matrix)
    b.rebind(name, b.skip(b.argument(name), firstRow * width));
}

void RowGroup::enterTiles(int64_t tileRows, Expr width) const {
  if (matrix)
    b.rebind("tiles",
             b.skip(b.argument("tiles"), (firstRow / tileRows + rank) *
                                             width.ceilDiv(kPanelRows) *
                                             (tileRows * kPanelRows)));
}

Expr RowGroup::getFirstPanel(Expr rows) const {
  constexpr int64_t kMultiple = RoutedMatmulOp::kRowMultiple;
  static_assert(kMultiple % kPanelRows == 0);
  return matrix ? matrix * rows.ceilDiv(kMultiple) * (kMultiple / kPanelRows)
                : Expr();
}

void husk::forEachGroup(KernelBuilder &b, function_ref<Expr(Expr)> countTasks,
                        Expr width, function_ref<void(const RowGroup &)> body) {
  if (!b.isRouted)
    return body({b, {}, {}, {}});
  Expr zero = b.index(0), numRows = b.argument("rows");
  // A walk carries the rows, the tasks and the groups with rows that it has
  // passed.
  enum Passed : uint8_t { Rows, Tasks, Groups };
  auto step = [&](Expr matrix, const Exprs &passed) {
    Expr end = b.load(b.argument("ends"), matrix)
                   .convert(b.getIndexType())
                   .max(passed[Rows])
                   .min(numRows);
    Expr hasRows = passed[Rows] < end;
    return Exprs{end,
                 passed[Tasks] +
                     b.select(hasRows, countTasks(end - passed[Rows]), zero),
                 passed[Groups] + b.select(hasRows, b.index(1), zero)};
  };
  Exprs all = b.loop(zero, b.argument("groups"), 1, Exprs(3, zero), step);
  if (width)
    b.when(b.argument("first") < 1, [&] {
      Expr output = b.argument("output");
      b.loop(all[Rows] * width, numRows * width, 1, [&](Expr place) {
        b.store(b.constant(getElementTypeOrSelf(output), 0), output, place);
      });
    });

  Expr first = b.argument("first") * all[Tasks] / b.argument("tasks"),
       end = b.argument("end") * all[Tasks] / b.argument("tasks");
  b.loop(zero, b.argument("groups"), 1, Exprs(3, zero),
         [&](Expr matrix, const Exprs &before) {
           Exprs after = step(matrix, before);
           Expr from = first.max(before[Tasks]), to = end.min(after[Tasks]);
           b.when(from < to, [&] {
             b.rebind("first", from - before[Tasks]);
             b.rebind("end", to - before[Tasks]);
             b.rebind("rows", after[Rows] - before[Rows]);
             body({b, matrix, before[Rows], before[Groups]});
           });
           return after;
         });
}

SymbolRefAttr husk::launchGroups(ImplicitLocOpBuilder &b, SymbolRefAttr kernel,
                                 Value ends, Value tasks, Value grain,
                                 SmallVector<Value> scalars,
                                 SmallVector<Value> inputs,
                                 ValueRange outputs) {
  if (ends) {
    scalars.append(
        {arith::ConstantIntOp::create(b, getShape(ends)[0], 64), tasks});
    inputs.insert(inputs.begin(), ends);
  }
  LaunchOp::create(b, kernel, tasks, grain, scalars, inputs, outputs);
  return kernel;
}

Value husk::countGroups(ImplicitLocOpBuilder &b, Value ends, Value rows) {
  Value groups =
      arith::ConstantIntOp::create(b, ends ? getShape(ends)[0] : 1, 64);
  return ends ? b.createOrFold<arith::MinSIOp>(rows, groups) : groups;
}
