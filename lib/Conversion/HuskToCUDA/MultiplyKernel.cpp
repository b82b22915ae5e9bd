// The fused product: its pipeline of copies, its split of K, and its epilogue.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Plan.h"
#include "ProductResults.h"
#include "Routing.h"
#include "TileProduct.h"

using namespace mlir;
using gpu::Dimension;

namespace husk::cuda {

using Layout = FragmentLayout;
static constexpr int64_t kVectorBytes = Layout::kVectorBytes;

namespace {

/// A stage of shared memory has the input's tile, and then each warp's tile of
/// the weight. While one stage is multiplied, the others are in flight.
class MultiplyKernel {
public:
  MultiplyKernel(const RowGroup &group, const KernelSpec &spec)
      : group(group), spec(spec) {}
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

  const RowGroup &group;
  const KernelSpec &spec;
  int64_t stageBytes = spec.getStageBytes(), ahead = spec.stages - 1;
  DeviceBuilder &b = group.b;
  Expr rows = b.argument("rows"), width = b.argument("width"),
       tiles = b.argument("tiles"), input = b.argument("input");
  ProductResults results{b, spec};
  Weight weight{b, spec.layout, results.weight, tiles,
                group.getFirstStrip(results.outputs)};

  Expr thread = b.getThread(), lane = thread & (Layout::kLanes - 1),
       warp = thread / Layout::kLanes;
  Expr firstRow = b.getBlock(Dimension::x) * spec.tileRows;
  Expr ownStrip = results.block * kWarps + warp;
  /// A warp past the last strip only helps to fetch the input. But a warpgroup
  /// needs all four, so there it multiplies the first strip for nothing.
  Expr hasStrip = ownStrip * Layout::kStripRows < results.outputs;
  Expr strip = b.select(hasStrip, ownStrip, b.integer(0));
  Expr multiplies =
      spec.usesWarpgroups() ? b.constant(b.getI1Type(), -1) : hasStrip;
  std::unique_ptr<TileProduct> product =
      TileProduct::create(spec, weight, lane);
};

} // namespace

/// Rows and columns past the input's end become zeros.
void MultiplyKernel::fetchInput(Expr stage, Expr tile) {
  int64_t bytes = getBytes(spec.getOperand());
  int64_t rowBytes = Layout::kTileColumns * bytes,
          rowVectors = rowBytes / kVectorBytes;
  int64_t rowsAtOnce = DeviceBuilder::kThreads / rowVectors;
  Expr own = thread / rowVectors, vector = thread & (rowVectors - 1);
  Expr offset = tile * rowBytes + vector * kVectorBytes;
  // All of this depends on the tile, so that no row keeps registers of its own.
  Expr left =
      b.select(offset < width * bytes, rows - firstRow - own, b.integer(0));
  Expr to = b.at(stage, product->locate(own, vector));
  Expr from = b.at(b.at(input, firstRow + own, width * bytes), offset);
  auto fetchRows = [&] {
    for (int64_t top = 0; top < spec.tileRows; top += rowsAtOnce) {
      b.copyAsync(b.at(to, top * product->getRowPitch()), from,
                  b.integer(top) < left);
      from = b.at(from, width, b.integer(rowsAtOnce * bytes));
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
    b.when(multiplies, [&] { fetchWeight(stage, tile); });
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
    b.when(multiplies & (first + stage < end),
           [&] { fetchWeight(getStage(stage), first + stage); });
  b.awaitEarlierKernels();
  b.releaseLaterKernels();
  for (int64_t stage = 0; stage < ahead; ++stage) {
    b.when(first + stage < end,
           [&] { fetchInput(getStage(stage), first + stage); });
    b.commitCopies();
  }
}

void MultiplyKernel::generate() {
  int64_t sharedBytes = spec.stages * stageBytes;
  Expr shared = b.allocateShared(sharedBytes);
  Expr split = b.getBlock(Dimension::z), splits = b.getNumBlocks(Dimension::z);
  Expr first = tiles * split / splits, end = tiles * (split + 1) / splits;
  fillStages(shared, first, end);
  Planes rowPlanes = Tile::loadRowPlanes(weight, strip, lane);

  // After the sums, the loop carries the offsets of two stages: the one to
  // multiply, and the one that was multiplied last.
  Exprs initial(product->getNumSums(), b.constant(spec.getSum(), 0));
  initial.append({b.integer(0), b.integer(ahead * stageBytes)});
  Exprs sums = b.loop(first, end, 1, initial, [&](Expr tile, Exprs sums) {
    Expr spare = sums.pop_back_val(), current = sums.pop_back_val();
    // The barrier shows each thread the others' copies, and tells it that they
    // have finished with the spare stage.
    b.waitForCopies(ahead - 1);
    product->publishInput();
    b.synchronize();
    fetch(b.at(shared, spare), tile + ahead, end);

    auto multiply = [&] {
      Expr stage = b.at(shared, current);
      Tile own(weight, getOwnTile(stage), lane, rowPlanes);
      return product->accumulate(sums, own, stage);
    };
    Exprs next = b.branch(multiplies, multiply, [&] { return sums; });
    Expr following = current + stageBytes;
    next.append(
        {b.select(following < sharedBytes, following, b.integer(0)), current});
    return next;
  });

  b.when(hasStrip, [&] {
    product->finish(sums, rowPlanes, [&](Expr row, const Exprs &outputs) {
      results.add(firstRow + row, thread & ~3, outputs);
    });
  });
  results.finish(shared);
}

void generateMultiplyKernel(gpu::GPUModuleOp module, StringRef name,
                            const KernelSpec &spec) {
  DeviceBuilder b(module, name, ProductResults::listScalars(spec),
                  ProductResults::listBuffers(spec), spec.isRouted);
  b.setResidentBlocks(planResidentBlocks(spec));
  enterGroup(
      b, {"output0", spec.getResult(), b.argument("outputs0"), spec.tileRows},
      [&](const RowGroup &group) {
        group.enterRows("input",
                        b.argument("width") * getBytes(spec.getOperand()));
        ProductResults::enter(group);
        MultiplyKernel(group, spec).generate();
      });
}

} // namespace husk::cuda
