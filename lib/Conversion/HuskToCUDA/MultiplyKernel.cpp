// The fused product: its pipeline of copies, its split of K, and its epilogue.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Plan.h"
#include "TileProduct.h"

using namespace mlir;
using gpu::Dimension;

namespace husk::cuda {

using Layout = FragmentLayout;
static constexpr int64_t kVectorBytes = Layout::kVectorBytes;

namespace {

/// The last step of a product, in whichever kernel has the whole sum.
struct Epilogue {
  /// Adds the bias to `sum`, rounds it, and stores it if it is inside.
  void store(Expr sum, Expr row, Expr column) const {
    Type type = spec.getResult();
    b.when(column < outputs, [&] {
      Expr offset = column * getBytes(type);
      auto addBias = [&] {
        return Exprs{sum +
                     b.load(b.at(bias, offset), type).convert(spec.getSum())};
      };
      Expr total = b.branch(b.integer(0) < hasBias, addBias,
                            [&] { return Exprs{sum}; })[0];
      b.store(total.convert(type),
              b.at(b.at(output, row, outputs * getBytes(type)), offset));
    });
  }

  /// Where split number `split` leaves its sum.
  Expr getPartial(Expr split, Expr row, Expr column) const {
    Expr padded = (outputs + (Layout::kStripRows - 1)) & -Layout::kStripRows;
    return b.at(b.at(partials, split * rows + row, padded * 4), column * 4);
  }

  DeviceBuilder &b;
  const KernelSpec &spec;
  Expr rows, outputs, hasBias, bias, partials, output;
};

/// A stage of shared memory has the input's tile, and then each warp's tile of
/// the weight. While one stage is multiplied, the others are in flight.
class MultiplyKernel {
public:
  MultiplyKernel(gpu::GPUModuleOp module, StringRef name,
                 const KernelSpec &spec);
  void generate();

private:
  void fetchInput(Expr stage, Expr tile);
  void fetchWeight(Expr stage, Expr tile);
  void fetch(Expr stage, Expr tile, Expr end);
  void fillStages(Expr shared, Expr first, Expr end);
  Expr getOwnTile(Expr stage) {
    return b.at(stage,
                warp * spec.layout.getTileBytes() + spec.getInputBytes());
  }
  void store(Expr row, const Exprs &sums);

  const KernelSpec &spec;
  int64_t stageBytes = spec.getStageBytes(), ahead = spec.stages - 1;
  DeviceBuilder b;
  Expr width = b.argument("width"), tiles = b.argument("tiles"),
       input = b.argument("input");
  Epilogue epilogue{b,
                    spec,
                    b.argument("rows"),
                    b.argument("outputs"),
                    b.argument("has_bias"),
                    b.argument("bias"),
                    b.argument("partial_sums"),
                    b.argument("output")};
  Weight weight{b, spec.layout, b.argument("weight"), tiles};

  Expr thread = b.getThread(), lane = thread & (Layout::kLanes - 1),
       warp = thread / Layout::kLanes;
  Expr firstRow = b.getBlock(Dimension::x) * spec.tileRows;
  Expr strip = b.getBlock(Dimension::y) * kWarps + warp;
  /// A warp past the last strip only helps to fetch the input.
  Expr hasStrip = strip * Layout::kStripRows < epilogue.outputs;
  std::unique_ptr<TileProduct> product =
      TileProduct::create(spec, weight, lane);
};

} // namespace

MultiplyKernel::MultiplyKernel(gpu::GPUModuleOp module, StringRef name,
                               const KernelSpec &spec)
    : spec(spec),
      b(module, name, {"rows", "outputs", "width", "tiles", "has_bias"},
        {"input", "weight", "bias", "partial_sums", "output"}) {
  b.setResidentBlocks(planResidentBlocks(spec));
}

/// Rows and columns past the input's end become zeros.
void MultiplyKernel::fetchInput(Expr stage, Expr tile) {
  int64_t bytes = getBytes(spec.getOperand());
  int64_t rowBytes = Layout::kTileColumns * bytes,
          rowVectors = rowBytes / kVectorBytes;
  int64_t rowsAtOnce = DeviceBuilder::kThreads / rowVectors;
  Expr own = thread / rowVectors, vector = thread & (rowVectors - 1);
  Expr offset = tile * rowBytes + vector * kVectorBytes;
  Expr hasColumn = offset < width * bytes;
  Expr to = b.at(stage,
                 own * rowBytes + product->swizzle(own, vector) * kVectorBytes);
  auto fetchRows = [&] {
    for (int64_t top = 0; top < spec.tileRows; top += rowsAtOnce) {
      Expr row = firstRow + own + top;
      b.copyAsync(b.at(to, top * rowBytes),
                  b.at(b.at(input, row, width * bytes), offset),
                  hasColumn & (row < epilogue.rows));
    }
  };
  spec.tileRows < rowsAtOnce ? b.when(own < spec.tileRows, fetchRows)
                             : fetchRows();
}

void MultiplyKernel::fetchWeight(Expr stage, Expr tile) {
  constexpr int64_t kWarpBytes = Layout::kLanes * kVectorBytes;
  Expr own = lane * kVectorBytes;
  Expr to = b.at(getOwnTile(stage), own),
       from = b.at(weight.getTile(strip, tile), own);
  int64_t size = spec.layout.getTileBytes();
  for (int64_t done = 0; done < size; done += kWarpBytes) {
    auto copy = [&] { b.copyAsync(b.at(to, done), b.at(from, done)); };
    size - done < kWarpBytes ? b.when(own < size - done, copy) : copy();
  }
}

void MultiplyKernel::fetch(Expr stage, Expr tile, Expr end) {
  b.when(tile < end, [&] {
    fetchInput(stage, tile);
    b.when(hasStrip, [&] { fetchWeight(stage, tile); });
  });
  // Even an empty group counts, so every wait can take the same number.
  b.commitCopies();
}

/// Nothing writes to a packed weight, so its copies start before the kernel
/// that gives the input has ended.
void MultiplyKernel::fillStages(Expr shared, Expr first, Expr end) {
  auto getStage = [&](int64_t stage) {
    return b.at(shared, stage * stageBytes);
  };
  if (!spec.canOverlap()) {
    for (int64_t stage = 0; stage < ahead; ++stage)
      fetch(getStage(stage), first + stage, end);
    return;
  }
  for (int64_t stage = 0; stage < ahead; ++stage)
    b.when(hasStrip & (first + stage < end),
           [&] { fetchWeight(getStage(stage), first + stage); });
  b.awaitEarlierKernels();
  b.releaseLaterKernels();
  for (int64_t stage = 0; stage < ahead; ++stage) {
    b.when(first + stage < end,
           [&] { fetchInput(getStage(stage), first + stage); });
    b.commitCopies();
  }
}

void MultiplyKernel::store(Expr row, const Exprs &sums) {
  Expr column = strip * Layout::kStripRows + (lane & ~3);
  auto storePartial = [&] {
    b.store(b.join(sums),
            epilogue.getPartial(b.getBlock(Dimension::z), row, column));
    return Exprs();
  };
  auto storeWhole = [&] {
    for (int64_t next = 0; Expr sum : sums)
      epilogue.store(sum, row, column + next++);
    return Exprs();
  };
  b.when(row < epilogue.rows, [&] {
    b.branch(b.getNumBlocks(Dimension::z) < 2, storeWhole, storePartial);
  });
}

void MultiplyKernel::generate() {
  int64_t sharedBytes = spec.stages * stageBytes;
  Expr shared = b.allocateShared(sharedBytes);
  Expr split = b.getBlock(Dimension::z), splits = b.getNumBlocks(Dimension::z);
  Expr first = tiles * split / splits, end = tiles * (split + 1) / splits;
  fillStages(shared, first, end);
  Planes rowPlanes = Tile::loadRowPlanes(
      weight, b.select(hasStrip, strip, b.integer(0)), lane);

  // After the sums, the loop carries the offsets of two stages: the one to
  // multiply, and the one that was multiplied last.
  Exprs initial(product->getNumSums(), b.constant(spec.getSum(), 0));
  initial.append({b.integer(0), b.integer(ahead * stageBytes)});
  Exprs sums = b.loop(first, end, 1, initial, [&](Expr tile, Exprs sums) {
    Expr spare = sums.pop_back_val(), current = sums.pop_back_val();
    // The barrier shows each thread the others' copies, and tells it that they
    // have finished with the spare stage.
    b.waitForCopies(ahead - 1);
    b.synchronize();
    fetch(b.at(shared, spare), tile + ahead, end);

    auto multiply = [&] {
      Expr stage = b.at(shared, current);
      Tile own(weight, getOwnTile(stage), lane, rowPlanes);
      return product->accumulate(sums, own, stage);
    };
    Exprs next = b.branch(hasStrip, multiply, [&] { return sums; });
    Expr following = current + stageBytes;
    next.append(
        {b.select(following < sharedBytes, following, b.integer(0)), current});
    return next;
  });

  b.when(hasStrip, [&] {
    product->finish(sums, rowPlanes, [&](Expr row, const Exprs &outputs) {
      store(firstRow + row, outputs);
    });
  });
}

void generateMultiplyKernel(gpu::GPUModuleOp module, StringRef name,
                            const KernelSpec &spec) {
  MultiplyKernel(module, name, spec).generate();
}

void generateReduceKernel(gpu::GPUModuleOp module, StringRef name,
                          const KernelSpec &spec) {
  DeviceBuilder b(module, name, {"rows", "outputs", "splits", "has_bias"},
                  {"partial_sums", "bias", "output"});
  Epilogue epilogue{b,
                    spec,
                    b.argument("rows"),
                    b.argument("outputs"),
                    b.argument("has_bias"),
                    b.argument("bias"),
                    b.argument("partial_sums"),
                    b.argument("output")};
  Expr row = b.getBlock(Dimension::x);
  Expr column =
      b.getBlock(Dimension::y) * DeviceBuilder::kThreads + b.getThread();
  if (spec.canOverlap()) {
    // The next product can fetch its weight while this waits.
    b.releaseLaterKernels();
    b.awaitEarlierKernels();
  }
  b.when(column < epilogue.outputs, [&] {
    auto add = [&](Expr split, const Exprs &sums) {
      return Exprs{sums[0] + b.load(epilogue.getPartial(split, row, column),
                                    spec.getSum())};
    };
    Exprs sums = b.loop(b.integer(0), b.argument("splits"), 1,
                        {b.constant(spec.getSum(), 0)}, add);
    epilogue.store(sums[0], row, column);
  });
}

} // namespace husk::cuda
