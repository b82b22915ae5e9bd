// The kernel for a group of maps and of writes of rows.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "MapKernel.h"
#include "Common/MapGenerator.h"
#include "husk/Support/PackedLayout.h"
#include "llvm/Support/FormatVariadic.h"

#include <numeric>

using namespace mlir;
using gpu::Dimension;

namespace husk::cuda {

static constexpr int64_t kThreads = DeviceBuilder::kThreads,
                         kWarpSize = DeviceBuilder::kWarpSize;
/// A thread loads so many pieces of so many elements before it stores any.
static constexpr int64_t kPieces = 4, kLanes = 8;

int64_t planTeam(ArrayRef<Stage> stages) {
  int64_t width = 1;
  bool isSeparable = stages.size() == 1;
  for (const Stage &stage : stages) {
    MapOp map = stage.map;
    isSeparable &= !map || !map.hasReduction();
    width = std::max(width, getWidth(stage.output.view));
    for (const Access &input : stage.inputs)
      width = std::max(width, getWidth(input.view));
  }
  int64_t pieces = ceilDiv(width, kLanes);
  if (pieces <= 2 * kWarpSize)
    return std::min<int64_t>(kWarpSize,
                             static_cast<int64_t>(llvm::PowerOf2Ceil(pieces)));
  return kThreads * (isSeparable ? ceilDiv(pieces, kThreads * kPieces) : 1);
}

static std::string nameBuffer(size_t buffer) {
  return llvm::formatv("tensor{0}", buffer);
}
static std::string nameSize(size_t buffer, size_t dim) {
  return llvm::formatv("tensor{0}_size{1}", buffer, dim);
}

namespace {

/// Where a row starts, and a number of bytes of which that is a multiple.
struct Row {
  Expr start;
  Type element;
  int64_t alignment;
};

/// One thread's share of one row of a strand.
class TeamTarget final : public MapTarget {
public:
  TeamTarget(DeviceBuilder &b, const Strand &strand);
  /// Does nothing for a team that is past the last row.
  void generate();

  int64_t getLanes() const override { return kLanes; }
  Piece getFirstElement() override { return {0, b.integer(0), 1}; }
  Exprs forPieces(int64_t first, int64_t end, Exprs carried,
                  Visitor visit) override;
  Expr load(unsigned input, Piece piece) override;
  void store(Expr values, Piece piece) override {
    stores.emplace_back(values, piece);
  }
  Expr reduceLanes(Reduction kind, Expr floats) override;
  Expr widen(Expr stored, Type) override {
    return stored.convert(b.getF32Type());
  }
  Expr narrow(Expr floats, Type type) override { return floats.convert(type); }

private:
  Expr getSize(const Access &access, int64_t dim);
  Exprs getSizes(const Stage &stage);
  Row locate(const Access &access, const Exprs &indices);
  std::pair<Expr, int64_t> locate(const Row &own, Piece piece);
  void generate(const Stage &stage);

  DeviceBuilder &b;
  const Strand &strand;
  int64_t team = strand.team, reductions = 0;
  /// The thread's number within its team, and the team's lanes within the warp.
  Expr row, member, lanes;
  SmallVector<Row> inputs;
  Row output;
  /// A load can't move above a store, so these wait.
  SmallVector<std::pair<Expr, Piece>> stores;
};

} // namespace

TeamTarget::TeamTarget(DeviceBuilder &b, const Strand &strand)
    : b(b), strand(strand) {
  Expr thread = b.getThread(), block = b.getBlock(Dimension::x);
  if (team < kThreads) {
    row = block * (kThreads / team) + thread / team;
    member = thread & (team - 1);
  } else {
    row = block / (team / kThreads);
    member = (block - row * (team / kThreads)) * kThreads + thread;
  }
  lanes = team >= kWarpSize
              ? b.integer(-1)
              : b.emit<arith::ShLIOp>(Value(b.integer((1 << team) - 1)),
                                      Value(thread & (kWarpSize - team)));
}

Expr TeamTarget::getSize(const Access &access, int64_t dim) {
  int64_t size = access.view.getShape()[dim];
  if (ShapedType::isStatic(size))
    return b.integer(size);
  return b.argument(nameSize(access.buffer, llvm::find(access.order, dim) -
                                                access.order.begin()));
}

Exprs TeamTarget::getSizes(const Stage &stage) {
  const Access &domain = stage.getDomain();
  return llvm::map_to_vector(
      llvm::seq(std::max<int64_t>(domain.view.getRank() - 1, 0)),
      [&](int64_t dim) { return getSize(domain, dim); });
}

Row TeamTarget::locate(const Access &access, const Exprs &indices) {
  ArrayRef<int64_t> shape = access.view.getShape();
  Type element = access.view.getElementType();
  element = isCodeType(element) ? b.getI8Type() : element;
  int64_t bytes = getBytes(element),
          skipped = std::ssize(indices) + 1 - std::ssize(shape);
  Row own{b.argument(nameBuffer(access.buffer)), element,
          DeviceBuilder::kVectorBytes};
  auto advance = [&](Expr count, int64_t elements) {
    own.start = b.at(own.start, count,
                     b.emit<arith::ConstantIntOp>(elements * bytes, 64));
    own.alignment = std::gcd(own.alignment, elements * bytes);
  };
  if (access.offset >= 0) {
    advance(b.integer(1), access.offset);
    for (auto [dim, stride] : llvm::enumerate(access.view.computeStrides()))
      if (dim + 1 < shape.size() && shape[dim] != 1)
        advance(indices[skipped + dim], stride);
    return own;
  }
  Expr number;
  for (int64_t dim : access.order) {
    if (dim + 1 == std::ssize(shape) || shape[dim] == 1)
      continue;
    Expr size = getSize(access, dim), index = indices[skipped + dim];
    if (ShapedType::isDynamic(shape[dim])) // It may be 1, and so be broadcast.
      index = index.min(size + -1);
    number = number ? number * size + index : index;
  }
  if (number)
    advance(number, getWidth(access.view));
  return own;
}

std::pair<Expr, int64_t> TeamTarget::locate(const Row &own, Piece piece) {
  int64_t bytes = getBytes(own.element);
  return {b.at(own.start, piece.step + piece.first, b.integer(bytes)),
          std::gcd(own.alignment, bytes * std::gcd(piece.first, piece.lanes))};
}

Expr TeamTarget::load(unsigned input, Piece piece) {
  auto [pointer, alignment] = locate(inputs[input], piece);
  return b.loadAligned(
      pointer, VectorType::get(piece.lanes, inputs[input].element), alignment);
}

Exprs TeamTarget::forPieces(int64_t first, int64_t end, Exprs carried,
                            Visitor visit) {
  int64_t width = std::gcd(end - first, kLanes), round = team * width;
  auto visitRounds = [&](Expr start, int64_t count, Exprs values) {
    for (int64_t number = 0; number < count; ++number)
      values = visit({first, start + member * width + number * round, width},
                     std::move(values));
    for (auto [stored, piece] : std::exchange(stores, {})) {
      auto [pointer, alignment] = locate(output, piece);
      b.storeAligned(stored, pointer, alignment);
    }
    return values;
  };
  int64_t rounds = (end - first) / round, looped = rounds / kPieces * kPieces;
  if (looped)
    carried = b.loop(b.integer(0), b.integer(looped * round), kPieces * round,
                     carried, [&](Expr start, Exprs values) {
                       return visitRounds(start, kPieces, std::move(values));
                     });
  carried = visitRounds(b.integer(looped * round), rounds - looped, carried);
  if (int64_t rest = (end - first) % round)
    carried = b.branch(
        member < rest / width,
        [&] { return visitRounds(b.integer(rounds * round), 1, carried); },
        [&] { return carried; });
  return carried;
}

Expr TeamTarget::reduceLanes(Reduction kind, Expr floats) {
  auto combine = [&](Expr lhs, Expr rhs) {
    return kind == Reduction::Sum ? lhs + rhs : lhs.max(rhs);
  };
  auto combineAll = [&](Expr vector, int64_t count) {
    Expr all = vector[0];
    for (int64_t lane = 1; lane < count; ++lane)
      all = combine(all, vector[lane]);
    return all;
  };
  Expr result = combineAll(floats, kLanes);
  for (int64_t distance = 1; distance < std::min(team, kWarpSize);
       distance *= 2)
    result = combine(result, b.exchange(result, distance, lanes));
  if (team > kWarpSize) {
    // Each reduction has words of its own, which saves a second barrier.
    constexpr int64_t kWarps = kThreads / kWarpSize, kBytes = 4 * kWarps;
    Expr shared = b.allocateShared(kBytes * ++reductions);
    Expr words = b.at(shared, kBytes * (reductions - 1));
    b.when((member & (kWarpSize - 1)) < 1,
           [&] { b.store(result, b.at(words, member / kWarpSize * 4)); });
    b.synchronize();
    result = combineAll(b.load(words, b.getF32Type(), kWarps), kWarps);
  }
  return b.splat(result, 1);
}

void TeamTarget::generate(const Stage &stage) {
  Exprs indices = getSizes(stage);
  Expr rest = row;
  for (Expr &index : llvm::reverse(indices)) {
    Expr outer = rest / index;
    index = std::exchange(rest, outer) - outer * index;
  }
  inputs = llvm::map_to_vector(stage.inputs, [&](const Access &input) {
    return locate(input, indices);
  });
  if (stage.map) {
    output = locate(stage.output, indices);
    return generateMapRow(b, stage.map, *this);
  }
  Expr index = b.load(b.at(b.argument(nameBuffer(stage.indices)),
                           indices[stage.dim], b.integer(8)),
                      b.getI64Type());
  b.trapUnless(
      (index.like(-1.0) < index) &
      (index < getSize(stage.output, stage.dim).convert(b.getI64Type())));
  indices[stage.dim] = index.convert(b.getI32Type());
  output = locate(stage.output, indices);
  forPieces(0, getWidth(stage.output.view), {},
            [&](Piece piece, const Exprs &) {
              store(load(0, piece), piece);
              return Exprs();
            });
}

void TeamTarget::generate() {
  DenseSet<size_t> unseen;
  for (const Stage &stage : strand.stages) {
    if (llvm::any_of(stage.inputs, [&](const Access &input) {
          return unseen.contains(input.buffer);
        })) {
      team > kWarpSize ? b.synchronize() : b.synchronizeLanes(b.integer(-1));
      unseen.clear();
    }
    Expr rows = b.integer(1);
    for (Expr size : getSizes(stage))
      rows = rows * size;
    b.when(row < rows, [&] { generate(stage); });
    unseen.insert(stage.output.buffer);
  }
}

void generateMapKernel(gpu::GPUModuleOp module, StringRef name,
                       const RowsSpec &spec) {
  SmallVector<std::string> scalars, buffers;
  for (auto [number, type] : llvm::enumerate(spec.buffers)) {
    buffers.push_back(nameBuffer(number));
    for (auto [dim, size] : llvm::enumerate(type.getShape()))
      if (ShapedType::isDynamic(size))
        scalars.push_back(nameSize(number, dim));
  }
  DeviceBuilder b(module, name, scalars, buffers);
  if (spec.capability >= kFirstToOverlap)
    b.followEarlierKernels();
  Expr chosen = b.getBlock(Dimension::y);
  for (auto [number, strand] : llvm::enumerate(spec.strands)) {
    Expr isOwn = b.emit<arith::CmpIOp>(arith::CmpIPredicate::eq, chosen,
                                       b.integer(static_cast<int64_t>(number)));
    b.when(isOwn, [&] { TeamTarget(b, strand).generate(); });
  }
}

} // namespace husk::cuda
