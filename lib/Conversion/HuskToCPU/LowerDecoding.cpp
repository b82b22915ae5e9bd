// Lowers husk.decode to launches of its kernels.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "ElementReader.h"
#include "Kernels.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;
using namespace husk;

/// Up to so many rows, decoding for each takes less time than a tile. So it
/// does if the rows are no more than the matrices that they are routed to.
static constexpr int64_t kMaxSingleRows = 2;
/// The least elements that are worth waking another thread for.
static constexpr int64_t kGrain = 16384;

namespace {

class Lowering {
public:
  Lowering(DecodeOp op, ModuleOp kernels, const DecodingSpec &spec,
           size_t number)
      : op(op), b(op.getLoc(), op), kernels(kernels), spec(spec),
        stem("decode" + std::to_string(number)) {}

  void lower();

private:
  using Generator = void (*)(ModuleOp, StringRef, const DecodingSpec &);
  SymbolRefAttr getKernel(StringRef suffix, Generator generate) {
    return husk::getKernel(kernels, stem + suffix, [&](StringRef name) {
      generate(kernels, name, spec);
    });
  }
  Value constant(int64_t value) {
    return arith::ConstantIntOp::create(b, value, 64);
  }
  /// `work` is the elements of the weight that a task has.
  void launch(StringRef suffix, Generator generate, Value tasks, int64_t work,
              ValueRange scalars, Value input);
  void multiplyRows(Value rows);
  void multiplyTiles(Value rows);

  DecodeOp op;
  TorchBuilder b;
  ModuleOp kernels;
  const DecodingSpec &spec;
  std::string stem;
  SmallVector<Value> tensors;
  Value result, fault;
};

} // namespace

void Lowering::launch(StringRef suffix, Generator generate, Value tasks,
                      int64_t work, ValueRange scalars, Value input) {
  SmallVector<Value> inputs = {input};
  llvm::append_range(inputs, tensors);
  SymbolRefAttr kernel = getKernel(suffix, generate);
  launchGroups(b, kernel, op.getEnds(), tasks, constant(ceilDiv(kGrain, work)),
               scalars, inputs, {result, fault});
  reportKernel(op, kernel.getLeafReference());
}

void Lowering::multiplyRows(Value rows) {
  int64_t chunk = spec.sweep.getChunk(), outputs = spec.sweep.axis ? 1 : chunk;
  Value floats = AllocOp::create(
      b, husk::TensorType::get(ShapedType::kDynamic, b.getF32Type()),
      b.createOrFold<arith::MulIOp>(
          rows, constant(ceilDiv(op.getSize(1), chunk) * chunk)));
  LaunchOp::create(b, getKernel("_input", generateSweptInputKernel), rows,
                   constant(kMaxSingleRows), ValueRange(), op.getInput(),
                   floats);
  Value tasks = b.createOrFold<arith::MulIOp>(
      b.createOrFold<arith::MinSIOp>(rows, constant(op.getNumMatrices())),
      constant(op.getSize(0) / outputs));
  launch("_row", generateDecodingRowKernel, tasks, outputs * op.getSize(1),
         rows, floats);
}

void Lowering::multiplyTiles(Value rows) {
  constexpr int64_t kOutputs = TransposedTiling::kTaskColumns;
  auto [tiles, tasksDown] = launchTiling(b, kernels, spec.unit, op.getInput(),
                                         op.getEnds(), rows, op.getSize(1));
  Value tasks = b.createOrFold<arith::MulIOp>(
      tasksDown, constant(ceilDiv(op.getSize(0), kOutputs)));
  launch("_tiles", generateDecodingTileKernel, tasks, kOutputs * op.getSize(1),
         rows, tiles);
}

void Lowering::lower() {
  SmallVector<Value> sizes = WeightUse{op, nullptr}.getLeadingSizes(b);
  Value rows = multiplySizes(b, sizes);
  result =
      allocate(b, op.getType(), [&](int64_t dim) { return sizes[dim]; }).view;
  for (Value tensor : op.getTensors())
    tensors.push_back(getMemory(b, cast<TensorValue>(tensor)));
  auto flag = husk::TensorType::get(1, b.getI64Type());
  bool mayFail = !op.getBody().getOps<PositionOp>().empty();
  fault = AllocOp::create(b, flag, ValueRange());
  if (mayFail)
    b.write(aten::ZeroOut, {fault});

  if (op.isLookup()) {
    launch("_lookup", generateDecodingLookupKernel, rows, op.getSize(1), {},
           op.getInput());
  } else {
    // One of the two has no rows, and so no tasks.
    Value isFew = b.createOrFold<arith::CmpIOp>(
        arith::CmpIPredicate::sle, rows,
        constant(std::max(kMaxSingleRows, op.getNumMatrices())));
    Value few = b.createOrFold<arith::SelectOp>(isFew, rows, constant(0));
    if (!matchPattern(isFew, m_One()))
      multiplyTiles(b.createOrFold<arith::SubIOp>(rows, few));
    if (!matchPattern(isFew, m_Zero()))
      multiplyRows(few);
  }
  // PyTorch raises its own error for an index that is out of range.
  if (mayFail)
    b.call(aten::IndexSelect, {fault, b.getI64IntegerAttr(0), fault}, flag)
        .getDefiningOp<TorchOp>()
        .setOrdered(true);
  op.replaceAllUsesWith(result);
}

void husk::lowerDecodings(ArrayRef<DecodeOp> ops, ModuleOp kernels,
                          const VectorUnit &unit) {
  llvm::StringMap<std::pair<DecodingSpec, size_t>> known;
  for (DecodeOp op : ops) {
    auto [found, isNew] = known.try_emplace(describeKernel(op));
    if (isNew) {
      expandMath(op);
      found->second = {DecodingSpec::choose(op, unit), known.size() - 1};
    }
    Lowering(op, kernels, found->second.first, found->second.second).lower();
  }
  for (DecodeOp op : ops)
    op.erase();
}
