// Turns the body of a husk.map into loops over a row, for any target.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_COMMON_MAPGENERATOR_H
#define HUSK_LIB_CONVERSION_COMMON_MAPGENERATOR_H

#include "Common/Expr.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"

namespace husk {

/// What a target does for one row. Values are vectors of some lanes, in the
/// form in which the target stores their element type. Codes are bytes.
class MapTarget {
public:
  /// Some adjacent elements, which start `step` after the position `first`.
  struct Piece {
    int64_t first;
    Expr step;
    int64_t lanes;
  };
  using Visitor = llvm::function_ref<Exprs(Piece, Exprs)>;
  enum class Reduction : uint8_t { Sum, Maximum };

  virtual ~MapTarget() = default;

  /// The most lanes that a piece has.
  virtual int64_t getLanes() const = 0;
  /// The piece that is the first element alone.
  virtual Piece getFirstElement() = 0;
  /// Carries `carried` through a visit of each piece from `first` to `end`.
  virtual Exprs forPieces(int64_t first, int64_t end, Exprs carried,
                          Visitor visit) = 0;
  virtual Expr load(unsigned input, Piece piece) = 0;
  virtual void store(Expr values, Piece piece) = 0;
  /// One lane with the result over all that have visited pieces of the row.
  virtual Expr reduceLanes(Reduction kind, Expr floats) = 0;

  /// From activations of `type` to f32, and back.
  virtual Expr widen(Expr stored, mlir::Type type) = 0;
  virtual Expr narrow(Expr floats, mlir::Type type) = 0;
};

/// Computes and stores one row of `op`. Each reduction is a pass over the row,
/// and what lies before it is computed again, so no row is kept in memory.
void generateMapRow(ExprBuilder &b, MapOp op, MapTarget &target);

} // namespace husk

#endif // HUSK_LIB_CONVERSION_COMMON_MAPGENERATOR_H
