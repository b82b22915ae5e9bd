// The kernel of `input @ weight`, the gradient of a product's input.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Tile.h"

using namespace mlir;
using gpu::Dimension;

namespace husk::cuda {

using Layout = FragmentLayout;
static constexpr int64_t kVectorBytes = Layout::kVectorBytes;
/// The rows of the weight that a block decodes at a time, and its columns.
static constexpr int64_t kSide = Layout::kTileColumns;
static_assert(kSide == kWarps * Layout::kStripRows &&
              kSide == DeviceBuilder::kThreads);

namespace {

/// The sum runs over the weight's rows, across the fragments of the packed
/// copy. So a block decodes a square of the weight into shared memory, while
/// the input's tile is in flight, and `ldmatrix` turns it on the way out.
class TransposedKernel {
public:
  TransposedKernel(gpu::GPUModuleOp module, StringRef name,
                   const KernelSpec &spec)
      : spec(spec),
        b(module, name, {"rows", "outputs", "columns", "width", "tiles"},
          {"input", "weight", "output"}) {}
  void generate();

private:
  Expr locate(Expr matrix, Expr row, Expr column);
  void fetchInput(Expr first);
  void decode(Expr strip);
  Exprs multiplyOnTensorCores(Exprs sums);
  Exprs multiplyFloats(Exprs sums, Expr first);
  /// Stores the sums of one of the block's columns, each with its row.
  void store(Expr column, ArrayRef<std::pair<Expr, Expr>> sums);

  const KernelSpec &spec;
  DeviceBuilder b;
  int64_t bytes = getBytes(spec.activation), rowBytes = kSide * bytes;
  Expr rows = b.argument("rows"), inputs = b.argument("outputs"),
       columns = b.argument("columns"), width = b.argument("width");
  Weight weight{b, spec.layout, b.argument("weight"), b.argument("tiles")};

  Expr thread = b.getThread(), lane = thread & (Layout::kLanes - 1),
       warp = thread / Layout::kLanes;
  Expr firstRow = b.getBlock(Dimension::x) * spec.tileRows;
  Expr square = b.allocateShared((kSide + spec.tileRows) * rowBytes),
       tile = b.at(square, kSide *rowBytes);
};

} // namespace

/// An element of `square` or `tile`. The vectors of a row are shuffled, so that
/// eight rows fall into different banks: adjacent ones as `ldmatrix` reads
/// them, and every fourth as they are decoded.
Expr TransposedKernel::locate(Expr matrix, Expr row, Expr column) {
  Expr key = (row & 7) ^ ((row >> 3) & 3);
  return b.at(matrix,
              row * rowBytes + ((column * bytes) ^ (key * kVectorBytes)));
}

/// Rows and columns past the input's end become zeros.
void TransposedKernel::fetchInput(Expr first) {
  int64_t rowVectors = rowBytes / kVectorBytes;
  Expr own = (thread & (rowVectors - 1)) * (kVectorBytes / bytes);
  for (int64_t top = 0; top < spec.tileRows; top += kSide / rowVectors) {
    Expr row = thread / rowVectors + top;
    Expr from = b.at(b.argument("input"), firstRow + row, width * bytes);
    b.copyAsync(locate(tile, row, own), b.at(from, (first + own) * bytes),
                (first + own < width) & (firstRow + row < rows));
  }
  b.commitCopies();
}

/// A warp past the last strip repeats it, and meets only zeros of the input.
void TransposedKernel::decode(Expr strip) {
  strip = strip.min((inputs + -1) / Layout::kStripRows);
  Tile own(weight, weight.getTile(strip, b.getBlock(Dimension::y)), lane,
           Tile::loadRowPlanes(weight, strip, lane));
  Expr top = warp * Layout::kStripRows + (lane & ~3);
  for (int64_t step = 0; step < Layout::kSteps; ++step) {
    for (int64_t value = 0; value < Layout::kStepValues; value += 2) {
      Expr pair =
          b.join({own.decode(step, value), own.decode(step, value + 1)});
      b.store(pair.convert(spec.activation),
              locate(square, top + Layout::getRow(step, value),
                     (lane & 3) * 2 + Layout::getColumn(step, value)));
    }
  }
}

/// A warp has 32 columns, as two A operands. Sum number `8 * octet + 2 * c + i`
/// is for its column `8 * c + lane / 4`, and row `8 * octet + lane % 4 * 2 +
/// i`.
Exprs TransposedKernel::multiplyOnTensorCores(Exprs sums) {
  constexpr int64_t kDepth = Layout::kDepth;
  Expr line = lane & 7, matrix = lane >> 3;
  for (int64_t first = 0; first < kSide; first += 2 * kDepth) {
    SmallVector<Exprs> weights;
    for (int64_t part = 0; part < 4; ++part)
      weights.push_back(b.loadMatrices(
          locate(square, (matrix >> 1) * 8 + line + (first + part / 2 * kDepth),
                 warp * 32 + (matrix & 1) * 8 + part % 2 * kDepth),
          /*transposes=*/true));
    for (int64_t top = 0; top < spec.tileRows; top += 8) {
      Exprs words =
          b.loadMatrices(locate(tile, line + top, matrix * 8 + first));
      for (int64_t part = 0; part < 4; ++part) {
        MutableArrayRef<Expr> own =
            MutableArrayRef(sums).slice(top + part % 2 * 4, 4);
        llvm::copy(b.multiplyMatrices(spec.activation, weights[part],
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
Exprs TransposedKernel::multiplyFloats(Exprs sums, Expr first) {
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

void TransposedKernel::store(Expr column,
                             ArrayRef<std::pair<Expr, Expr>> sums) {
  auto storeAll = [&](Expr source, Expr factor) {
    for (std::pair<Expr, Expr> sum : sums) {
      Expr row = firstRow + sum.second;
      b.when(row < rows, [&] {
        b.store(
            (factor ? sum.first * factor : sum.first).convert(spec.activation),
            b.at(b.at(b.argument("output"), row, columns * bytes),
                 source * bytes));
      });
    }
  };
  weight.findSource(b.getBlock(Dimension::y) * kSide + column, columns,
                    storeAll, [] {});
}

void TransposedKernel::generate() {
  bool isFloat = spec.activation.isF32();
  auto addSquare = [&](Expr first, Exprs sums) {
    fetchInput(first);
    decode(first / Layout::kStripRows + warp);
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
  Exprs sums = b.loop(b.integer(0), inputs, kSide,
                      Exprs(spec.tileRows, b.real(0)), addSquare);

  SmallVector<std::pair<Expr, Expr>> own;
  if (isFloat) {
    for (int64_t row = 0; row < spec.tileRows; ++row)
      own.emplace_back(sums[row], b.integer(row));
    return store(thread, own);
  }
  for (int64_t column = 0; column < 4; ++column) {
    own.clear();
    for (int64_t top = 0; top < spec.tileRows; top += 8)
      for (int64_t second : {0, 1})
        own.emplace_back(sums[top + 2 * column + second],
                         (lane & 3) * 2 + (top + second));
    store(warp * 32 + (lane >> 2) + 8 * column, own);
  }
}

void generateTransposedKernel(gpu::GPUModuleOp module, StringRef name,
                              const KernelSpec &spec) {
  TransposedKernel(module, name, spec).generate();
}

} // namespace husk::cuda
