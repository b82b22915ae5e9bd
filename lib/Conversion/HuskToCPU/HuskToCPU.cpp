// Lowers the ops on packed weights to launches of generated kernels.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Scratch.h"
#include "husk/Conversion/Passes.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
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

/// A name that tells apart all that a kernel depends on.
static std::string getKernelName(const KernelSpec &spec) {
  const PackedLayout &layout = spec.layout;
  std::string name;
  llvm::raw_string_ostream stream(name);
  stream << spec.activation << '_';
  if (layout.isFloat8())
    stream << getName(layout.coding);
  else if (layout.coding == Coding::Integer)
    stream << "int" << layout.bits;
  else
    stream << getName(layout.coding) << layout.bits;
  if (layout.spacing != 1)
    stream << 'x' << layout.spacing;
  if (layout.base)
    stream << (layout.base < 0 ? "m" : "p") << std::abs(layout.base);
  if (layout.group)
    stream << "_g" << layout.group;
  for (Plane plane : kPlanes)
    if (layout.planes[plane] != PlaneType::Absent)
      stream << '_' << kPlaneNames[plane] << '_'
             << getName(layout.planes[plane]);
  stream << (layout.hasOrder ? "_order" : "")
         << (layout.hasFactors ? "_factors" : "")
         << (spec.precision == Precision::Exact ? "_exact" : "");
  return name;
}

namespace {

/// Lowers the ops of one function, in order.
class Lowering {
public:
  explicit Lowering(ModuleOp kernels)
      : kernels(kernels), b(kernels.getLoc(), kernels.getContext()) {}

  void lower(Operation *op, PackOp pack, KernelSpec spec);

private:
  using Generator = void (*)(ModuleOp, StringRef, const KernelSpec &);
  SymbolRefAttr getKernel(StringRef prefix, Generator generate,
                          const KernelSpec &spec);
  Value prepare(Value input, Value rows, PackOp pack, KernelSpec spec);
  LaunchOp multiply(DequantMatmulOp op, Value rows, Value result, PackOp pack,
                    const KernelSpec &spec);
  Value constant(int64_t value) {
    return arith::ConstantIntOp::create(b, value, 64);
  }

  ModuleOp kernels;
  ImplicitLocOpBuilder b;
  /// The last launch that has prepared an input with a kernel.
  DenseMap<std::pair<Value, Attribute>, LaunchOp> prepared;
};

} // namespace

SymbolRefAttr Lowering::getKernel(StringRef prefix, Generator generate,
                                  const KernelSpec &spec) {
  StringAttr symbol = b.getStringAttr(prefix + getKernelName(spec));
  if (!kernels.lookupSymbol(symbol))
    generate(kernels, symbol, spec);
  return SymbolRefAttr::get(kernels.getSymNameAttr(),
                            FlatSymbolRefAttr::get(symbol));
}

/// The scratch buffer for `input`. Products of one input share it, unless their
/// weights have their own order or factors.
Value Lowering::prepare(Value input, Value rows, PackOp pack, KernelSpec spec) {
  PackedLayout &layout = spec.layout;
  layout.base = 0;
  layout.spacing = 1;
  layout.planes = {};
  SymbolRefAttr kernel = getKernel("prepare_", generatePrepareKernel, spec);
  LaunchOp &launch = prepared[{input, kernel}];
  if (launch && !layout.hasOrder && !layout.hasFactors &&
      launch->getBlock() == b.getBlock() &&
      !isWrittenBetween(launch, &*b.getInsertionPoint()))
    return launch.getOutputs().front();

  int64_t columns = pack.getType().getColumns();
  Value words = b.createOrFold<arith::MulIOp>(
      rows, constant(Scratch::getRowWords(layout, columns)));
  Value scratch = AllocOp::create(
      b, husk::TensorType::get(ShapedType::kDynamic, b.getI32Type()), words);
  Value grain = constant(ceilDiv(kPrepareGrain, columns));
  launch = LaunchOp::create(b, kernel, rows, grain,
                            ValueRange{rows, constant(columns)},
                            ValueRange{input, pack}, scratch);
  return scratch;
}

LaunchOp Lowering::multiply(DequantMatmulOp op, Value rows, Value result,
                            PackOp pack, const KernelSpec &spec) {
  int64_t outputs = pack.getType().getRows();
  int64_t columns = pack.getType().getColumns();
  Value scratch = prepare(op.getInput(), rows, pack, spec);
  // Without a bias, the scratch buffer takes its place and is not read.
  Value bias = op.getBias() ? op.getBias() : scratch;
  Value work = constant(kMultiplyGrain / (PackedLayout::kPanelRows * columns));
  Value grain = b.createOrFold<arith::FloorDivSIOp>(
      work, b.createOrFold<arith::MaxSIOp>(rows, constant(1)));
  Value panels = constant(ceilDiv(outputs, PackedLayout::kPanelRows));
  return LaunchOp::create(
      b, getKernel("multiply_", generateMultiplyKernel, spec), panels, grain,
      ValueRange{rows, constant(outputs), constant(columns),
                 constant(op.getBias() ? 1 : 0)},
      ValueRange{scratch, pack, bias}, result);
}

/// `op` is a product or a lookup. The leading sizes of its result are those of
/// its first operand.
void Lowering::lower(Operation *op, PackOp pack, KernelSpec spec) {
  b.setInsertionPoint(op);
  b.setLoc(op->getLoc());
  auto source = cast<TensorValue>(op->getOperand(0));
  auto type = cast<husk::TensorType>(op->getResult(0).getType());
  Value rows = constant(1);
  SmallVector<Value> dynamicSizes;
  for (auto [dim, size] : llvm::enumerate(type.getShape().drop_back())) {
    if (ShapedType::isDynamic(size))
      dynamicSizes.push_back(ExtentOp::create(b, b.getI64Type(), source, dim));
    rows = b.createOrFold<arith::MulIOp>(rows, ShapedType::isDynamic(size)
                                                   ? dynamicSizes.back()
                                                   : constant(size));
  }
  Value result = AllocOp::create(b, type, dynamicSizes);

  LaunchOp launch;
  if (auto product = dyn_cast<DequantMatmulOp>(op)) {
    spec.activation = source.getType().getElementType();
    launch = multiply(product, rows, result, pack, spec);
  } else {
    spec.activation = type.getElementType();
    int64_t columns = pack.getType().getColumns();
    Value grain = constant(ceilDiv(kPrepareGrain, columns));
    launch = LaunchOp::create(
        b, getKernel("rows_", generateRowsKernel, spec), rows, grain,
        ValueRange{constant(pack.getType().getRows()), constant(columns)},
        ValueRange{source, pack}, result);
  }
  pack->setAttr(kKernelAttr, launch.getKernel().getLeafReference());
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

    SmallVector<std::pair<Operation *, PackOp>> products;
    module.walk([&](Operation *op) {
      if (!isa<DequantMatmulOp, DequantRowsOp>(op))
        return;
      if (auto pack = op->getOperand(1).getDefiningOp<PackOp>();
          pack && pack.getLayout())
        products.emplace_back(op, pack);
    });
    if (products.empty())
      return markAllAnalysesPreserved();

    auto kernels = module.lookupSymbol<ModuleOp>(kKernelModule);
    if (!kernels) {
      auto builder = OpBuilder::atBlockEnd(module.getBody());
      kernels =
          ModuleOp::create(builder, builder.getUnknownLoc(), kKernelModule);
    }
    Lowering lowering(kernels);
    for (auto [op, pack] : products)
      lowering.lower(op, pack,
                     {.layout = pack.getLayoutAttr().getValue(),
                      .activation = {},
                      .unit = *unit,
                      .precision = choosePrecision(op, precision)});

    // The generators leave it to CSE to share loads and constants.
    OpPassManager cleanup(ModuleOp::getOperationName());
    cleanup.addPass(createCSEPass());
    if (failed(runPipeline(cleanup, module)))
      signalPassFailure();
  }
};
} // namespace
