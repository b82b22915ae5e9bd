// Multiplies by squares of a weight that a block decodes into shared memory.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_SQUAREPRODUCT_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_SQUAREPRODUCT_H

#include "Kernels.h"

namespace husk::cuda {

/// The grid is tiles of rows by squares of outputs. A block decodes a square
/// while the input's tile is in flight, and `ldmatrix` turns it on the way out.
/// The square has a row for each input.
class SquareProduct {
public:
  /// The inputs that a block decodes at a time, and its outputs.
  static constexpr int64_t kSide = FragmentLayout::kTileColumns;

  virtual ~SquareProduct() = default;
  void generate();

protected:
  /// For a kernel with the arguments "rows", "input" and "output". The input
  /// has `inputs` columns, and zeros up to `width`, a whole number of vectors.
  SquareProduct(DeviceBuilder &b, mlir::Type activation, int64_t tileRows,
                Expr inputs, Expr width)
      : b(b), activation(activation), tileRows(tileRows), inputs(inputs),
        width(width) {}

  /// Fills the square with the inputs from `first` on.
  virtual void decode(Expr first) = 0;
  /// Stores the sums of one of the block's columns, each with its row.
  virtual void store(Expr column,
                     llvm::ArrayRef<std::pair<Expr, Expr>> sums) = 0;

  Expr locate(Expr matrix, Expr row, Expr column);
  /// Stores `sums` in the output's `column` of `columns`. `factor` may be null.
  void storeColumn(llvm::ArrayRef<std::pair<Expr, Expr>> sums, Expr column,
                   Expr columns, Expr factor);

  DeviceBuilder &b;
  mlir::Type activation;
  int64_t tileRows, bytes = getBytes(activation), rowBytes = kSide * bytes;
  Expr inputs, width, rows = b.argument("rows");
  Expr thread = b.getThread(), lane = thread & (FragmentLayout::kLanes - 1),
       warp = thread / FragmentLayout::kLanes;
  Expr firstRow = b.getBlock(mlir::gpu::Dimension::x) * tileRows;
  Expr square = b.allocateShared((kSide + tileRows) * rowBytes),
       tile = b.at(square, rowBytes *kSide);

private:
  void fetchInput(Expr first);
  Exprs multiplyOnTensorCores(Exprs sums);
  Exprs multiplyFloats(Exprs sums, Expr first);
};

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_SQUAREPRODUCT_H
