// Multiplies tiles of an input by a weight that is decoded to floats.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCPU_FLOATPRODUCT_H
#define HUSK_LIB_CONVERSION_HUSKTOCPU_FLOATPRODUCT_H

#include "Kernels.h"

namespace husk {

/// A piece of the weight is decoded once, into the stage, and then multiplied
/// by every tile. The stage has a row of `kTaskColumns` outputs for each input.
class FloatProduct {
public:
  virtual ~FloatProduct() = default;

  /// For a kernel with the arguments "rows" and "tiles". A task has its own
  /// outputs, and `tasksAcross` tasks have all of them.
  void generate(Expr tasksAcross);

  /// As the function of this name, for such a kernel.
  static void forEachGroup(KernelBuilder &b, const VectorUnit &unit,
                           Expr inputs, Expr outputs, Expr tasksAcross,
                           llvm::function_ref<void(const RowGroup &)> body);

protected:
  static constexpr int64_t kPanelRows = PackedLayout::kPanelRows,
                           kTaskColumns = TransposedTiling::kTaskColumns;
  /// The panels of 16 inputs that are decoded at a time. They take half of a
  /// first-level cache of 32 KB.
  static constexpr int64_t kStagePanels = 8;

  FloatProduct(KernelBuilder &b, const VectorUnit &unit, Expr inputs);

  /// Fills the stage with `panels` from `firstPanel` on, for the outputs of
  /// `task`.
  virtual void decode(Expr task, Expr firstPanel, Expr panels) = 0;
  /// Stores the first `rows` rows of `sums`.
  virtual void finish(Expr task, Expr firstRow, Expr rows) = 0;

  /// Stores four `columns` of the stage. Their lanes are `stride` rows apart.
  void storeTurned(llvm::ArrayRef<Expr> columns, Expr place,
                   int64_t stride = 1);
  Expr loadFloats(Expr words, Expr position, int64_t count) {
    return b.load(words, position, count).bitcast(b.getF32Type());
  }
  void storeFloats(Expr floats, Expr words, Expr position) {
    b.store(floats.bitcast(b.getI32Type()), words, position);
  }

  KernelBuilder &b;
  int64_t lanes, tileRows;
  Expr numPanels, stage, sums;

private:
  void multiplyTile(Expr tileStart, Expr panels, Expr firstSum);

  Expr numRows = b.argument("rows"), tiles = b.argument("tiles");
};

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOCPU_FLOATPRODUCT_H
