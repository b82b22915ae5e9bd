// The arguments of the kernels for attention, and how they are read.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "AttentionOperands.h"
#include "Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;
using namespace husk;

static constexpr std::array<StringRef, 5> kTensors = {"query", "keys", "values",
                                                      "mask", "output"};
static constexpr std::array<StringRef, 15> kStrides = {
    "query_batch", "query_head",   "query_row",    "keys_batch",  "keys_head",
    "keys_row",    "values_batch", "values_head",  "values_row",  "mask_batch",
    "mask_head",   "mask_row",     "output_batch", "output_head", "output_row"};

static SmallVector<StringRef> listScalars() {
  SmallVector<StringRef> names = {"heads",    "group",     "queries",
                                  "num_keys", "num_slots", "mask_width",
                                  "causal",   "factor"};
  llvm::append_range(names, kStrides);
  return names;
}

static SmallVector<KernelBuilder::Buffer>
listBuffers(const AttentionSpec &spec) {
  Builder b(spec.element.getContext());
  Type stored = KernelBuilder::getStorageType(spec.element),
       cached = spec.hasScales ? b.getI8Type() : stored;
  return {{"query", stored},
          {"keys", cached},
          {"values", cached},
          {"mask", spec.hasTruths ? b.getI8Type() : stored},
          {"key_scales", b.getF32Type()},
          {"value_scales", b.getF32Type()},
          {"slots", b.getI64Type()},
          {"output", stored}};
}

AttentionOperands::AttentionOperands(ModuleOp module, StringRef name,
                                     const AttentionSpec &spec)
    : spec(spec), b(module, name, spec.unit, listScalars(), listBuffers(spec)),
      factor(b.splat(
          b.argument("factor").convert(b.getI32Type()).bitcast(b.getF32Type()),
          lanes)) {}

Expr AttentionOperands::getStride(Tensor tensor, int64_t dim) {
  return b.argument(kStrides[3 * static_cast<int64_t>(tensor) + dim]);
}

void AttentionOperands::enterHead(Expr number) {
  slot = batch = number / b.argument("heads");
  head = number - batch * b.argument("heads");
  if (spec.hasSlots)
    slot = b.load(b.argument("slots"), batch)
               .convert(b.getIndexType())
               .max(b.index(0))
               .min(b.argument("num_slots") + -1);
}

Expr AttentionOperands::locate(Tensor tensor, Expr row) {
  if (tensor == Keys || tensor == Values)
    return slot * getStride(tensor, 0) + head * getStride(tensor, 1) +
           row * getStride(tensor, 2);
  Expr query = getQuery(row);
  return batch * getStride(tensor, 0) +
         ((head - query) * group + row) * getStride(tensor, 1) +
         query * getStride(tensor, 2);
}

Expr AttentionOperands::load(Tensor tensor, Expr position) {
  Expr stored = b.load(b.argument(kTensors[tensor]), position, lanes);
  return spec.hasScales && tensor != Query ? stored.convert(b.getF32Type())
                                           : b.widen(stored, spec.element);
}

Expr AttentionOperands::loadScales(Tensor tensor, Expr first) {
  if (!spec.hasScales)
    return {};
  return b.load(b.argument(tensor == Keys ? "key_scales" : "value_scales"),
                (slot * b.argument("heads") + head) * numKeys + first, lanes,
                numKeys - first);
}

Expr AttentionOperands::loadMask(Expr row, Expr start, Expr first) {
  Expr maskWidth = b.argument("mask_width");
  auto read = [&](Expr position, Expr valid) {
    Expr stored = b.load(b.argument("mask"), position, lanes, valid);
    return spec.hasTruths
               ? b.select(stored.like(0.0) < stored, floats(0), floats(kHidden))
               : b.widen(stored, spec.element);
  };
  Expr addend = b.branch(
      maskWidth < 2,
      [&] { return Exprs{b.splat(read(start, maskWidth)[0], lanes)}; },
      [&] { return Exprs{read(start + first, maskWidth - first)}; })[0];
  Expr end = b.select(b.argument("causal") < 1, numKeys,
                      numKeys.min(getQuery(row) + 1));
  return b.select(b.mask(lanes, end - first), addend, floats(kHidden));
}

Exprs AttentionOperands::forMasks(Expr firstRow, Expr endRow,
                                  const Exprs &initial,
                                  function_ref<Exprs(Expr, Exprs)> visit) {
  Expr step = b.select(getStride(Mask, 1) < 1, group, b.index(1));
  return b.loop(firstRow / step, (endRow + -1) / step + 1, 1, initial,
                [&](Expr number, Exprs carried) {
                  return visit(number * step, std::move(carried));
                });
}

Expr AttentionOperands::countVisible(Expr firstRow, Expr endRow) {
  // From the end, in strides of several registers, since most of a cache may be
  // empty.
  constexpr int64_t kRegisters = 4;
  Expr zero = b.index(0), hidden = floats(kHidden).bitcast(b.getI32Type());
  return forMasks(firstRow, endRow, {zero},
                  [&](Expr row, const Exprs &known) {
                    Expr start = locate(Mask, row),
                         count = numKeys.ceilDiv(kRegisters * lanes) *
                                 (kRegisters * lanes);
                    return Exprs{b.descend(
                        count, known[0], kRegisters * lanes, [&](Expr first) {
                          Expr any = hidden.like(0.0);
                          for (int64_t next = 0; next < kRegisters; ++next)
                            any = any |
                                  (loadMask(row, start, first + next * lanes)
                                       .bitcast(b.getI32Type()) ^
                                   hidden);
                          return hasAnyBit(b, any);
                        })};
                  })[0]
      .min(numKeys);
}

void AttentionOperands::prefetch(Tensor tensor, Expr position) {
  memref::PrefetchOp::create(b, b.argument(kTensors[tensor]),
                             ValueRange{position}, /*isWrite=*/false,
                             /*localityHint=*/3, /*isDataCache=*/true);
}

void AttentionOperands::store(Expr floats, Expr position) {
  b.store(b.narrow(floats, spec.element), b.argument("output"), position);
}
