// Lets the kernel of a plain product serve each group of a routed one.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_ROUTING_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_ROUTING_H

#include "Kernels.h"

namespace husk::cuda {

/// The rows of the input that one matrix multiplies. In a kernel that is not
/// routed it is all of them, and its fields are null.
struct RowGroup {
  /// Makes the buffer `name`, whose rows have `bytes` bytes, start with the
  /// group's.
  void enterRows(llvm::StringRef name, Expr bytes) const;
  /// Null, or the first strip of its matrix, which has `rows` rows.
  Expr getFirstStrip(Expr rows) const;

  DeviceBuilder &b;
  Expr matrix, firstRow, firstTile;
};

/// The output of a kernel whose grid starts with tiles of rows.
struct TiledOutput {
  llvm::StringRef name;
  mlir::Type element;
  Expr width;
  int64_t tileRows;
};

/// Emits `body` for the group that has the block's tile, with the argument
/// "rows", the output and the block's number as a launch for that group alone
/// would have them. Blocks after the last tile do nothing, and the rows of the
/// output that are in no group become zeros.
void enterGroup(DeviceBuilder &b, const TiledOutput &output,
                llvm::function_ref<void(const RowGroup &)> body);

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_ROUTING_H
