// Gives the generator of a weight's elements the CPU's vectors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "ElementReader.h"
#include "Kernels.h"

#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/Dominance.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/CSE.h"

using namespace mlir;
using namespace husk;

static SmallVector<KernelBuilder::Buffer>
listBuffers(const DecodingSpec &spec, ArrayRef<KernelBuilder::Buffer> inputs,
            ArrayRef<std::string> names) {
  Builder types(spec.op);
  SmallVector<KernelBuilder::Buffer> buffers(inputs);
  for (StringRef name : names)
    buffers.push_back({name, types.getI8Type()});
  buffers.append(
      {{"output", KernelBuilder::getStorageType(spec.getActivation())},
       {"fault", types.getI64Type()}});
  return buffers;
}

ElementReader::ElementReader(ModuleOp module, StringRef name,
                             const DecodingSpec &spec,
                             ArrayRef<StringRef> scalars,
                             ArrayRef<KernelBuilder::Buffer> inputs)
    : spec(spec),
      names(llvm::map_to_vector(
          llvm::seq(DecodeOp(spec.op).getTensors().size()),
          [](size_t number) { return "tensor" + std::to_string(number); })),
      b(module, name, spec.unit, scalars, listBuffers(spec, inputs, names),
        bool(DecodeOp(spec.op).getEnds())) {}

Exprs ElementReader::readChunk(Expr first, Expr other) {
  prefetched.clear();
  if (Expr &row = spec.sweep.axis ? other : first; matrix)
    row = row + matrix * spec.getSize(0);
  return generateChunk(b, spec.op, *this, spec.sweep,
                       first.convert(b.getI32Type()),
                       other.convert(b.getI32Type()));
}

Expr ElementReader::view(unsigned tensor, Type element) {
  return b.view(b.argument(names[tensor]), b.index(0),
                b.index(DecodeOp::kMaxElements), element);
}

Expr ElementReader::load(unsigned tensor, Type element, Expr start,
                         int64_t count, int64_t) {
  Expr elements = view(tensor, element),
       first = b.emit<arith::IndexCastUIOp>(b.getIndexType(), start);
  // Whole registers of narrow codes are a stream from memory.
  int64_t bytes = element.getIntOrFloatBitWidth() / 8;
  if (spec.sweep.axis == 1 && bytes < 4 &&
      count * bytes >= 4 * spec.unit.lanes && prefetched.insert(tensor).second)
    memref::PrefetchOp::create(
        b, elements, ValueRange{first + kPrefetchDistance / bytes},
        /*isWrite=*/false, /*localityHint=*/3, /*isDataCache=*/true);
  return b.load(elements, first, count);
}

/// The words of `table`, which are a few registers, that `positions` number.
Expr ElementReader::lookUp(Expr table, Expr positions) {
  int64_t lanes = spec.unit.lanes,
          count = cast<VectorType>(table.getType()).getNumElements();
  Expr found;
  for (int64_t first = 0; first < count; first += lanes) {
    Expr part = table.shuffle(
        table, llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) {
          return std::min(first + lane, count - 1);
        }));
    part = b.callIntrinsic(spec.unit.wordLookup, positions.getType(),
                           {part, positions});
    found = found ? b.select(positions < first, found, part) : part;
  }
  return found;
}

Expr ElementReader::gather(unsigned tensor, Type element, Expr start,
                           Expr offsets, int64_t end) {
  constexpr int64_t kMaxRegisters = 4;
  Type i32 = b.getI32Type();
  int64_t bits = element.getIntOrFloatBitWidth(),
          lanes = cast<VectorType>(offsets.getType()).getNumElements();
  if (bits <= 32 && end && end <= kMaxRegisters * lanes &&
      lanes == spec.unit.lanes && !spec.unit.wordLookup.empty()) {
    Type own = b.getIntegerType(bits);
    return lookUp(load(tensor, own, start, end, 1).convert(i32), offsets)
        .convert(own)
        .bitcast(element);
  }
  // There is no instruction for narrower elements, so this takes their words.
  int64_t count = std::max<int64_t>(32 / bits, 1);
  if (count == 1 || getMemorySize(cast<husk::TensorType>(
                        DecodeOp(spec.op).getTensors()[tensor].getType())) %
                        count)
    return b.gather(view(tensor, element), start.convert(b.getIndexType()),
                    offsets);
  offsets = offsets + b.splat(start, lanes);
  return b
      .gather(view(tensor, i32), b.index(0), offsets >> llvm::Log2_64(count))
      .shiftDown((offsets & (count - 1)) * bits)
      .convert(element);
}

void ElementReader::refuseIf(Expr truths) {
  b.when(b.emit<vector::ReductionOp>(vector::CombiningKind::OR, truths), [&] {
    b.store(b.constant(b.getI64Type(), 1), b.argument("fault"), b.index(0));
  });
}

/// About the instructions that `op` becomes.
static int64_t estimateWork(Operation *op, int64_t lanes) {
  if (op->getNumResults() != 1 || op->hasTrait<OpTrait::ConstantLike>() ||
      isa<vector::BitCastOp, arith::IndexCastUIOp, arith::TruncIOp>(op))
    return 0;
  auto type = dyn_cast<VectorType>(op->getResult(0).getType());
  if (!type || type.getNumElements() == 1)
    return 1;
  if (isa<vector::GatherOp, arith::DivUIOp, arith::RemUIOp>(op))
    return 6 * type.getNumElements();
  int64_t bits = type.getNumElements() * type.getElementTypeBitWidth();
  // What fills only a part of a register must be spread over its lanes. A
  // register of scalars is little work beside a register of lanes.
  if (isa<vector::LoadOp>(op) && type.getNumElements() >= lanes &&
      bits < 32 * lanes)
    return 16;
  return isa<vector::LoadOp, vector::ShuffleOp>(op)
             ? 4 * ceilDiv(bits, 32 * lanes)
             : 2;
}

/// For each element.
static double estimateWork(const DecodingSpec &spec) {
  DecodeOp op = spec.op;
  OwningOpRef<ModuleOp> module = ModuleOp::create(op.getLoc());
  ElementReader reader(*module, "trial", spec, {}, {});
  KernelBuilder &b = reader.b;
  for (Expr floats : reader.readChunk(b.argument("first"), b.argument("end")))
    b.store(b.narrow(floats, spec.getActivation()), b.argument("output"),
            b.index(0));
  IRRewriter rewriter(op.getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, *module);
  int64_t work = 0;
  module->walk(
      [&](Operation *inner) { work += estimateWork(inner, spec.unit.lanes); });
  return static_cast<double>(work) / static_cast<double>(spec.sweep.getChunk());
}

DecodingSpec DecodingSpec::choose(DecodeOp op, const VectorUnit &unit) {
  // A later sweep has more code, or reads memory in a worse order.
  constexpr double kMinGain = 1.1;
  // Unrolling a large body gains little, and takes long to compile.
  constexpr size_t kMaxUnrolled = 1024;
  int64_t lanes = unit.lanes;
  SmallVector<Sweep> sweeps = {
      {1, lanes, 1, lanes, op.getSize(1) % lanes != 0}};
  for (unsigned axis : {1, 0}) {
    for (auto [stride, pieces] :
         {std::pair(1, 1), {1, 2}, {1, 4}, {2, 1}, {4, 1}, {8, 1}}) {
      Sweep sweep{axis, lanes, stride, lanes / pieces};
      if (op.getSize(axis) % sweep.getChunk() == 0 && sweep.width >= 4 &&
          (axis == 0 || stride * pieces > 1) &&
          (axis == 1 || sweep.getChunk() <= TransposedTiling::kTaskColumns) &&
          (!op.isLookup() || (axis == 1 && stride == 1)) &&
          (stride * pieces - 1) * op.getBody().front().getOperations().size() <=
              kMaxUnrolled)
        sweeps.push_back(sweep);
    }
  }
  DecodingSpec best{op, unit, sweeps.front()};
  double least = estimateWork(best);
  for (const Sweep &sweep : llvm::drop_begin(sweeps)) {
    DecodingSpec spec{op, unit, sweep};
    if (double work = estimateWork(spec); work * kMinGain < least) {
      best = spec;
      least = work;
    }
  }
  return best;
}
