// Takes the sums of a multiplying block to the outputs.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_PRODUCTRESULTS_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_PRODUCTRESULTS_H

#include "Routing.h"

namespace husk::cuda {

/// Where several blocks have a share in an output, each leaves its sums in
/// memory. The last to finish adds them in a fixed order, so results repeat bit
/// for bit.
class ProductResults {
public:
  /// The names of the kernel's arguments.
  static llvm::SmallVector<std::string> listScalars(const KernelSpec &spec);
  static llvm::SmallVector<std::string> listBuffers(const KernelSpec &spec);
  /// Gives `group` partial sums and counters of its own.
  static void enter(const RowGroup &group);

  ProductResults(DeviceBuilder &b, const KernelSpec &spec);

  /// Takes the sums of four adjacent columns, counted within the block.
  void add(Expr row, Expr column, const Exprs &sums);
  /// All threads call this afterwards. `flag` is a word of shared memory.
  void finish(Expr flag);

  /// Of the weight that this block multiplies, and the block's number within
  /// it.
  Expr weight, outputs, block;

private:
  struct Part {
    Expr hasBias, bias, output;
  };
  /// `sum` with the bias, rounded.
  Expr complete(Expr sum, Expr column, const Part &part);
  Expr getPartial(Expr split, Expr row, Expr gridBlock, Expr column);
  void applyEpilogue(const Epilogue &epilogue, Expr row, Expr column,
                     const Exprs &products);
  void finishRows(const Exprs &chosen);
  Expr at(Expr matrix, Expr row, Expr column, mlir::Type element);

  DeviceBuilder &b;
  const KernelSpec &spec;
  Expr rows, splits, isDirect;
  llvm::SmallVector<Part> parts;
  Part own;
};

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_PRODUCTRESULTS_H
