// Generates the kernel for attention with many queries.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "AttentionOperands.h"
#include "Math.h"

using namespace mlir;
using namespace husk;

/// The keys that a tile meets at a time, and the keys or the columns whose sums
/// are in registers together.
static constexpr int64_t kBlockKeys = 32, kHeight = 4;

namespace {

/// Each lane has a row of its own, so a softmax needs nothing across lanes, and
/// the keys and the values are read as they lie. Only the tile's queries and
/// results are turned. The memory is that of one tile, whatever the length.
class AttentionTiles : AttentionOperands {
public:
  using AttentionOperands::AttentionOperands;
  void generate();

private:
  /// A *line* is a float for each row of the tile.
  Exprs loadLine(Expr buffer, Expr line);
  void storeLine(ArrayRef<Expr> parts, Expr buffer, Expr line);
  /// Adds `floats` to lines from `line` on, in the place of `row`.
  void addTurned(Expr floats, Expr buffer, Expr line, Expr row);
  void multiply(Expr lines, int64_t depth, int64_t across, int64_t along,
                function_ref<Exprs(Expr)> start, Expr results, int64_t count);

  void start(Expr firstRow, Expr rows);
  void stageBlock(Tensor tensor, Expr first);
  Exprs weigh(const Exprs &state);
  Exprs addBlock(Expr firstRow, Expr rows, Expr first, const Exprs &state);
  void finish(Expr firstRow, Expr rows, ArrayRef<Expr> totals);

  const int64_t tileRows = spec.getTileRows(), parts = tileRows / lanes;
  /// Lines: for each column, for each column, and for each key. The stage has
  /// the block's keys, and then its values.
  Expr queries = b.allocate(width * tileRows),
       sums = b.allocate(width * tileRows),
       scores = b.allocate(kBlockKeys * tileRows),
       stage = b.allocate(kBlockKeys * width);
  Expr zero = b.index(0);
  /// What the sums so far are multiplied by, once a block has been weighed.
  Exprs decays;
};

} // namespace

Exprs AttentionTiles::loadLine(Expr buffer, Expr line) {
  return llvm::map_to_vector(llvm::seq(parts), [&](int64_t part) {
    return b.load(buffer, line * tileRows + part * lanes, lanes)
        .bitcast(b.getF32Type());
  });
}

void AttentionTiles::storeLine(ArrayRef<Expr> values, Expr buffer, Expr line) {
  for (int64_t part = 0; part < parts; ++part)
    b.store(values[part].bitcast(b.getI32Type()), buffer,
            line * tileRows + part * lanes);
}

void AttentionTiles::addTurned(Expr floats, Expr buffer, Expr line, Expr row) {
  for (int64_t lane = 0; lane < lanes; ++lane) {
    Expr place = (line + lane) * tileRows + row;
    b.store((b.load(buffer, place).bitcast(b.getF32Type()) + floats[lane])
                .bitcast(b.getI32Type()),
            buffer, place);
  }
}

/// Line `i` of `count` `results` becomes `start(i)`, plus the sum over `depth`
/// `lines` of line `j` times the stage's float `i * across + j * along`.
void AttentionTiles::multiply(Expr lines, int64_t depth, int64_t across,
                              int64_t along, function_ref<Exprs(Expr)> start,
                              Expr results, int64_t count) {
  constexpr int64_t kUnrolled = 4;
  b.loop(zero, b.index(count), kHeight, [&](Expr first) {
    Exprs totals;
    for (int64_t next = 0; next < kHeight; ++next)
      totals.append(start(first + next));
    totals = b.loop(
        zero, b.index(depth), kUnrolled, totals, [&](Expr line, Exprs running) {
          for (int64_t step = 0; step < kUnrolled; ++step) {
            Exprs own = loadLine(lines, line + step);
            for (int64_t next = 0; next < kHeight; ++next) {
              Expr number = b.load(stage, first * across + line * along +
                                              (next * across + step * along));
              for (int64_t part = 0; part < parts; ++part)
                running[next * parts + part] =
                    b.fma(b.splat(number.bitcast(b.getF32Type()), lanes),
                          own[part], running[next * parts + part]);
            }
          }
          return running;
        });
    for (int64_t next = 0; next < kHeight; ++next)
      storeLine(ArrayRef(totals).slice(next * parts, parts), results,
                first + next);
  });
}

void AttentionTiles::start(Expr firstRow, Expr rows) {
  b.loop(zero, b.index(width), 1, [&](Expr column) {
    for (Expr buffer : {queries, sums})
      storeLine(Exprs(parts, floats(0)), buffer, column);
  });
  b.loop(zero, rows, 1, [&](Expr row) {
    Expr source = locate(Query, firstRow + row);
    b.loop(zero, b.index(width), lanes, [&](Expr column) {
      addTurned(load(Query, source + column) * factor, queries, column, row);
    });
  });
}

/// Past the end, the last key stands in, with a weight of zero.
void AttentionTiles::stageBlock(Tensor tensor, Expr first) {
  b.loop(zero, b.index(kBlockKeys), 1, [&](Expr own) {
    Expr key = (first + own).min(numKeys + -1),
         scales = loadScales(tensor, key);
    for (int64_t column = 0; column < width; column += lanes) {
      Expr values = load(tensor, locate(tensor, key) + column);
      b.store((scales ? values * b.splat(scales[0], lanes) : values)
                  .bitcast(b.getI32Type()),
              stage, own * width + column);
      prefetch(tensor, locate(tensor, key + kBlockKeys) + column);
    }
  });
}

/// Turns the scores into weights. The `state` is each row's greatest score so
/// far, and then the sum of its weights relative to that.
Exprs AttentionTiles::weigh(const Exprs &state) {
  Exprs greatest = b.loop(
      zero, b.index(kBlockKeys), 1, Exprs(ArrayRef(state).take_front(parts)),
      [&](Expr key, Exprs own) {
        for (auto [most, score] : llvm::zip(own, loadLine(scores, key)))
          most = b.select(most < score, score, most);
        return own;
      });
  Exprs totals;
  decays.clear();
  for (int64_t part = 0; part < parts; ++part)
    totals.push_back(
        state[parts + part] *
        decays.emplace_back(computeDecay(b, state[part] - greatest[part])));
  greatest.append(
      b.loop(zero, b.index(kBlockKeys), 1, totals, [&](Expr key, Exprs own) {
        Exprs weights = loadLine(scores, key);
        for (auto [total, weight, most] : llvm::zip(own, weights, greatest))
          total = total + (weight = computeDecay(b, weight - most));
        storeLine(weights, scores, key);
        return own;
      }));
  return greatest;
}

Exprs AttentionTiles::addBlock(Expr firstRow, Expr rows, Expr first,
                               const Exprs &state) {
  // Most blocks are hidden from all rows, or from none.
  Expr hidden = floats(kHidden).bitcast(b.getI32Type()),
       none = hidden.like(0.0);
  Exprs bits = forMasks(
      firstRow, firstRow + rows, {none, none}, [&](Expr row, Exprs own) {
        for (int64_t key = 0; key < kBlockKeys; key += lanes) {
          Expr addend = loadMask(row, locate(Mask, row), first + key)
                            .bitcast(b.getI32Type());
          own = {own[0] | (addend ^ hidden), own[1] | addend};
        }
        return own;
      });
  auto add = [&] {
    stageBlock(Keys, first);
    multiply(
        queries, width, width, 1, [&](Expr) { return Exprs(parts, floats(0)); },
        scores, kBlockKeys);
    b.loop(zero, b.select(hasAnyBit(b, bits[1]), rows, zero), 1, [&](Expr row) {
      Expr mask = locate(Mask, firstRow + row);
      b.loop(zero, b.index(kBlockKeys), lanes, [&](Expr key) {
        addTurned(loadMask(firstRow + row, mask, first + key), scores, key,
                  row);
      });
    });
    // An infinite score must not make NaN of a key that does not exist.
    b.loop(numKeys - first, b.index(kBlockKeys), 1, [&](Expr key) {
      storeLine(Exprs(parts, floats(kHidden)), scores, key);
    });
    Exprs next = weigh(state);
    stageBlock(Values, first);
    multiply(
        scores, kBlockKeys, 1, width,
        [&](Expr column) {
          Exprs line = loadLine(sums, column);
          llvm::transform(llvm::zip(line, decays), line.begin(), [](auto pair) {
            return std::get<0>(pair) * std::get<1>(pair);
          });
          return line;
        },
        sums, width);
    return next;
  };
  return b.branch(hasAnyBit(b, bits[0]), add, [&] { return state; });
}

void AttentionTiles::finish(Expr firstRow, Expr rows, ArrayRef<Expr> totals) {
  b.loop(zero, b.index(width), 1, [&](Expr column) {
    Exprs line = loadLine(sums, column);
    // A total is at least 1, unless all is hidden; then PyTorch gives zeros.
    for (auto [sum, total] : llvm::zip(line, totals))
      sum = sum * (floats(1) / total.max(floats(0.5)));
    storeLine(line, sums, column);
  });
  SmallVector<int32_t> places;
  for (int64_t lane = 0; lane < lanes; ++lane)
    places.push_back(static_cast<int32_t>(lane * tileRows));
  b.loop(zero, rows, 1, [&](Expr row) {
    Expr target = locate(Output, firstRow + row);
    b.loop(zero, b.index(width), lanes, [&](Expr column) {
      store(b.gather(sums, column * tileRows + row, b.words(places))
                .bitcast(b.getF32Type()),
            target + column);
    });
  });
}

void AttentionTiles::generate() {
  Expr tiles = numRows.ceilDiv(tileRows);
  b.loop(b.argument("first"), b.argument("end"), 1, [&](Expr task) {
    enterHead(task / tiles);
    Expr firstRow = (task - task / tiles * tiles) * tileRows,
         rows = (numRows - firstRow).min(b.index(tileRows));
    start(firstRow, rows);
    Exprs state(parts, floats(std::numeric_limits<float>::lowest()));
    state.append(parts, floats(0));
    state = b.loop(zero, countVisible(firstRow, firstRow + rows), kBlockKeys,
                   state, [&](Expr first, const Exprs &before) {
                     return addBlock(firstRow, rows, first, before);
                   });
    finish(firstRow, rows, ArrayRef(state).drop_front(parts));
  });
}

void husk::generateAttentionTiles(ModuleOp module, StringRef name,
                                  const AttentionSpec &spec) {
  AttentionTiles(module, name, spec).generate();
}
