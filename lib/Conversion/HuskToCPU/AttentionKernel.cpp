// Generates the kernel for attention with a few queries.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "AttentionOperands.h"
#include "Math.h"

using namespace mlir;
using namespace husk;

namespace {

/// Walks the keys once, a vector's worth at a time, and keeps for each row its
/// greatest score so far and its sums relative to that.
class AttentionKernel : AttentionOperands {
public:
  using AttentionOperands::AttentionOperands;
  void generate();

private:
  /// The state of a row is its weighted values, the sum of its weights by
  /// lanes, its greatest score, and its query times the factor.
  const int64_t sumPlace = width, greatestPlace = width + lanes,
                queryPlace = width + 2 * lanes, stateWords = queryPlace + width;
  Expr state = b.allocate(AttentionSpec::kFewRows * stateWords);

  Expr loadState(Expr row, int64_t position) {
    return b.load(state, row * stateWords + position, lanes)
        .bitcast(b.getF32Type());
  }
  void storeState(Expr value, Expr row, int64_t position) {
    b.store(value.bitcast(b.getI32Type()), state, row * stateWords + position);
  }

  Exprs locateAll(Tensor tensor, Expr first);
  void fetchAhead(Expr row, Expr first);
  Expr score(Expr row, Expr first);
  void accumulate(Expr row, Expr first, Expr scores);
};

} // namespace

/// Past the end, the last key stands in, with a weight of zero.
Exprs AttentionKernel::locateAll(Tensor tensor, Expr first) {
  return llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) {
    return locate(tensor, (first + lane).min(numKeys + -1));
  });
}

/// Only the first row waits for memory, so each fetches its share of later
/// keys.
void AttentionKernel::fetchAhead(Expr row, Expr first) {
  constexpr int64_t kAhead = 2;
  int64_t line = kCacheLine * 8 /
                 (spec.hasScales ? 8 : spec.element.getIntOrFloatBitWidth());
  b.walk(row, b.index(lanes), [&](Expr lane) {
    for (Tensor tensor : {Keys, Values})
      for (int64_t column = 0; column < width; column += line)
        prefetch(tensor,
                 locate(tensor, first + lane + kAhead * lanes) + column);
    return lane + numRows;
  });
}

/// One lane for each key.
Expr AttentionKernel::score(Expr row, Expr first) {
  Exprs sums(lanes, floats(0)), starts = locateAll(Keys, first);
  for (int64_t column = 0; column < width; column += lanes) {
    Expr part = loadState(row, queryPlace + column);
    for (auto [sum, start] : llvm::zip(sums, starts))
      sum = b.fma(part, load(Keys, start + column), sum);
  }
  // Each round adds adjacent lanes of two vectors into one.
  auto pick = [&](int64_t parity) {
    return llvm::map_to_vector(llvm::seq(lanes),
                               [&](int64_t lane) { return 2 * lane + parity; });
  };
  for (; sums.size() > 1; sums.truncate(sums.size() / 2))
    for (size_t pair = 0; pair < sums.size() / 2; ++pair)
      sums[pair] = sums[2 * pair].shuffle(sums[2 * pair + 1], pick(0)) +
                   sums[2 * pair].shuffle(sums[2 * pair + 1], pick(1));
  Expr scales = loadScales(Keys, first);
  return scales ? sums[0] * scales : sums[0];
}

void AttentionKernel::accumulate(Expr row, Expr first, Expr scores) {
  Expr old = loadState(row, greatestPlace);
  Expr greatest = old.max(b.splat(findGreatestLane(scores), lanes));
  Expr weights = computeDecay(b, scores - greatest),
       decay = computeDecay(b, old - greatest);
  storeState(greatest, row, greatestPlace);
  storeState(b.fma(loadState(row, sumPlace), decay, weights), row, sumPlace);
  if (Expr scales = loadScales(Values, first))
    weights = weights * scales;
  Exprs sums;
  for (int64_t column = 0; column < width; column += lanes)
    sums.push_back(loadState(row, column) * decay);
  for (auto [lane, start] : llvm::enumerate(locateAll(Values, first))) {
    Expr weight = b.splat(weights[lane], lanes);
    for (auto [part, sum] : llvm::enumerate(sums))
      sum =
          b.fma(weight,
                load(Values, start + static_cast<int64_t>(part) * lanes), sum);
  }
  for (auto [part, sum] : llvm::enumerate(sums))
    storeState(sum, row, part * lanes);
}

void AttentionKernel::generate() {
  Expr zero = b.index(0);
  b.loop(b.argument("first"), b.argument("end"), 1, [&](Expr task) {
    enterHead(task);
    b.loop(zero, numRows, 1, [&](Expr row) {
      for (int64_t column = 0; column < width; column += lanes) {
        storeState(floats(0), row, column);
        storeState(load(Query, locate(Query, row) + column) * factor, row,
                   queryPlace + column);
      }
      storeState(floats(0), row, sumPlace);
      storeState(floats(std::numeric_limits<float>::lowest()), row,
                 greatestPlace);
    });
    b.loop(zero, countVisible(zero, numRows), lanes, [&](Expr first) {
      b.loop(zero, numRows, 1, [&](Expr row) {
        fetchAhead(row, first);
        Expr scores =
            score(row, first) + loadMask(row, locate(Mask, row), first);
        accumulate(
            row, first,
            b.select(b.mask(lanes, numKeys - first), scores, floats(kHidden)));
      });
    });
    b.loop(zero, numRows, 1, [&](Expr row) {
      // The sum is at least 1, unless all is hidden; then PyTorch gives zeros.
      Expr sum = b.splat(sumLanes(b, loadState(row, sumPlace)), lanes)
                     .max(floats(0.5));
      for (int64_t column = 0; column < width; column += lanes)
        store(loadState(row, column) / sum, locate(Output, row) + column);
    });
  });
}

void husk::generateAttentionKernel(ModuleOp module, StringRef name,
                                   const AttentionSpec &spec) {
  AttentionKernel(module, name, spec).generate();
}
