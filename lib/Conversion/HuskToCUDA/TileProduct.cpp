// One warp's product of a tile of the weight with a tile of the input.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "TileProduct.h"
#include "PairDecoder.h"

using namespace mlir;

namespace husk::cuda {

using Layout = FragmentLayout;

namespace {

/// The weight is the A operand of `mma.sync`, and eight rows of the input are
/// the B operand, so that a single row wastes as little as it can. Sum number
/// `8 * octet + 2 * r + i` is for the lane's row `r` of the weight, and row
/// `8 * octet + lane % 4 * 2 + i` of the input.
class TensorCoreProduct final : public TileProduct {
public:
  TensorCoreProduct(const KernelSpec &spec, const Weight &weight, Expr lane)
      : spec(spec), b(weight.b), lane(lane),
        decoder(weight, spec.getOperand()) {}

  /// The eight rows that `ldmatrix` reads at once fall into different banks.
  Expr swizzle(Expr row, Expr vector) override { return vector ^ (row & 7); }
  int64_t getNumSums() const override { return spec.tileRows; }
  Exprs accumulate(Exprs sums, Tile &tile, Expr input) override;
  void finish(const Exprs &sums, const Planes &rowPlanes,
              Visitor visit) override;

private:
  static constexpr int64_t kRowBytes = 2 * Layout::kTileColumns;
  Exprs loadInput(Expr input, int64_t column);

  const KernelSpec &spec;
  DeviceBuilder &b;
  Expr lane;
  PairDecoder decoder;
};

/// Sum number `4 * i + r` is the lane's share for its row `r` of the weight and
/// row `i` of the input.
class FloatProduct final : public TileProduct {
public:
  FloatProduct(const KernelSpec &spec, const Weight &weight, Expr lane)
      : rows(spec.tileRows), b(weight.b), lane(lane) {}

  /// All lanes read within the same 32 bytes.
  Expr swizzle(Expr row, Expr vector) override { return vector; }
  int64_t getNumSums() const override { return rows * Layout::kLaneRows; }
  Exprs accumulate(Exprs sums, Tile &tile, Expr input) override;
  void finish(const Exprs &sums, const Planes &rowPlanes,
              Visitor visit) override;

private:
  int64_t rows;
  DeviceBuilder &b;
  Expr lane;
};

} // namespace

/// The B operands for 32 columns: four registers for each eight rows.
Exprs TensorCoreProduct::loadInput(Expr input, int64_t column) {
  // The swizzle stays within 64 columns, so the rest is a constant offset.
  Expr row = lane & 7, vector = swizzle(row, (lane >> 3) + column % 64 / 8);
  Expr first = b.at(input, row * kRowBytes + vector * Layout::kVectorBytes);
  Exprs words;
  for (int64_t top = 0; top < spec.tileRows; top += 8)
    llvm::append_range(words, b.loadMatrices(b.at(
                                  first, top * kRowBytes + column / 64 * 128)));
  return words;
}

Exprs TensorCoreProduct::accumulate(Exprs sums, Tile &tile, Expr input) {
  const Layout &layout = spec.layout;
  bool scalesSpans = decoder.defersScale() && layout.group &&
                     layout.planes[Scale] != PlaneType::Absent;
  bool sumsApart = scalesSpans || spec.activation.isInteger();
  int64_t spanSteps = 2 * layout.getSpan() / Layout::kDepth;

  Exprs zeros(sums.size(), b.real(0)), partial = zeros, words;
  Exprs &running = sumsApart ? partial : sums;
  for (int64_t step = 0; step < Layout::kSteps; ++step) {
    if (step % 4 == 0)
      words = loadInput(input, Layout::getColumn(step, 0));
    Exprs weights = decoder.decode(tile, step);
    for (int64_t octet = 0; octet < spec.tileRows / 8; ++octet) {
      MutableArrayRef<Expr> own =
          MutableArrayRef(running).slice(8 * octet + step % 2 * 4, 4);
      llvm::copy(b.multiplyMatrices(
                     spec.getOperand(), weights,
                     ArrayRef(words).slice(4 * octet + step % 4 / 2 * 2, 2),
                     own),
                 own.begin());
    }
    if (!sumsApart || (step + 1) % spanSteps != 0)
      continue;
    for (auto [number, sum, part] : llvm::enumerate(sums, partial))
      sum = scalesSpans
                ? b.fma(part, tile.getPlanes(step)[Scale][number % 8 / 2], sum)
                : sum + part.convert(spec.getSum());
    partial = zeros;
  }
  return sums;
}

void TensorCoreProduct::finish(const Exprs &sums, const Planes &rowPlanes,
                               Visitor visit) {
  bool scales = decoder.defersScale() && !rowPlanes[Scale].empty();
  for (int64_t top = 0; top < spec.tileRows; top += 8) {
    for (int64_t second : {0, 1}) {
      Exprs outputs;
      for (int64_t row = 0; row < Layout::kLaneRows; ++row) {
        Expr sum = sums[top + 2 * row + second];
        outputs.push_back(scales ? sum * rowPlanes[Scale][row] : sum);
      }
      visit((lane & 3) * 2 + (top + second), outputs);
    }
  }
}

Exprs FloatProduct::accumulate(Exprs sums, Tile &tile, Expr input) {
  constexpr int64_t kBytes = 4;
  Expr first = b.at(input, (lane & 3) * (2 * kBytes));
  // Two steps have the same columns, in the lane's four rows.
  for (int64_t step = 0; step < Layout::kSteps; step += 2) {
    for (int64_t value : {0, 4}) {
      Exprs weights;
      for (int64_t number = 0; number < 2 * Layout::kLaneRows; ++number)
        weights.push_back(tile.decode(step + number / 4, value + number % 4));
      for (int64_t row = 0; row < rows; ++row) {
        int64_t position =
            row * Layout::kTileColumns + Layout::getColumn(step, value);
        Expr pair = b.load(b.at(first, position * kBytes), b.getF32Type(), 2);
        for (int64_t number = 0; Expr weight : weights) {
          Expr &sum = sums[row * Layout::kLaneRows + number / 2];
          sum = b.fma(weight, pair[number++ % 2], sum);
        }
      }
    }
  }
  return sums;
}

void FloatProduct::finish(const Exprs &sums, const Planes &rowPlanes,
                          Visitor visit) {
  for (int64_t row = 0; row < rows; ++row) {
    Exprs outputs(
        ArrayRef<Expr>(sums).slice(row * Layout::kLaneRows, Layout::kLaneRows));
    // Four adjacent lanes share a row's columns.
    for (Expr &sum : outputs)
      for (int64_t distance : {1, 2})
        sum = sum + b.exchange(sum, distance);
    b.when((lane & 3) < 1, [&] { visit(b.integer(row), outputs); });
  }
}

std::unique_ptr<TileProduct>
TileProduct::create(const KernelSpec &spec, const Weight &weight, Expr lane) {
  if (spec.activation.isF32())
    return std::make_unique<FloatProduct>(spec, weight, lane);
  return std::make_unique<TensorCoreProduct>(spec, weight, lane);
}

} // namespace husk::cuda
