// One warp's product of a tile of the weight with a tile of the input.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_TILEPRODUCT_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_TILEPRODUCT_H

#include "Tile.h"

namespace husk::cuda {

/// The input's tile lies in shared memory.
class TileProduct {
public:
  /// Uses tensor cores unless the activations are f32. Make it before the loop
  /// over tiles.
  static std::unique_ptr<TileProduct> create(const KernelSpec &spec,
                                             const Weight &weight, Expr lane);
  virtual ~TileProduct() = default;

  /// The offset of vector number `vector` of a row. Eight rows further on, it
  /// is eight pitches greater.
  virtual Expr locate(Expr row, Expr vector) = 0;
  virtual int64_t getRowPitch() const = 0;
  /// What a thread does once its copies have landed, before the barrier.
  virtual void publishInput() {}

  /// The sums that a lane carries through the loop.
  virtual int64_t getNumSums() const = 0;
  virtual Exprs accumulate(Exprs sums, Tile &tile, Expr input) = 0;

  /// Calls `visit(row of the input, outputs)` with the sums for the lane's four
  /// rows of the weight, for each row of the input that this lane should store.
  using Visitor = llvm::function_ref<void(Expr, Exprs)>;
  virtual void finish(const Exprs &sums, const Planes &rowPlanes,
                      Visitor visit) = 0;
};

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_TILEPRODUCT_H
