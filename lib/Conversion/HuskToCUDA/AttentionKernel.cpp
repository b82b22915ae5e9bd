// Attention for a few queries and many keys, which blocks share out.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Lowering.h"

using namespace mlir;
using gpu::Dimension;

namespace husk::cuda {

using enum AttentionOp::Dim;
static constexpr int64_t kThreads = DeviceBuilder::kThreads,
                         kWarpSize = DeviceBuilder::kWarpSize;
/// The queries that a block takes, and the keys that a team takes at once.
static constexpr int64_t kMaxQueries = 4, kKeysAtOnce = 4;
/// A partial result is a row of values, and in one more quad its two numbers.
static constexpr int64_t kQuad = 4, kQuadBytes = 16;

namespace {

/// The queries that share a head of keys are its rows, whatever their own
/// heads.
struct Shape {
  explicit Shape(AttentionOp op)
      : result(op.getType()), heads(getShape(op.getKeys())[Heads]),
        width(result.getShape()[Width]),
        rows(result.getShape()[Heads] / heads * result.getShape()[Rows]) {}

  husk::TensorType result;
  int64_t heads, width, rows;
  int64_t chunks = ceilDiv(rows, kMaxQueries), queries = ceilDiv(rows, chunks);
  /// A team of lanes has a key, in so many elements each.
  int64_t elements = width > 128 ? 8
                                 : DeviceBuilder::kVectorBytes /
                                       getBytes(result.getElementType());
  int64_t team = static_cast<int64_t>(llvm::PowerOf2Ceil(width / elements));
  /// The keys that a warp takes at once, or skips.
  int64_t tileKeys = kWarpSize / team * kKeysAtOnce;
};

/// A softmax over some keys: the greatest score, and relative to that the sum
/// of the weights and of the weighted values.
struct Partial {
  Expr greatest, total, values;
};

class AttentionKernel : Shape {
public:
  AttentionKernel(gpu::GPUModuleOp module, StringRef name, AttentionOp op)
      : Shape(op), op(op),
        b(module, name, {"keys", "mask_batch", "mask_keys"},
          {"query", "key", "value", "mask", "partials", "output", "counters"}) {
  }
  void generate(int capability);

private:
  Expr getRow(Expr query) {
    return (chunk * queries + query).min(b.integer(rows - 1));
  }
  Expr loadShare(StringRef tensor, Expr row);
  Expr loadMask(int64_t query, Expr key);
  Expr isVisible(Expr tile);
  Expr getBase(Expr greatest);
  Exprs attend(Expr tile, const Exprs &query, Exprs state);
  Exprs attendAll();
  Expr locate(Expr partials, Expr part, Expr query, Expr quad);
  void store(const Partial &partial, Expr partials, Expr part, Expr query,
             Expr quad);
  Partial merge(Expr partials, Expr count, Expr query, Expr quad);
  void forQuads(function_ref<void(Expr, Expr)> visit);
  void storeResult(const Partial &whole, Expr query, Expr quad);

  AttentionOp op;
  DeviceBuilder b;
  Type f32 = b.getF32Type(), element = result.getElementType();
  Expr keys = b.argument("keys"), thread = b.getThread(),
       lane = thread & (kWarpSize - 1), member = thread & (team - 1);
  /// This counts through the batch and the heads of keys.
  Expr pair = b.getBlock(Dimension::x) / chunks,
       chunk = b.getBlock(Dimension::x) - pair * chunks;
  Expr batch = pair / heads, head = pair - batch * heads;
  Expr minusInfinity = b.real(-std::numeric_limits<double>::infinity());
};

} // namespace

/// A lane past the row's end takes the last share again.
Expr AttentionKernel::loadShare(StringRef tensor, Expr row) {
  int64_t bytes = getBytes(element);
  Expr start = b.at(b.argument(tensor), row, b.integer(width * bytes));
  return b.loadAligned(b.at(start, member.min(b.integer(width / elements - 1)) *
                                       (elements * bytes)),
                       VectorType::get(elements, element),
                       DeviceBuilder::kVectorBytes);
}

/// What to add to the score.
Expr AttentionKernel::loadMask(int64_t query, Expr key) {
  if (!op.getMask())
    return b.real(0);
  std::array<int64_t, 4> sizes = {1, 1, 1, 1};
  llvm::copy(llvm::reverse(getShape(op.getMask())), sizes.rbegin());
  int64_t positions = result.getShape()[Rows];
  Expr own = getRow(b.integer(query)),
       row = batch.min(b.argument("mask_batch") + -1);
  if (sizes[Heads] != 1)
    row = row * sizes[Heads] + head * (rows / positions) + own / positions;
  if (sizes[Rows] != 1)
    row = row * sizes[Rows] + own - own / positions * positions;
  bool isTruth = op.getMask().getType().getElementType().isInteger();
  Type type = isTruth ? b.getI8Type() : element;
  Expr count = b.argument("mask_keys");
  Expr value =
      b.load(b.at(b.at(b.argument("mask"), row, count * getBytes(type)),
                  key.min(count + -1) * getBytes(type)),
             type);
  return isTruth ? b.select(value < 1, minusInfinity, b.real(0))
                 : value.convert(f32);
}

Expr AttentionKernel::isVisible(Expr tile) {
  Expr first = tile * tileKeys;
  if (!op.getMask())
    return first < keys;
  Expr greatest = b.loop(b.integer(0), b.integer(tileKeys), 1, {minusInfinity},
                         [&](Expr next, Exprs own) {
                           for (int64_t query = 0; query < queries; ++query)
                             own[0] = own[0].max(loadMask(query, first + next));
                           return own;
                         })[0];
  // A NaN in the mask must get through.
  return (first < keys) & b.emit<arith::CmpFOp>(arith::CmpFPredicate::UNE,
                                                greatest, minusInfinity);
}

/// What scores are taken relative to. It is finite even if no key has been
/// seen.
Expr AttentionKernel::getBase(Expr greatest) {
  return b.select(greatest < b.real(std::numeric_limits<float>::lowest()),
                  b.real(0), greatest);
}

/// `state` has the three parts of a `Partial` for each query.
Exprs AttentionKernel::attend(Expr tile, const Exprs &query, Exprs state) {
  Exprs positions, ownKeys, ownValues;
  for (int64_t number = 0; number < kKeysAtOnce; ++number) {
    positions.push_back(tile * tileKeys + lane / team +
                        number * (kWarpSize / team));
    Expr row = pair.convert(b.getI64Type()) * keys.convert(b.getI64Type()) +
               positions.back().min(keys + -1).convert(b.getI64Type());
    ownKeys.push_back(loadShare("key", row));
    Expr values = loadShare("value", row);
    ownValues.push_back(
        b.select(positions.back() < keys, values, values.like(0.0)));
  }
  for (int64_t number = 0; number < queries; ++number) {
    Expr &greatest = state[3 * number], &total = state[3 * number + 1],
         &values = state[3 * number + 2];
    Expr before = greatest;
    Exprs scores;
    for (auto [position, key] : llvm::zip(positions, ownKeys)) {
      Expr floats = key.convert(f32), score = b.real(0);
      for (int64_t next = 0; next < elements; ++next)
        score = b.fma(query[number][next], floats[next], score);
      if (team * elements != width)
        score = b.select(member < width / elements, score, b.real(0));
      for (int64_t distance = 1; distance < team; distance *= 2)
        score = score + b.exchange(score, distance);
      score = b.fma(score, b.real(op.findFixedScale().value_or(1)),
                    loadMask(number, position));
      scores.push_back(b.select(position < keys, score, minusInfinity));
      greatest = greatest.max(scores.back());
    }
    Expr base = getBase(greatest), factor = b.decay(before - base);
    total = total * factor;
    values = values * b.splat(factor, elements);
    for (auto [score, own] : llvm::zip(scores, ownValues)) {
      Expr weight = b.decay(score - base);
      total = total + weight;
      values = b.fma(b.splat(weight, elements), own.convert(f32), values);
    }
  }
  return state;
}

/// The warps of all splits take the tiles in turn, so they share the work
/// evenly however many keys the mask shows. Each lane looks at the mask of one
/// of its warp's next 32 tiles.
Exprs AttentionKernel::attendAll() {
  constexpr int64_t kWarps = kThreads / kWarpSize;
  Exprs query, state;
  for (int64_t number = 0; number < queries; ++number) {
    query.push_back(loadShare("query", pair * rows + getRow(b.integer(number)))
                        .convert(f32));
    state.append({minusInfinity, b.real(0), query.back().like(0.0)});
  }
  Expr warps = b.getNumBlocks(Dimension::y) * kWarps,
       warp = b.getBlock(Dimension::y) * kWarps + thread / kWarpSize;
  Expr turns = (keys.ceilDiv(tileKeys) + warps + -1) / warps;
  return b.loop(
      b.integer(0), turns, kWarpSize, state,
      [&](Expr first, const Exprs &state) {
        Expr visible = b.ballot(isVisible((first + lane) * warps + warp));
        return b.loop(
            first, turns.min(first + kWarpSize), 1, state,
            [&](Expr turn, const Exprs &state) {
              return b.branch(
                  (visible.shiftDown(turn - first) & 1) < 1,
                  [&] { return state; },
                  [&] { return attend(turn * warps + warp, query, state); });
            });
      });
}

Expr AttentionKernel::locate(Expr partials, Expr part, Expr query, Expr quad) {
  return b.at(partials,
              ((part * queries + query) * (width / kQuad + 1) + quad) *
                  kQuadBytes);
}

void AttentionKernel::store(const Partial &partial, Expr partials, Expr part,
                            Expr query, Expr quad) {
  b.store(partial.values, locate(partials, part, query, quad));
  b.when(quad < 1, [&] {
    b.store(b.join({partial.greatest, partial.total}),
            locate(partials, part, query, b.integer(width / kQuad)));
  });
}

Partial AttentionKernel::merge(Expr partials, Expr count, Expr query,
                               Expr quad) {
  Exprs none = {minusInfinity, b.real(0),
                b.constant(VectorType::get(kQuad, f32), 0)};
  Exprs all = b.loop(
      b.integer(0), count, 1, none, [&](Expr part, const Exprs &earlier) {
        Expr numbers = b.load(
            locate(partials, part, query, b.integer(width / kQuad)), f32, 2);
        Expr values = b.load(locate(partials, part, query, quad), f32, kQuad);
        Expr greatest = earlier[0].max(numbers[0]), base = getBase(greatest);
        Expr old = b.decay(earlier[0] - base), own = b.decay(numbers[0] - base);
        return Exprs{greatest, b.fma(numbers[1], own, earlier[1] * old),
                     b.fma(values, b.splat(own, kQuad),
                           earlier[2] * b.splat(old, kQuad))};
      });
  return {all[0], all[1], all[2]};
}

void AttentionKernel::forQuads(function_ref<void(Expr, Expr)> visit) {
  int64_t quads = width / kQuad;
  b.loop(thread, b.integer(queries * quads), kThreads, [&](Expr number) {
    visit(number / quads, number - number / quads * quads);
  });
}

void AttentionKernel::storeResult(const Partial &whole, Expr query, Expr quad) {
  int64_t positions = result.getShape()[Rows], bytes = getBytes(element);
  SmallVector<int64_t> strides = result.computeStrides();
  Expr row = chunk * queries + query,
       ownHead = head * (rows / positions) + row / positions;
  Expr offset = ownHead * strides[Heads] + quad * kQuad;
  if (positions > 1)
    offset = offset + (row - row / positions * positions) * strides[Rows];
  // Any key that is seen gives a total of at least 1.
  Expr factor =
      b.select(whole.total < b.real(0.5), b.real(0), b.real(1) / whole.total);
  b.when(row < rows, [&] {
    b.store((whole.values * b.splat(factor, kQuad)).convert(element),
            b.at(b.at(b.argument("output"), batch,
                      b.integer(heads * rows * width * bytes)),
                 offset * bytes));
  });
}

void AttentionKernel::generate(int capability) {
  if (capability >= kFirstToOverlap)
    b.followEarlierKernels();
  int64_t teams = kThreads / team,
          partBytes = queries * (width / kQuad + 1) * kQuadBytes;
  Expr shared = b.allocateShared(teams * partBytes);
  Exprs state = attendAll();
  b.when(member < width / elements, [&] {
    for (int64_t number = 0; number < queries; ++number)
      for (int64_t first = 0; first < elements; first += kQuad) {
        Expr values = state[3 * number + 2];
        store({state[3 * number], state[3 * number + 1],
               values.shuffle(
                   values, llvm::to_vector(llvm::seq(first, first + kQuad)))},
              shared, thread / team, b.integer(number),
              member * (elements / kQuad) + first / kQuad);
      }
  });
  b.synchronize();

  Expr splits = b.getNumBlocks(Dimension::y);
  Expr partials = b.at(b.argument("partials"), b.getBlock(Dimension::x),
                       splits * partBytes);
  forQuads([&](Expr query, Expr quad) {
    Partial own = merge(shared, b.integer(teams), query, quad);
    b.when(splits < 2, [&] { storeResult(own, query, quad); });
    b.when(b.integer(1) < splits, [&] {
      store(own, partials, b.getBlock(Dimension::y), query, quad);
    });
  });
  b.when(b.integer(1) < splits, [&] {
    Expr counter = b.at(b.argument("counters"), b.getBlock(Dimension::x) * 4);
    b.when(b.isLastToArrive(counter, splits, shared), [&] {
      forQuads([&](Expr query, Expr quad) {
        storeResult(merge(partials, splits, query, quad), query, quad);
      });
    });
  });
}

void launchAttention(Callee &callee, AttentionOp op, IRMapping &values) {
  constexpr int64_t kMaxSplits = 32, kMinKeys = 64;
  TorchBuilder &b = callee.b;
  Shape shape(op);
  auto get = [&](Value tensor) { return values.lookupOrNull(tensor); };
  auto getSize = [&](Value tensor, int64_t dim) {
    return materializeSize(b, getShape(tensor)[dim], tensor, dim);
  };
  Value query = get(op.getQuery()), keys = get(op.getKeys()),
        mask = get(op.getMask());
  auto getMaskSize = [&](int64_t dim) {
    int64_t own =
        mask ? dim + std::ssize(getShape(mask)) - shape.result.getRank() : -1;
    return own < 0 ? callee.constant(1) : getSize(mask, own);
  };

  // Two blocks for each multiprocessor, if there are the keys for that.
  Value blocks = callee.compute<arith::MulIOp>(
      getSize(query, Batch), callee.size(shape.heads * shape.chunks));
  Value splits = callee.compute<arith::FloorDivSIOp>(
      callee.size(2 * countMultiprocessors(callee.target.capability)),
      callee.compute<arith::MaxSIOp>(blocks, callee.size(1)));
  splits = callee.compute<arith::MinSIOp>(
      splits, callee.divideUp(getSize(keys, Rows), kMinKeys));
  splits = callee.compute<arith::MaxSIOp>(
      callee.compute<arith::MinSIOp>(splits, callee.size(kMaxSplits)),
      callee.size(1));
  Value partials = AllocOp::create(
      b,
      shape.result.getDense(
          {ShapedType::kDynamic, shape.queries, shape.width + kQuad},
          b.getF32Type()),
      callee.compute<arith::MulIOp>(blocks, splits));
  Allocation result = allocate(
      b, shape.result, [&](int64_t dim) { return getSize(query, dim); });

  std::string description;
  llvm::raw_string_ostream stream(description);
  llvm::interleaveComma(op->getOperandTypes(), stream);
  stream << shape.result << b.getF64FloatAttr(op.findFixedScale().value_or(1));
  callee.launch(callee.target.nameKernel("attend_", description),
                [&](StringRef name) {
                  AttentionKernel(callee.target.kernels, name, op)
                      .generate(callee.target.capability);
                },
                {{blocks, splits},
                 {getSize(keys, Rows), getMaskSize(Batch), getMaskSize(Width)},
                 {query, keys, get(op.getValues()), mask ? mask : query},
                 {partials, result.storage},
                 /*counts=*/true});
  values.map(op.getResult(), result.view);
}

} // namespace husk::cuda
