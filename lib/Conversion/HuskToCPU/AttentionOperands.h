// The arguments of the kernels for attention, and how they are read.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCPU_ATTENTIONOPERANDS_H
#define HUSK_LIB_CONVERSION_HUSKTOCPU_ATTENTIONOPERANDS_H

#include "KernelBuilder.h"

namespace husk {

/// All that those kernels are specialized on.
struct AttentionSpec {
  /// The rows that the kernel for few queries takes.
  static constexpr int64_t kFewRows = 16;
  /// Those of a task of the other kernel.
  int64_t getTileRows() const { return unit.registers / 8 * unit.lanes; }

  mlir::Type element;
  int64_t width = 0;
  VectorUnit unit;
  bool hasScales = false, hasSlots = false, hasTruths = false;
};

/// A kernel takes the heads of keys, the heads of the query in a group, the
/// queries, the keys, the slots, the width of the mask or 0, whether it is
/// causal, the bits of the factor, and for each `Tensor` its strides along the
/// batch, the heads and the rows. Then come the first four of those, the two
/// scales, the slots and the output. Any tensor stands in for one that is
/// absent.
///
/// A *row* is one head of one query. Those that share a head of keys count
/// through the group first.
class AttentionOperands {
public:
  enum Tensor : uint8_t { Query, Keys, Values, Mask, Output };
  static constexpr double kHidden = -std::numeric_limits<double>::infinity();

  AttentionOperands(mlir::ModuleOp module, llvm::StringRef name,
                    const AttentionSpec &spec);

  /// From here on all is about this head of keys. They count through the batch.
  void enterHead(Expr number);
  Expr getQuery(Expr row) { return row / group; }
  /// Where a row of the query, the mask or the output starts, or a key or a
  /// value.
  Expr locate(Tensor tensor, Expr row);

  /// A register of f32. Keys and values lack their scales.
  Expr load(Tensor tensor, Expr position);
  /// Those of a register of keys or values from `first` on, or null.
  Expr loadScales(Tensor tensor, Expr first);
  /// What is added to the scores of `row`, whose mask is at `start`, for the
  /// keys from `first` on.
  Expr loadMask(Expr row, Expr start, Expr first);
  /// A number of keys past which all are hidden from those rows.
  Expr countVisible(Expr firstRow, Expr endRow);
  /// Calls `visit` for enough of those rows to meet each of their masks.
  Exprs forMasks(Expr firstRow, Expr endRow, const Exprs &initial,
                 llvm::function_ref<Exprs(Expr, Exprs)> visit);
  void prefetch(Tensor tensor, Expr position);
  void store(Expr floats, Expr position);

  Expr floats(double value) {
    return b.constant(mlir::VectorType::get(lanes, b.getF32Type()), value);
  }

  const AttentionSpec &spec;
  KernelBuilder b;
  const int64_t lanes = spec.unit.lanes, width = spec.width;
  Expr group = b.argument("group"), numRows = group * b.argument("queries"),
       numKeys = b.argument("num_keys"), factor;

private:
  Expr getStride(Tensor tensor, int64_t dim);

  Expr batch, head, slot;
};

/// A task is a head of keys.
void generateAttentionKernel(mlir::ModuleOp module, llvm::StringRef name,
                             const AttentionSpec &spec);
/// A task is a tile of the rows of a head of keys.
void generateAttentionTiles(mlir::ModuleOp module, llvm::StringRef name,
                            const AttentionSpec &spec);

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOCPU_ATTENTIONOPERANDS_H
