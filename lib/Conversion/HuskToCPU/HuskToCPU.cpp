// Lowers the fused ops to launches of generated kernels.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Lowering.h"
#include "Scratch.h"
#include "husk/Conversion/Passes.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_CONVERTHUSKTOCPUPASS
#include "husk/Conversion/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// The least work that is worth waking another thread for: activations to
/// prepare, and products to sum.
static constexpr int64_t kPrepareGrain = 16384;
static constexpr int64_t kMultiplyGrain = 32768;

/// Rounding saves no time on a tiny weight, and with so few terms in a sum it
/// would show beside float32's own error.
static Precision choosePrecision(Operation *op, Precision wanted) {
  constexpr int64_t kMaxTinyWeight = 1024;
  auto product = dyn_cast<DequantMatmulOp>(op);
  if (!product || wanted != Precision::Default ||
      !product.getType().getElementType().isF32())
    return wanted;
  PackedType weight = product.getWeight().getType();
  return weight.getRows() * weight.getColumns() <= kMaxTinyWeight
             ? Precision::Exact
             : wanted;
}

/// Products of one input share its preparation, which then can't go by any one
/// of their weights. Strengths hold for an expert only if it is whole slabs.
static bool mayWeighInput(WeightUse use) {
  auto routed = dyn_cast<RoutedMatmulOp>(use.op);
  return use.getActivation().isF32() &&
         use.pack.getType().getRows() >= PackedLayout::kSlabRows &&
         (!routed || routed.getMatrixRows() % PackedLayout::kSlabRows == 0) &&
         llvm::count_if(use.getInput().getUsers(),
                        llvm::IsaPred<DequantMatmulOp, RoutedMatmulOp>) == 1;
}

namespace {

/// Lowers the ops of one function, in order.
class Lowering {
public:
  explicit Lowering(ModuleOp kernels)
      : kernels(kernels), b(kernels.getLoc(), kernels.getContext()) {}

  void lower(const WeightUse &use, const KernelSpec &spec);

private:
  using Generator = void (*)(ModuleOp, StringRef, const KernelSpec &);
  SymbolRefAttr getKernel(StringRef prefix, Generator generate,
                          const KernelSpec &spec);
  Value prepare(Value input, Value rows, PackOp pack, KernelSpec spec);
  SymbolRefAttr multiply(const WeightUse &use, Value rows, Value result,
                         KernelSpec spec);
  SymbolRefAttr multiplyTransposed(const WeightUse &use, Value rows,
                                   Value result, KernelSpec spec);
  Value constant(int64_t value) {
    return arith::ConstantIntOp::create(b, value, 64);
  }

  ModuleOp kernels;
  ImplicitLocOpBuilder b;
  /// Of the op that is being lowered, if that is routed.
  Value ends;
  /// The last buffer in which a kernel has prepared an input for some groups.
  DenseMap<std::tuple<Value, Value, Attribute>, Value> prepared;
};

} // namespace

SymbolRefAttr husk::getKernel(ModuleOp kernels, const Twine &name,
                              function_ref<void(StringRef)> generate) {
  auto symbol = StringAttr::get(kernels.getContext(), name);
  if (!kernels.lookupSymbol(symbol))
    generate(symbol);
  return SymbolRefAttr::get(kernels.getSymNameAttr(),
                            FlatSymbolRefAttr::get(symbol));
}

SymbolRefAttr Lowering::getKernel(StringRef prefix, Generator generate,
                                  const KernelSpec &spec) {
  return husk::getKernel(
      kernels,
      (spec.isRouted ? "routed_" : "") + prefix +
          getKernelName(spec.layout, spec.activation) +
          (spec.precision == Precision::Exact ? "_exact" : "") +
          (spec.then ? "_" + stringifyEnum(*spec.then).str() : ""),
      [&](StringRef name) { generate(kernels, name, spec); });
}

std::pair<Value, Value> husk::launchTiling(ImplicitLocOpBuilder &b,
                                           ModuleOp kernels,
                                           const VectorUnit &unit,
                                           TensorValue input, Value ends,
                                           Value rows, int64_t width) {
  auto constant = [&](int64_t value) -> Value {
    return arith::ConstantIntOp::create(b, value, 64);
  };
  auto divideUp = [&](Value count, int64_t size) {
    return b.createOrFold<arith::FloorDivSIOp>(
        b.createOrFold<arith::AddIOp>(count, constant(size - 1)),
        constant(size));
  };
  KernelSpec spec{{}, input.getType().getElementType(), unit};
  spec.isRouted = bool(ends);
  int64_t tileRows = TransposedTiling(unit).tileRows;
  int64_t tileSize = tileRows * llvm::alignTo(width, PackedLayout::kPanelRows);
  // Each group may end with a tile that it does not fill.
  Value spare = ends ? countGroups(b, ends, rows) : constant(0);
  Value filled = divideUp(rows, tileRows),
        numTiles = b.createOrFold<arith::AddIOp>(filled, spare);
  Value tiles = AllocOp::create(
      b, husk::TensorType::get(ShapedType::kDynamic, b.getF32Type()),
      b.createOrFold<arith::MulIOp>(numTiles, constant(tileSize)));
  SymbolRefAttr kernel = getKernel(
      kernels,
      (ends ? "routed_tile_" : "tile_") + getKernelName({}, spec.activation),
      [&](StringRef name) { generateTileKernel(kernels, name, spec); });
  launchGroups(b, kernel, ends, numTiles,
               constant(ceilDiv(kPrepareGrain, tileSize)),
               {rows, constant(width)}, {input}, tiles);
  return {tiles, b.createOrFold<arith::MaxSIOp>(
                     divideUp(filled, TransposedTiling::kTaskTiles), spare)};
}

/// The scratch buffer for `input`. Products of one input share it, unless their
/// weights have their own order or factors.
Value Lowering::prepare(Value input, Value rows, PackOp pack, KernelSpec spec) {
  PackedLayout &layout = spec.layout;
  layout.base = 0;
  layout.spacing = 1;
  layout.planes = {};
  // What it may read lies behind the book and the keys.
  bool readsWeight = layout.hasOrder || layout.hasFactors || spec.weighsInput;
  if (!readsWeight) {
    layout.coded = {};
    layout.run = 0;
    layout.book = {};
  }
  SymbolRefAttr kernel = getKernel(spec.weighsInput ? "weigh_" : "prepare_",
                                   generatePrepareKernel, spec);
  Value &scratch = prepared[{input, ends, kernel}];
  if (scratch && !readsWeight && scratch.getParentBlock() == b.getBlock() &&
      !isWrittenBetween(scratch.getDefiningOp()->getNextNode(),
                        &*b.getInsertionPoint()))
    return scratch;

  int64_t columns = pack.getType().getColumns();
  Value words = b.createOrFold<arith::MulIOp>(
      rows, constant(Scratch::getRowWords(layout, columns)));
  scratch = AllocOp::create(
      b, husk::TensorType::get(ShapedType::kDynamic, b.getI32Type()), words);
  launchGroups(b, kernel, ends, rows, constant(ceilDiv(kPrepareGrain, columns)),
               {rows, constant(columns)}, {input, pack}, scratch);
  return scratch;
}

SymbolRefAttr Lowering::multiply(const WeightUse &use, Value rows, Value result,
                                 KernelSpec spec) {
  PackOp pack = use.pack;
  int64_t outputs = getWidth(use.getType());
  int64_t columns = pack.getType().getColumns();
  Value scratch = prepare(use.getInput(), rows, pack, spec);
  auto op = dyn_cast<DequantMatmulOp>(use.op);
  // Without a bias, the scratch buffer takes its place and is not read.
  Value bias = op && op.getBias() ? op.getBias() : scratch;
  int64_t epilogue = bias != scratch ? Epilogue::kBias : 0;
  if (epilogue && getShape(bias).size() > 1) {
    epilogue |= Epilogue::kResidual;
    // Unknown sizes need not be equal: one may be 1, and broadcast.
    if (!op.getType().hasStaticShape())
      bias = TorchBuilder(b.getLoc(), op)
                 .call(aten::ExpandAs, {bias, result},
                       op.getType().getView(op.getType().getShape()),
                       /*isView=*/true);
  }
  spec.then = op ? op.getActivation() : std::nullopt;
  Value groups = countGroups(b, ends, rows);
  Value work = b.createOrFold<arith::MulIOp>(
      groups, constant(kMultiplyGrain / (spec.getBandRows() * columns)));
  Value grain = b.createOrFold<arith::FloorDivSIOp>(
      work, b.createOrFold<arith::MaxSIOp>(rows, constant(1)));
  Value bands = b.createOrFold<arith::MulIOp>(
      groups, constant(ceilDiv(outputs, spec.getBandRows())));
  return launchGroups(
      b, getKernel("multiply_", generateMultiplyKernel, spec), ends, bands,
      grain, {rows, constant(outputs), constant(columns), constant(epilogue)},
      {scratch, pack, use.getInput(), bias}, result);
}

SymbolRefAttr Lowering::multiplyTransposed(const WeightUse &use, Value rows,
                                           Value result, KernelSpec spec) {
  using Tiling = TransposedTiling;
  PackOp pack = use.pack;
  int64_t inputs = ends ? getWidth(use.getInput().getType())
                        : pack.getType().getRows(),
          columns = pack.getType().getColumns();
  int64_t tileRows = Tiling(spec.unit).tileRows;
  int64_t tileSize = tileRows * llvm::alignTo(inputs, PackedLayout::kPanelRows);
  // It multiplies in floats at any precision.
  spec.precision = Precision::Default;
  auto [tiles, tasksDown] =
      launchTiling(b, kernels, spec.unit, use.getInput(), ends, rows, inputs);

  const PackedLayout &layout = spec.layout;
  int64_t stored = layout.getNumGroups(columns) *
                   layout.getBlocksPerGroup(columns) * layout.getBlockColumns();
  Value tasks = b.createOrFold<arith::MulIOp>(
      tasksDown, constant(ceilDiv(stored, Tiling::kTaskColumns)));
  return launchGroups(
      b, getKernel("transposed_", generateTransposedKernel, spec), ends, tasks,
      constant(kMultiplyGrain / (tileSize * Tiling::kTaskColumns)),
      {rows, constant(inputs), constant(columns)}, {tiles, pack}, result);
}

void Lowering::lower(const WeightUse &use, const KernelSpec &spec) {
  auto [op, pack] = use;
  b.setInsertionPoint(op);
  b.setLoc(op->getLoc());
  SmallVector<Value> sizes = use.getLeadingSizes(b), dynamicSizes;
  for (auto [size, known] : llvm::zip(sizes, use.getType().getShape()))
    if (ShapedType::isDynamic(known))
      dynamicSizes.push_back(size);
  Value rows = multiplySizes(b, sizes);
  Value result = AllocOp::create(b, use.getType(), dynamicSizes);

  auto routed = dyn_cast<RoutedMatmulOp>(op);
  ends = routed ? routed.getEnds() : Value();
  SymbolRefAttr kernel;
  if (use.isTransposed()) {
    kernel = multiplyTransposed(use, rows, result, spec);
  } else if (pack.getSparse()) {
    constexpr int64_t kSparseGrain = 256;
    Value outputs = constant(pack.getType().getRows());
    kernel = getKernel("multiply_", generateSparseKernel, spec);
    LaunchOp::create(
        b, kernel, outputs, constant(kSparseGrain),
        ValueRange{rows, outputs, constant(pack.getType().getColumns())},
        ValueRange{use.getInput(), pack}, result);
  } else if (isa<DequantRowsOp>(op)) {
    int64_t columns = pack.getType().getColumns();
    Value grain = constant(ceilDiv(kPrepareGrain, columns));
    kernel = getKernel("rows_", generateRowsKernel, spec);
    LaunchOp::create(
        b, kernel, rows, grain,
        ValueRange{constant(pack.getType().getRows()), constant(columns)},
        ValueRange{use.getInput(), pack}, result);
  } else {
    kernel = multiply(use, rows, result, spec);
  }
  pack->setAttr(kKernelAttr, kernel.getLeafReference());
  op->getResult(0).replaceAllUsesWith(result);
  op->erase();
}

namespace {
struct ConvertHuskToCPUPass final
    : husk::impl::ConvertHuskToCPUPassBase<ConvertHuskToCPUPass> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    llvm::Expected<VectorUnit> unit = getVectorUnit(cpu);
    if (!unit) {
      emitError(module.getLoc(), llvm::toString(unit.takeError()));
      return signalPassFailure();
    }

    SmallVector<WeightUse> uses = findWeightUses(module, /*isOnGPU=*/false);
    // A program with a weight that has not been measured never gets to these.
    bool isMeasured = !hasUnmeasuredWeight(module);
    SmallVector<MapOp> maps;
    SmallVector<AttentionOp> attentions;
    module.walk([&](Operation *op) {
      if (auto map = dyn_cast<MapOp>(op);
          map && isMeasured && map.getType().getDevice() == "cpu")
        maps.push_back(map);
      auto attention = dyn_cast<AttentionOp>(op);
      if (!attention || attention.getType().getDevice() != "cpu")
        return;
      if (isMeasured && hasAttentionKernel(attention))
        attentions.push_back(attention);
      else // Without its kernel it lacks some operands, but then it never runs.
        replaceByCall(attention, own::kAttend);
    });
    SmallVector<DecodeOp> decodings = findDecodings(module, /*isOnGPU=*/false);
    if (uses.empty() && decodings.empty() && maps.empty() && attentions.empty())
      return;

    auto kernels = module.lookupSymbol<ModuleOp>(kKernelModule);
    if (!kernels) {
      auto builder = OpBuilder::atBlockEnd(module.getBody());
      kernels =
          ModuleOp::create(builder, builder.getUnknownLoc(), kKernelModule);
    }
    auto specs = llvm::map_to_vector(uses, [&](WeightUse use) {
      Precision own = choosePrecision(use.op, precision);
      return KernelSpec{.layout = use.pack.getLayoutAttr().getValue(),
                        .activation = use.getActivation(),
                        .unit = *unit,
                        .precision = own,
                        .isRouted = isa<RoutedMatmulOp>(use.op),
                        .weighsInput =
                            own == Precision::Default && mayWeighInput(use)};
    });
    Lowering lowering(kernels);
    for (auto [use, spec] : llvm::zip(uses, specs))
      lowering.lower(use, spec);

    lowerDecodings(decodings, kernels, *unit);
    for (AttentionOp attention : attentions)
      lowerAttention(attention, kernels, *unit);
    if (failed(lowerMaps(maps, kernels, *unit)))
      return signalPassFailure();

    // The generators leave it to CSE to share loads and constants.
    OpPassManager cleanup(ModuleOp::getOperationName());
    cleanup.addPass(createCSEPass());
    if (failed(runPipeline(cleanup, module)))
      signalPassFailure();
  }
};
} // namespace
