// Generates the kernel for attention with a few queries.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Kernels.h"
#include "Math.h"

using namespace mlir;
using namespace husk;

static constexpr double kHidden = -std::numeric_limits<double>::infinity();

namespace {

/// Walks the keys once, a vector's worth at a time, and keeps for each query
/// its greatest score so far and its sums relative to that.
class AttentionKernel {
public:
  AttentionKernel(KernelBuilder &b, Type element, int64_t width, int64_t lanes)
      : b(b), element(element), width(width), lanes(lanes),
        heads(b.argument("heads")), group(b.argument("group")),
        queries(b.argument("queries")), numKeys(b.argument("num_keys")),
        maskWidth(b.argument("mask_width")), query(b.argument("query")),
        keys(b.argument("keys")), values(b.argument("values")),
        mask(b.argument("mask")), output(b.argument("output")),
        state(b.allocate(kMaxAttentionRows * (width + 2 * lanes))) {}

  void generate();

private:
  Expr load(Expr buffer, Expr position) {
    return b.widen(b.load(buffer, position, lanes), element);
  }
  Expr floats(double value) {
    return b.constant(VectorType::get(lanes, b.getF32Type()), value);
  }
  /// The state of a query is its weighted values, the sum of its weights by
  /// lanes, and its greatest score.
  Expr loadState(Expr row, int64_t position) {
    return b.load(state, row * (width + 2 * lanes) + position, lanes)
        .bitcast(b.getF32Type());
  }
  void storeState(Expr value, Expr row, int64_t position) {
    b.store(value.bitcast(b.getI32Type()), state,
            row * (width + 2 * lanes) + position);
  }

  Expr findMaskRow(Expr task, Expr row);
  Expr loadMask(Expr start, Expr first);
  Expr countVisible(Expr task, Expr rows);
  Expr score(Expr queryStart, ArrayRef<Expr> keyStarts);
  void accumulate(Expr row, Expr scores, ArrayRef<Expr> keyStarts);

  KernelBuilder &b;
  Type element;
  int64_t width, lanes;
  Expr heads, group, queries, numKeys, maskWidth, query, keys, values, mask,
      output, state;
};

} // namespace

Expr AttentionKernel::findMaskRow(Expr task, Expr row) {
  Expr batch = task / heads, inGroup = row / queries;
  Expr head = (task - batch * heads) * group + inGroup;
  return (batch * b.argument("mask_batch_stride") +
          head * b.argument("mask_head_stride") +
          (row - inGroup * queries) * b.argument("mask_query_stride")) *
         maskWidth;
}

/// What is added to the scores of the keys from `first` on.
Expr AttentionKernel::loadMask(Expr start, Expr first) {
  Expr addend = b.branch(
      maskWidth < 2,
      [&] {
        return Exprs{b.splat(
            b.widen(b.load(mask, start, lanes, maskWidth), element)[0], lanes)};
      },
      [&] {
        return Exprs{b.widen(
            b.load(mask, start + first, lanes, maskWidth - first), element)};
      })[0];
  return b.select(b.mask(lanes, numKeys - first), addend, floats(kHidden));
}

/// A number of keys past which the mask hides all from every query of `task`.
Expr AttentionKernel::countVisible(Expr task, Expr rows) {
  Type i32 = b.getI32Type();
  Expr zero = b.index(0), whole = maskWidth / lanes * lanes;
  Expr distinct = b.select(zero < b.argument("mask_head_stride") +
                                      b.argument("mask_query_stride"),
                           rows, b.index(1));
  Expr hidden = floats(kHidden).bitcast(i32);
  Expr ends = b.loop(
      zero, distinct, 1, {hidden.like(0.0)}, [&](Expr row, const Exprs &outer) {
        Expr start = findMaskRow(task, row);
        return b.loop(zero, whole, lanes, outer, [&](Expr first, Exprs inner) {
          Expr difference = load(mask, start + first).bitcast(i32) ^ hidden;
          Expr isVisible =
              (difference < 0) | (difference.like(0.0) < difference);
          Expr end = b.splat((first + lanes).convert(i32), lanes);
          return Exprs{inner[0].max(b.select(isVisible, end, end.like(0.0)))};
        });
      })[0];
  Expr count = findGreatestLane(ends).convert(b.getIndexType());
  // The last part of a vector, or a mask that is the same for all keys.
  Expr tail = b.loop(
      zero, b.select(whole < numKeys, distinct, zero), 1, {zero},
      [&](Expr row, Exprs seen) {
        Expr difference =
            loadMask(findMaskRow(task, row), whole).bitcast(i32) ^ hidden;
        Expr any = findGreatestLane(difference.shiftDown(1) | (difference & 1));
        return Exprs{b.select(any.like(0.0) < any, numKeys, seen[0])};
      })[0];
  return count.max(tail).min(numKeys);
}

/// One lane for each key.
Expr AttentionKernel::score(Expr queryStart, ArrayRef<Expr> keyStarts) {
  Exprs sums(lanes, floats(0));
  for (int64_t column = 0; column < width; column += lanes) {
    Expr part = load(query, queryStart + column);
    for (auto [sum, start] : llvm::zip(sums, keyStarts))
      sum = b.fma(part, load(keys, start + column), sum);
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
  Expr factor =
      b.argument("factor").convert(b.getI32Type()).bitcast(b.getF32Type());
  return sums[0] * b.splat(factor, lanes);
}

void AttentionKernel::accumulate(Expr row, Expr scores,
                                 ArrayRef<Expr> keyStarts) {
  Expr old = loadState(row, width + lanes);
  Expr greatest = old.max(b.splat(findGreatestLane(scores), lanes));
  Expr weights = computeExp(b, scores - greatest),
       decay = computeExp(b, old - greatest);
  storeState(greatest, row, width + lanes);
  storeState(b.fma(loadState(row, width), decay, weights), row, width);
  Exprs sums;
  for (int64_t column = 0; column < width; column += lanes)
    sums.push_back(loadState(row, column) * decay);
  for (auto [lane, start] : llvm::enumerate(keyStarts)) {
    Expr weight = b.splat(weights[lane], lanes);
    for (auto [part, sum] : llvm::enumerate(sums))
      sum =
          b.fma(weight,
                load(values, start + static_cast<int64_t>(part) * lanes), sum);
  }
  for (auto [part, sum] : llvm::enumerate(sums))
    storeState(sum, row, part * lanes);
}

void AttentionKernel::generate() {
  Expr zero = b.index(0), rows = group * queries;
  b.loop(b.argument("first"), b.argument("end"), 1, [&](Expr task) {
    b.loop(zero, rows, 1, [&](Expr row) {
      for (int64_t column = 0; column <= width; column += lanes)
        storeState(floats(0), row, column);
      storeState(floats(std::numeric_limits<float>::lowest()), row,
                 width + lanes);
    });
    b.loop(zero, countVisible(task, rows), lanes, [&](Expr first) {
      // Past the end, the last key stands in, with a weight of zero.
      Exprs starts;
      for (int64_t lane = 0; lane < lanes; ++lane)
        starts.push_back((task * numKeys + (first + lane).min(numKeys + -1)) *
                         width);
      b.loop(zero, rows, 1, [&](Expr row) {
        Expr addend = loadMask(findMaskRow(task, row), first);
        Expr scores = score((task * rows + row) * width, starts) + addend;
        accumulate(
            row,
            b.select(b.mask(lanes, numKeys - first), scores, floats(kHidden)),
            starts);
      });
    });
    b.loop(zero, rows, 1, [&](Expr row) {
      // The sum is at least 1, unless all is hidden; then PyTorch gives zeros.
      Expr sum =
          b.splat(sumLanes(b, loadState(row, width)), lanes).max(floats(0.5));
      for (int64_t column = 0; column < width; column += lanes)
        b.store(b.narrow(loadState(row, column) / sum, element), output,
                (task * rows + row) * width + column);
    });
  });
}

void husk::generateAttentionKernel(ModuleOp module, StringRef name,
                                   Type element, int64_t width,
                                   const VectorUnit &unit) {
  Type stored = KernelBuilder::getStorageType(element);
  KernelBuilder b(module, name, unit,
                  {"heads", "group", "queries", "num_keys", "mask_width",
                   "mask_batch_stride", "mask_head_stride", "mask_query_stride",
                   "factor"},
                  {{"query", stored},
                   {"keys", stored},
                   {"values", stored},
                   {"mask", stored},
                   {"output", stored}});
  AttentionKernel(b, element, width, unit.lanes).generate();
}
