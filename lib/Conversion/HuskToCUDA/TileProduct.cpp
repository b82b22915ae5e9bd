// One warp's product of a tile of the weight with a tile of the input.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "TileProduct.h"
#include "PairDecoder.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace husk::cuda {

using Layout = FragmentLayout;

namespace {

/// The weight is the A operand of `mma.sync`, and eight rows of the input are
/// the B operand, so that a single row wastes as little as it can. Sum number
/// `8 * octet + 2 * r + i` is for the lane's row `r` of the weight, and row
/// `8 * octet + lane % 4 * 2 + i` of the input.
class TensorCoreProduct : public TileProduct {
public:
  TensorCoreProduct(const KernelSpec &spec, const Weight &weight, Expr lane)
      : spec(spec), b(weight.b), lane(lane),
        decoder(weight, spec.getOperand(),
                /*hasRoom=*/spec.tileRows < kTallTile) {}

  /// The eight rows that `ldmatrix` reads at once fall into different banks.
  Expr locate(Expr row, Expr vector) override {
    return row * kRowBytes + (vector ^ (row & 7)) * Layout::kVectorBytes;
  }
  int64_t getRowPitch() const override { return kRowBytes; }
  int64_t getNumSums() const override { return spec.tileRows; }
  Exprs accumulate(Exprs sums, Tile &tile, Expr input) override;
  void finish(const Exprs &sums, const Planes &rowPlanes,
              Visitor visit) override;

protected:
  static constexpr int64_t kRowBytes = 2 * Layout::kTileColumns;
  Exprs loadInput(Expr input, int64_t column, int64_t octet);
  void multiply(Exprs &sums, int64_t step, int64_t octet, const Exprs &weights,
                const Exprs &words);

  const KernelSpec &spec;
  DeviceBuilder &b;
  Expr lane;
  PairDecoder decoder;
};

/// The registers hold one set of sums, and the input for eight rows at a time.
class TallProduct final : public TensorCoreProduct {
public:
  using TensorCoreProduct::TensorCoreProduct;
  Exprs accumulate(Exprs sums, Tile &tile, Expr input) override;
};

/// `wgmma` takes the decoded weights from registers and gives its sums just as
/// `mma.sync` does, and reads the input from shared memory by itself. That lies
/// in two halves of 64 columns, each in the swizzle of 128 bytes.
class WarpgroupProduct final : public TensorCoreProduct {
public:
  WarpgroupProduct(const KernelSpec &spec, const Weight &weight, Expr lane)
      : TensorCoreProduct(spec, weight, lane) {
    b.makeSpecific();
  }

  Expr locate(Expr row, Expr vector) override {
    return (vector >> 3) * kHalfBytes + row * kPitch +
           ((vector ^ row) & 7) * Layout::kVectorBytes;
  }
  int64_t getRowPitch() const override { return kPitch; }
  void publishInput() override {
    b.assemble("fence.proxy.async.shared::cta;", "", {}, {});
  }
  Exprs accumulate(Exprs sums, Tile &tile, Expr input) override;

private:
  static constexpr int64_t kPitch = 128, kHalfBytes = kTallTile * kPitch,
                           kHalfSteps = Layout::kSteps / 2;
  std::string spellHalf() const;
};

/// Sum number `4 * i + r` is the lane's share for its row `r` of the weight and
/// row `i` of the input.
class FloatProduct final : public TileProduct {
public:
  FloatProduct(const KernelSpec &spec, const Weight &weight, Expr lane)
      : rows(spec.tileRows), b(weight.b), lane(lane) {}

  /// All lanes read within the same 32 bytes.
  Expr locate(Expr row, Expr vector) override {
    return row * getRowPitch() + vector * Layout::kVectorBytes;
  }
  int64_t getRowPitch() const override { return 4 * Layout::kTileColumns; }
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

/// The B operands for 32 columns of eight rows.
Exprs TensorCoreProduct::loadInput(Expr input, int64_t column, int64_t octet) {
  // The swizzle stays within 64 columns, so the rest is a constant offset.
  Expr first = b.at(input, locate(lane & 7, (lane >> 3) + column % 64 / 8));
  return b.loadMatrices(b.at(first, 8 * octet * kRowBytes + column / 64 * 128));
}

void TensorCoreProduct::multiply(Exprs &sums, int64_t step, int64_t octet,
                                 const Exprs &weights, const Exprs &words) {
  MutableArrayRef<Expr> own =
      MutableArrayRef(sums).slice(8 * octet + step % 2 * 4, 4);
  llvm::copy(b.multiplyMatrices(spec.getOperand(), weights,
                                ArrayRef(words).slice(step % 4 / 2 * 2, 2),
                                own),
             own.begin());
}

Exprs TensorCoreProduct::accumulate(Exprs sums, Tile &tile, Expr input) {
  const Layout &layout = spec.layout;
  bool scalesSpans = decoder.defersScale() && layout.group && layout.has(Scale);
  bool sumsApart = scalesSpans || spec.activation.isInteger();
  int64_t spanSteps = 2 * layout.getSpan() / Layout::kDepth;

  Exprs zeros(sums.size(), b.real(0)), partial = zeros;
  SmallVector<Exprs> words(spec.tileRows / 8);
  Exprs &running = sumsApart ? partial : sums;
  for (int64_t step = 0; step < Layout::kSteps; ++step) {
    for (int64_t octet = 0; step % 4 == 0 && octet < std::ssize(words); ++octet)
      words[octet] = loadInput(input, Layout::getColumn(step, 0), octet);
    Exprs weights = decoder.decode(tile, step);
    for (int64_t octet = 0; octet < std::ssize(words); ++octet)
      multiply(running, step, octet, weights, words[octet]);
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

Exprs TallProduct::accumulate(Exprs sums, Tile &tile, Expr input) {
  constexpr int64_t kSteps = 4;
  for (int64_t first = 0; first < Layout::kSteps; first += kSteps) {
    std::array<Exprs, kSteps> weights;
    for (int64_t step = 0; step < kSteps; ++step)
      weights[step] = decoder.decode(tile, first + step);
    for (int64_t octet = 0; octet < kTallTile / 8; ++octet) {
      Exprs words = loadInput(input, Layout::getColumn(first, 0), octet);
      for (int64_t step = 0; step < kSteps; ++step)
        multiply(sums, step, octet, weights[step], words);
    }
  }
  return sums;
}

/// It waits for its own results, so that no compiler can touch a register that
/// is in flight. Meanwhile the other block on the multiprocessor decodes.
/// Operands: the sums, the same as inputs, and for each step four words of
/// weights and a descriptor.
std::string WarpgroupProduct::spellHalf() const {
  std::string text = "wgmma.fence.sync.aligned;\n";
  llvm::raw_string_ostream stream(text);
  auto list = [&](auto &&numbers) {
    stream << '{';
    llvm::interleaveComma(numbers, stream,
                          [&](int64_t number) { stream << '$' << number; });
    stream << "}, ";
  };
  for (int64_t step = 0; step < kHalfSteps; ++step) {
    stream << "wgmma.mma_async.sync.aligned.m64n" << kTallTile << "k16.f32."
           << spec.getOperand() << '.' << spec.getOperand() << ' ';
    list(llvm::make_filter_range(llvm::seq(kTallTile), [&](int64_t sum) {
      return sum / 4 % 2 == step % 2;
    }));
    int64_t first = 2 * kTallTile + 5 * step;
    list(llvm::seq(first, first + 4));
    // It adds to the sums, negates nothing, and transposes nothing.
    stream << '$' << first + 4 << ", 1, 1, 1, 0;\n";
  }
  return text +
         "wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;";
}

Exprs WarpgroupProduct::accumulate(Exprs sums, Tile &tile, Expr input) {
  // A descriptor counts in units of 16 bytes: the start from bit 0, and from
  // bit 32 the distance between groups of eight rows. Bit 62 is the swizzle.
  constexpr int64_t kFields =
      int64_t{1} << 62 | (8 * kPitch / 16) << 32 | 1 << 16;
  Expr start = b.emit<LLVM::PtrToIntOp>(b.getI32Type(), Value(input))
                   .shiftDown(4)
                   .convert(b.getI64Type());
  for (int64_t half : {0, 1}) {
    std::string constraints;
    for (int64_t sum = 0; sum < 2 * kTallTile; ++sum)
      constraints +=
          (sum < kTallTile ? "=f" : std::to_string(sum - kTallTile)) + ",";
    Exprs operands = sums;
    for (int64_t step = 0; step < kHalfSteps; ++step) {
      llvm::append_range(operands,
                         decoder.decode(tile, half * kHalfSteps + step));
      int64_t offset = half * kHalfBytes + 2 * Layout::getColumn(step, 0);
      operands.push_back(
          start + b.emit<arith::ConstantIntOp>(kFields + offset / 16, 64));
      constraints += "r,r,r,r,l,";
    }
    constraints.pop_back();
    sums = b.assemble(spellHalf(), constraints,
                      SmallVector<Type>(kTallTile, b.getF32Type()), operands);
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
  if (spec.usesWarpgroups())
    return std::make_unique<WarpgroupProduct>(spec, weight, lane);
  if (spec.tileRows == kTallTile)
    return std::make_unique<TallProduct>(spec, weight, lane);
  return std::make_unique<TensorCoreProduct>(spec, weight, lane);
}

} // namespace husk::cuda
