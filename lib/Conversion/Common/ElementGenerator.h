// Turns the body of a husk.decode into vector code, for any target.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_COMMON_ELEMENTGENERATOR_H
#define HUSK_LIB_CONVERSION_COMMON_ELEMENTGENERATOR_H

#include "Common/Expr.h"
#include "Common/Lowering.h"

namespace husk {

/// Which elements of a weight are computed at once: a *chunk* of adjacent ones.
struct Sweep {
  int64_t getChunk() const { return lanes * stride; }

  /// 0 if the chunk lies within a column, and 1 within a row.
  unsigned axis = 1;
  /// It is `stride` vectors, and lane `l` of vector `v` has its element
  /// `l * stride + v`. So each lane can take all its codes from one word.
  int64_t lanes = 1, stride = 1;
  /// Each vector is put together from pieces of so many lanes, each of which
  /// may be one entry of a codebook.
  int64_t width = 1;
  /// Whether the last chunk may run past the end, where it has zeros. That
  /// makes each load a gather.
  bool isRagged = false;
};

/// How a target reads the tensors of a body. Positions count elements and are
/// i32. Floats of fewer than 32 bits are integers of their width.
class ElementTarget {
public:
  virtual ~ElementTarget() = default;

  /// `start` is a multiple of `multiple`.
  virtual Expr load(unsigned tensor, mlir::Type element, Expr start,
                    int64_t count, int64_t multiple) = 0;
  /// The elements at `start + offsets`. All from `start` to `start + end` can
  /// be read, unless `end` is 0.
  virtual Expr gather(unsigned tensor, mlir::Type element, Expr start,
                      Expr offsets, int64_t end) = 0;
  /// Between f32, and the bits of f16 or bf16.
  virtual Expr widen(Expr stored, mlir::Type type) = 0;
  virtual Expr narrow(Expr floats, mlir::Type type) = 0;
  /// Makes the op fail if any of `truths` holds.
  virtual void refuseIf(Expr truths) = 0;
};

/// Leaves in the body of `op` only the functions that the generator knows.
void expandMath(DecodeOp op);

/// The vectors of f32 of the chunk from `first` on, in the row or the column
/// `other`. Both are i32, and the first is a multiple of a chunk.
Exprs generateChunk(ExprBuilder &b, DecodeOp op, ElementTarget &target,
                    const Sweep &sweep, Expr first, Expr other);

} // namespace husk

#endif // HUSK_LIB_CONVERSION_COMMON_ELEMENTGENERATOR_H
