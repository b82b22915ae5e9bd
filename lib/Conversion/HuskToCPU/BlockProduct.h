// Generates the inner loops of a dequant-matmul: one block of a tile.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCPU_BLOCKPRODUCT_H
#define HUSK_LIB_CONVERSION_HUSKTOCPU_BLOCKPRODUCT_H

#include "Scratch.h"

namespace husk {

/// The columns of one block, for some rows of the input and some strips.
struct TileBlock {
  Operand operand = Operand::Floats;
  int64_t rows = 0;
  /// The record of the first row, and for integers its pass.
  Expr record, pass;
  /// The strips of one panel or of several, in order.
  llvm::SmallVector<Strip> strips;
  /// Where the block is in the stage. Null if it is to be decoded on the way.
  Expr staged;
  /// Where the first row's sums are. Each row has one for each row of `strips`.
  Expr sums;
  /// If not null, this has the floats of the only row, in the record's place.
  Expr floats = {};
};

/// Multiplies with one output to a lane. Within a block,
///
///     sum(x * w) = scale * unit * sum(integer * code)
///                  + (offset - zero * scale) * sum(x)
///
/// so the inner loop is integer dot products alone. The sums of the blocks so
/// far stay in memory, which leaves the registers to that loop.
class BlockProduct {
public:
  /// `sums` is a buffer of words. The stage gets room for `pieceWords` of
  /// decoded weights, which are `pieceBlocks` blocks.
  BlockProduct(KernelBuilder &b, const KernelSpec &spec, Decoder &decoder,
               const Scratch &scratch, Expr sums, int64_t pieceWords)
      : b(b), spec(spec), layout(spec.layout), lanes(spec.unit.lanes),
        decoder(decoder), scratch(scratch), sums(sums) {
    Operand operand = spec.getOperand(/*isSingleRow=*/false);
    pieceBlocks = pieceWords / getWeightWords(operand);
    stage = b.allocate(pieceBlocks * getStagedWords(operand));
  }

  int64_t pieceBlocks;

  /// The room that the weights of a block of a band take in the stage, and that
  /// with its `Terms` after them.
  int64_t getWeightWords(Operand operand) const {
    return layout.getBlockColumns() * spec.getBandRows() /
           getColumnsPerLane(operand);
  }
  int64_t getStagedWords(Operand operand) const {
    return getWeightWords(operand) +
           (operand == Operand::Floats ? 0 : NumTerms * spec.getBandRows());
  }
  /// Decodes the block of `strips` into the stage, from word `staged` on.
  void decode(Operand operand, llvm::ArrayRef<Strip> strips, Expr staged);

  /// Adds the products of `at` to its sums.
  void add(const TileBlock &at);

  /// A word of the header of one of the rows of `at`.
  Expr loadField(const TileBlock &at, int64_t row, Scratch::Field field);

private:
  /// What a strip's products of integers are scaled and shifted by. Any of them
  /// may be null.
  enum Term : uint8_t { Factor, Addend, Base, NumTerms };
  using Terms = std::array<Expr, NumTerms>;

  Terms decodeTerms(Operand operand, const Strip &strip, bool isStaged);
  Terms loadTerms(const TileBlock &at, size_t strip);
  Expr getTermPosition(Operand operand, size_t strip, size_t term) const;
  Expr multiplyBase(const TileBlock &at, Expr base, int64_t row, Expr products);
  Exprs sumProducts(const TileBlock &at, size_t first, size_t count,
                    const Exprs &initial);
  Expr multiplyAdd(Operand operand, Expr sum, Expr weights, Expr activations);
  Expr dot(const DotInstruction &instruction, Expr sum, Expr codes,
           Expr activations);
  Expr joinDigits(llvm::ArrayRef<Expr> parts);
  Expr rescale(const TileBlock &at, const Terms &terms, int64_t row,
               Expr products, Expr sum);
  bool isScaledLate(const TileBlock &at) const;
  void addFloats(const TileBlock &at);
  void addIntegers(const TileBlock &at);

  Expr getStagedPosition(Operand operand, size_t strip, Expr step,
                         int64_t column) const;
  Expr getSumPosition(const TileBlock &at, size_t strip, int64_t row) const;
  Expr loadWeights(const TileBlock &at, size_t strip, Expr step,
                   int64_t column);
  Expr loadActivations(const TileBlock &at, int64_t row, int64_t digit,
                       Expr step, int64_t column);
  Expr zeros(mlir::Type element);

  KernelBuilder &b;
  const KernelSpec &spec;
  const PackedLayout &layout;
  int64_t lanes;
  Decoder &decoder;
  const Scratch &scratch;
  Expr sums, stage;
};

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOCPU_BLOCKPRODUCT_H
