// Multiplies by squares of a weight that a block decodes into shared memory.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "SquareProduct.h"

using namespace mlir;

namespace husk::cuda {

using Layout = FragmentLayout;
static constexpr int64_t kVectorBytes = Layout::kVectorBytes;
static_assert(SquareProduct::kSide == kBlockRows &&
              kBlockRows == DeviceBuilder::kThreads);

/// An element of `square` or `tile`. The vectors of a row are shuffled, so that
/// eight rows fall into different banks: adjacent ones as `ldmatrix` reads
/// them, and every fourth as they are decoded.
Expr SquareProduct::locate(Expr matrix, Expr row, Expr column) {
  Expr key = (row & 7) ^ ((row >> 3) & 3);
  return b.at(matrix,
              row * rowBytes + ((column * bytes) ^ (key * kVectorBytes)));
}

/// Rows and columns past the input's end become zeros.
void SquareProduct::fetchInput(Expr first) {
  int64_t rowVectors = rowBytes / kVectorBytes;
  Expr own = (thread & (rowVectors - 1)) * (kVectorBytes / bytes);
  for (int64_t top = 0; top < tileRows; top += kSide / rowVectors) {
    Expr row = thread / rowVectors + top;
    Expr from = b.at(b.argument("input"), firstRow + row, width * bytes);
    b.copyAsync(locate(tile, row, own), b.at(from, (first + own) * bytes),
                (first + own < width) & (firstRow + row < rows));
  }
  b.commitCopies();
}

/// A warp has 32 columns, as two A operands. Sum number `8 * octet + 2 * c + i`
/// is for its column `8 * c + lane / 4`, and row `8 * octet + lane % 4 * 2 +
/// i`.
Exprs SquareProduct::multiplyOnTensorCores(Exprs sums) {
  constexpr int64_t kDepth = Layout::kDepth;
  Expr line = lane & 7, matrix = lane >> 3;
  for (int64_t first = 0; first < kSide; first += 2 * kDepth) {
    SmallVector<Exprs> weights;
    for (int64_t part = 0; part < 4; ++part)
      weights.push_back(b.loadMatrices(
          locate(square, (matrix >> 1) * 8 + line + (first + part / 2 * kDepth),
                 warp * 32 + (matrix & 1) * 8 + part % 2 * kDepth),
          /*transposes=*/true));
    for (int64_t top = 0; top < tileRows; top += 8) {
      Exprs words =
          b.loadMatrices(locate(tile, line + top, matrix * 8 + first));
      for (int64_t part = 0; part < 4; ++part) {
        MutableArrayRef<Expr> own =
            MutableArrayRef(sums).slice(top + part % 2 * 4, 4);
        llvm::copy(b.multiplyMatrices(activation, weights[part],
                                      ArrayRef(words).slice(part / 2 * 2, 2),
                                      own),
                   own.begin());
      }
    }
  }
  return sums;
}

/// A thread has one column. This adds the four rows of `square` from `first`
/// on.
Exprs SquareProduct::multiplyFloats(Exprs sums, Expr first) {
  Exprs weights;
  for (int64_t next = 0; next < 4; ++next)
    weights.push_back(
        b.load(locate(square, first + next, thread), b.getF32Type()));
  for (int64_t row = 0; Expr &sum : sums) {
    Expr four =
        b.load(locate(tile, b.integer(row++), first), b.getF32Type(), 4);
    for (int64_t next = 0; next < 4; ++next)
      sum = b.fma(weights[next], four[next], sum);
  }
  return sums;
}

void SquareProduct::generate() {
  bool isFloat = activation.isF32();
  auto addSquare = [&](Expr first, Exprs sums) {
    fetchInput(first);
    decode(first);
    b.waitForCopies(0);
    b.synchronize();
    sums = isFloat ? b.loop(b.integer(0), b.integer(kSide), 4, sums,
                            [&](Expr row, Exprs running) {
                              return multiplyFloats(std::move(running), row);
                            })
                   : multiplyOnTensorCores(sums);
    b.synchronize();
    return sums;
  };
  Exprs sums = b.loop(b.integer(0), inputs, kSide, Exprs(tileRows, b.real(0)),
                      addSquare);

  SmallVector<std::pair<Expr, Expr>> own;
  if (isFloat) {
    for (int64_t row = 0; row < tileRows; ++row)
      own.emplace_back(sums[row], b.integer(row));
    return store(thread, own);
  }
  for (int64_t column = 0; column < 4; ++column) {
    own.clear();
    for (int64_t top = 0; top < tileRows; top += 8)
      for (int64_t second : {0, 1})
        own.emplace_back(sums[top + 2 * column + second],
                         (lane & 3) * 2 + (top + second));
    store(warp * 32 + (lane >> 2) + 8 * column, own);
  }
}

void SquareProduct::storeColumn(ArrayRef<std::pair<Expr, Expr>> sums,
                                Expr column, Expr columns, Expr factor) {
  for (std::pair<Expr, Expr> sum : sums) {
    Expr row = firstRow + sum.second;
    b.when(row < rows, [&] {
      b.store((factor ? sum.first * factor : sum.first).convert(activation),
              b.at(b.at(b.argument("output"), row, columns * bytes),
                   column * bytes));
    });
  }
}

} // namespace husk::cuda
