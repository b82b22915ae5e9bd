// Converts a program to linalg on tensors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Call.h"
#include "husk/Conversion/Passes.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "husk/Dialect/Husk/Transforms/RemoveWrites.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Func/Transforms/FuncConversions.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/SCF/Transforms/Patterns.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/Pass/PassManager.h"
#include "mlir/Transforms/DialectConversion.h"
#include "mlir/Transforms/Passes.h"

namespace husk {
#define GEN_PASS_DEF_CONVERTHUSKTOLINALGPASS
#include "husk/Conversion/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// Null for a tensor of complex numbers, or with a conj or neg bit.
static Type convertTensorType(husk::TensorType type) {
  Type element = type.getElementType();
  if (!element.isIntOrFloat() || type.getConj() || type.getNeg())
    return {};
  if (element.isInteger())
    element =
        IntegerType::get(type.getContext(), element.getIntOrFloatBitWidth());
  return RankedTensorType::get(type.getShape(), element);
}

static Value readItem(LinalgBuilder &b, Value original, Value tensor,
                      Type type) {
  Value element = tensor::ExtractOp::create(
      b, tensor, SmallVector<Value>(getRank(tensor), b.index(0)));
  return b.convert(
      element, cast<TensorValue>(original).getType().getElementType(), type);
}

namespace {

struct ConvertCall final : OpConversionPattern<TorchOp> {
  using Base::Base;
  LogicalResult
  matchAndRewrite(TorchOp op, OpAdaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    SmallVector<Type> types;
    if (op.getNumResults() == 0 ||
        failed(getTypeConverter()->convertTypes(op.getResultTypes(), types)))
      return rewriter.notifyMatchFailure(op, "it gives no builtin tensor");
    LinalgBuilder b(op.getLoc(), rewriter);
    Call call{b, op, adaptor.getInputs()};
    SmallVector<Value> results(types.size());
    if (op.getMeaning() == Meaning::Split || isOneOf(op, {aten::Unbind}))
      results = convertSplit(call);
    else if (op.getResults().drop_front().use_empty())
      for (auto convert :
           {convertElementwise, convertReduction, convertMovement,
            convertLookup, convertScatter, convertProduct})
        results[0] = results[0] ? results[0] : convert(call);
    if (results.empty() || !results[0])
      return rewriter.notifyMatchFailure(op, "no family has it in this form");
    for (auto [result, type] : llvm::zip(results, types))
      result = result ? b.castTo(result, type) : result;
    rewriter.replaceOp(op, results);
    return success();
  }
};

struct ConvertExtent final : OpConversionPattern<ExtentOp> {
  using Base::Base;
  LogicalResult
  matchAndRewrite(ExtentOp op, OpAdaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    if (op.getStride())
      return rewriter.notifyMatchFailure(op, "a builtin tensor has no strides");
    LinalgBuilder b(op.getLoc(), rewriter);
    rewriter.replaceOpWithNewOp<arith::IndexCastOp>(
        op, op.getType(),
        b.toIndex(b.getSizes(adaptor.getTensor())[op.getDim()]));
    return success();
  }
};

struct ConvertItem final : OpConversionPattern<ItemOp> {
  using Base::Base;
  LogicalResult
  matchAndRewrite(ItemOp op, OpAdaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    LinalgBuilder b(op.getLoc(), rewriter);
    rewriter.replaceOp(
        op, readItem(b, op.getTensor(), adaptor.getTensor(), op.getType()));
    return success();
  }
};

struct ConvertAssumeValue final : OpConversionPattern<AssumeValueOp> {
  using Base::Base;
  LogicalResult
  matchAndRewrite(AssumeValueOp op, OpAdaptor adaptor,
                  ConversionPatternRewriter &rewriter) const override {
    LinalgBuilder b(op.getLoc(), rewriter);
    Value expected =
        arith::ConstantOp::create(b, cast<TypedAttr>(op.getValue()));
    Value actual =
        readItem(b, op.getTensor(), adaptor.getTensor(), expected.getType());
    if (expected.getType().isFloat())
      for (Value *number : {&expected, &actual})
        *number = arith::BitcastOp::create(b, b.getI64Type(), *number);
    rewriter.replaceOpWithNewOp<cf::AssertOp>(
        op,
        arith::CmpIOp::create(b, arith::CmpIPredicate::eq, actual, expected),
        op.getMessage());
    return success();
  }
};

} // namespace

static LogicalResult convertAssume(AssumeOp op, PatternRewriter &rewriter) {
  rewriter.replaceOpWithNewOp<cf::AssertOp>(op, op.getCondition(),
                                            op.getMessage());
  return success();
}

static LogicalResult convertRaise(RaiseOp op, PatternRewriter &rewriter) {
  rewriter.replaceOpWithNewOp<cf::AssertOp>(
      op, arith::ConstantIntOp::create(rewriter, op.getLoc(), 0, 1),
      (op.getException() + ": " + op.getMessage()).str());
  return success();
}

/// Leaves the functions that compute, with names in the place of the boundary.
static LogicalResult leavePython(ModuleOp module, func::FuncOp entry) {
  Builder builder(module);
  for (Operation &op : llvm::make_early_inc_range(module))
    if (isa<GuardOp, RebuildOp, WriteBackOp>(op))
      op.erase();
  for (PackOp pack : llvm::make_early_inc_range(entry.getOps<PackOp>()))
    if (pack->use_empty())
      pack.erase();
  module->removeAttr(kLayoutsAttr);
  entry->setDiscardableAttrs(ArrayRef<NamedAttribute>());
  for (BlockArgument argument : entry.getArguments())
    entry.setArgAttrs(
        argument.getArgNumber(),
        builder.getNamedAttr(kNameAttr, builder.getStringAttr(
                                            getArgumentName(entry, argument))));

  for (auto function : module.getOps<func::FuncOp>()) {
    if (!function.getBody().hasOneBlock())
      continue;
    unsigned next = function.getNumResults();
    FailureOr<SmallVector<unsigned>> written = removeWrites(function);
    if (failed(written))
      return failure();
    for (unsigned argument : *written)
      function.setResultAttrs(next++, function.getArgAttrDict(argument));
  }
  return success();
}

static LogicalResult convert(ModuleOp module) {
  MLIRContext *context = module.getContext();
  TypeConverter converter;
  converter.addConversion([](Type type) { return type; });
  converter.addConversion(convertTensorType);
  converter.addConversion([](PackedType type) {
    return RankedTensorType::get({type.getRows(), type.getColumns()},
                                 Float32Type::get(type.getContext()));
  });

  // An op of Husk's is not called illegal, so that one that stays can be named.
  ConversionTarget target(*context);
  target.addLegalDialect<arith::ArithDialect, cf::ControlFlowDialect,
                         linalg::LinalgDialect, math::MathDialect,
                         tensor::TensorDialect>();
  target.addDynamicallyLegalDialect<func::FuncDialect>([&](Operation *op) {
    auto function = dyn_cast<func::FuncOp>(op);
    return function ? converter.isSignatureLegal(function.getFunctionType())
                    : converter.isLegal(op);
  });
  RewritePatternSet patterns(context);
  patterns.add<ConvertAssumeValue, ConvertCall, ConvertExtent, ConvertItem>(
      converter, context);
  patterns.add(convertAssume).add(convertRaise);
  populateFusedOpPatterns(converter, module, patterns);
  populateAnyFunctionOpInterfaceTypeConversionPattern(patterns, converter);
  populateReturnOpTypeConversionPattern(patterns, converter);
  scf::populateSCFStructuralTypeConversionsAndLegality(converter, patterns,
                                                       target);
  ConversionConfig config;
  config.buildMaterializations = false;
  config.foldingMode = DialectConversionFoldingMode::Never;
  if (failed(
          applyPartialConversion(module, target, std::move(patterns), config)))
    return failure();

  return failure(module
                     .walk([](Operation *op) -> WalkResult {
                       if (!isa_and_present<HuskDialect>(op->getDialect()))
                         return WalkResult::advance();
                       auto call = dyn_cast<TorchOp>(op);
                       return emitError(op->getLoc())
                              << (call ? call.getSchema()
                                       : op->getName().getStringRef())
                              << " can't be converted to linalg"
                              << (call && call.getMeaning() == Meaning::Unknown
                                      ? ""
                                      : " in this form");
                     })
                     .wasInterrupted());
}

namespace {
struct ConvertHuskToLinalgPass final
    : husk::impl::ConvertHuskToLinalgPassBase<ConvertHuskToLinalgPass> {
  void runOnOperation() override {
    ModuleOp module = getOperation();
    OpPassManager before(ModuleOp::getOperationName()), dead = before,
                                                        after = before;
    before.addPass(createCheckLevelPass({Level::Tensors}));
    before.addNestedPass<func::FuncOp>(createExpandProductsPass());
    dead.addNestedPass<func::FuncOp>(createDropDeadOpsPass());
    dead.addPass(createSymbolDCEPass());
    after.addPass(createCSEPass());
    func::FuncOp entry = getEntryFunction(module);
    if (!entry || failed(runPipeline(before, module)) ||
        failed(leavePython(module, entry)) ||
        failed(runPipeline(dead, module)) || failed(convert(module)) ||
        failed(runPipeline(after, module)))
      signalPassFailure();
  }
};
} // namespace
