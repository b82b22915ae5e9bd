// Lets the kernel of a plain product serve each group of a routed one.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCPU_ROUTING_H
#define HUSK_LIB_CONVERSION_HUSKTOCPU_ROUTING_H

#include "KernelBuilder.h"

namespace husk {

/// The rows of the input that one matrix multiplies. In a kernel that is not
/// routed it is all of them, and its fields are null.
struct RowGroup {
  /// Makes the buffer `name`, whose rows have `width` elements, start with the
  /// group's.
  void enterRows(llvm::StringRef name, Expr width) const;
  /// The same for the buffer "tiles", in which each group has whole tiles.
  void enterTiles(int64_t tileRows, Expr width) const;
  /// Null, or the first panel of its matrix, which has `rows` rows.
  Expr getFirstPanel(Expr rows) const;

  KernelBuilder &b;
  /// `rank` counts only the groups that have rows.
  Expr matrix, firstRow, rank;
};

/// Emits `body` for each group that the kernel's range has a share in, with the
/// arguments "first", "end" and "rows" as a launch for that group alone would
/// have them. `countTasks` gives the range of such a launch from its rows.
///
/// Only the kernel knows how many tasks there really are. So a launch has an
/// estimate, and the real ones are spread evenly over that.
///
/// With a `width`, the rows of "output" that are in no group become zeros.
void forEachGroup(KernelBuilder &b, llvm::function_ref<Expr(Expr)> countTasks,
                  Expr width, llvm::function_ref<void(const RowGroup &)> body);

/// Adds a launch. `ends` is null unless the kernel is routed.
mlir::SymbolRefAttr launchGroups(mlir::ImplicitLocOpBuilder &b,
                                 mlir::SymbolRefAttr kernel, mlir::Value ends,
                                 mlir::Value tasks, mlir::Value grain,
                                 llvm::SmallVector<mlir::Value> scalars,
                                 llvm::SmallVector<mlir::Value> inputs,
                                 mlir::ValueRange outputs);

/// The most groups that `rows` rows can be in. It is 1 if `ends` is null.
mlir::Value countGroups(mlir::ImplicitLocOpBuilder &b, mlir::Value ends,
                        mlir::Value rows);

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOCPU_ROUTING_H
