// Serializes what single ops do, and their types and constants.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Serialize.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace husk;
using schema::append, schema::choose, schema::emplace;

schema::DType husk::serializeDType(Type element) {
  Builder b(element.getContext());
  auto getUnsigned = [&](unsigned bits) {
    return b.getIntegerType(bits, false);
  };
  // In the order of the enum.
  std::array<Type, static_cast<size_t>(schema::DType::MAX) + 1> types = {
      Type(),
      b.getI1Type(),
      b.getI8Type(),
      b.getI16Type(),
      b.getI32Type(),
      b.getI64Type(),
      getUnsigned(8),
      getUnsigned(16),
      getUnsigned(32),
      getUnsigned(64),
      b.getF16Type(),
      b.getBF16Type(),
      b.getF32Type(),
      b.getF64Type(),
      ComplexType::get(b.getF16Type()),
      ComplexType::get(b.getF32Type()),
      ComplexType::get(b.getF64Type()),
      b.getType<Float8E4M3FNType>(),
      b.getType<Float8E4M3FNUZType>(),
      b.getType<Float8E5M2Type>(),
      b.getType<Float8E5M2FNUZType>(),
      b.getType<Float8E8M0FNUType>()};
  return static_cast<schema::DType>(
      (llvm::find(types, element) - types.begin()) % types.size());
}

std::vector<int64_t> husk::serializeExtents(ArrayRef<int64_t> extents) {
  std::vector<int64_t> numbers(extents);
  llvm::replace(numbers, ShapedType::kDynamic, int64_t{-1});
  return numbers;
}

void husk::serializeType(husk::TensorType type, schema::TensorTypeT &out) {
  out.dtype = serializeDType(type.getElementType());
  out.shape = serializeExtents(type.getShape());
  out.strides = serializeExtents(type.computeStrides());
  out.device = type.getDevice();
  out.is_conj = type.getConj();
  out.is_neg = type.getNeg();
}

static void serializeConstant(Attribute constant, schema::ConstantT &out) {
  using enum schema::ConstantKind;
  out.kind = llvm::TypeSwitch<Attribute, schema::ConstantKind>(constant)
                 .Case([&](BoolAttr flag) {
                   out.integer = flag.getValue();
                   return Truth;
                 })
                 .Case([&](IntegerAttr integer) {
                   out.integer = integer.getValue().getSExtValue();
                   return Integer;
                 })
                 .Case([&](FloatAttr real) {
                   out.reals = {real.getValueAsDouble()};
                   return Real;
                 })
                 .Case([&](DenseF64ArrayAttr parts) {
                   out.reals = parts.asArrayRef();
                   return Complex;
                 })
                 .Case([&](StringAttr text) {
                   out.text = text.getValue();
                   return Text;
                 })
                 .Case([&](DeviceAttr device) {
                   out.text = device.getText().getValue();
                   return Device;
                 })
                 .Case([&](TypeAttr type) {
                   out.dtype = serializeDType(type.getValue());
                   return isa<NoneType>(type.getValue()) ? Absent : ElementType;
                 })
                 .Case([&](ArrayAttr list) {
                   for (Attribute element : list)
                     serializeConstant(element, append(out.elements));
                   return List;
                 })
                 .Default(Operand);
}

static void serializeCall(TorchOp op, schema::CallT &out) {
  out.schema = op.getSchema();
  for (Attribute argument : op.getArguments())
    serializeConstant(argument, append(out.arguments));
  out.lists_returns = op.getNumResults() > 1 || !op.getAbsent().empty();
  out.absent = op.getAbsent();
  out.is_raw = op.getRaw();
  out.is_constant = op.getConstant();
  // Nothing says that a custom operator's sizes do not depend on the data.
  for (Type type : op.isKnown() ? TypeRange() : TypeRange(op.getResultTypes()))
    append(out.shapes).sizes =
        serializeExtents(cast<husk::TensorType>(type).getShape());
  auto isInexact = [](Type type) {
    auto tensor = dyn_cast<husk::TensorType>(type);
    return tensor && !tensor.getElementType().isInteger();
  };
  // Such a result may have PyTorch's default dtype, which can change.
  if (op.getNumResults() && isInexact(op.getResult(0).getType()) &&
      llvm::none_of(op.getOperandTypes(), isInexact))
    out.dtype = serializeDType(
        cast<husk::TensorType>(op.getResult(0).getType()).getElementType());
}

static void serializeCheckedCall(CheckedCallOp op, schema::CheckedCallT &out) {
  for (StringRef callee : op.getCallees().getAsValueRange<FlatSymbolRefAttr>())
    out.callees.emplace_back(callee);
  out.limits = op.getLimits();
  out.unfused = op.getUnfused().value_or("");
  out.sources = op.getSources().size();
  out.weights = op.getWeights().size();
  out.dims = op.getDims();
  if (std::optional<StringRef> kernel = op.getKernel()) {
    out.weight_rows = static_cast<int64_t>(op.getRows().value_or(0));
    out.description = ("the CUDA kernel " + *kernel).str();
    return;
  }
  auto type = cast<PackedType>(op.getWeights().front().getType());
  out.weight_rows = type.getRows();
  Operation *pack = op.getWeights().front().getDefiningOp();
  auto kernel = pack ? pack->getAttrOfType<StringAttr>(kKernelAttr) : nullptr;
  out.description = llvm::formatv("the CUDA code for a {0} x {1} weight ({2})",
                                  type.getRows(), type.getColumns(),
                                  kernel ? kernel.getValue() : "");
}

/// The runtime has Python's numbers: truths, 64-bit integers and doubles.
static std::optional<schema::Operation> findOperation(Operation *op) {
  using enum schema::Operation;
  using Found = std::optional<schema::Operation>;
  Type type = op->getNumOperands() ? op->getOperand(0).getType() : Type();
  bool isTruth = type && type.isInteger(1), isFloat = type && type.isF64(),
       isInteger = type && (type.isSignlessInteger(64) || type.isIndex());
  auto when = [](bool holds, schema::Operation own) {
    return [=](Operation *) { return holds ? Found(own) : std::nullopt; };
  };
  auto compare = [](bool holds, auto predicate,
                    std::initializer_list<decltype(predicate)> known) {
    const auto *found = llvm::find(known, predicate);
    return holds && found != known.end()
               ? Found(static_cast<schema::Operation>(static_cast<int>(Equal) +
                                                      (found - known.begin())))
               : std::nullopt;
  };
  return llvm::TypeSwitch<Operation *, Found>(op)
      .Case<arith::AddIOp>(when(isInteger, AddInts))
      .Case<arith::SubIOp>(when(isInteger, SubtractInts))
      .Case<arith::MulIOp>(when(isInteger, MultiplyInts))
      .Case<arith::FloorDivSIOp>(when(isInteger, FloorDivide))
      .Case<arith::MinSIOp>(when(isInteger, Minimum))
      .Case<arith::MaxSIOp>(when(isInteger, Maximum))
      .Case<arith::AddFOp>(when(isFloat, AddFloats))
      .Case<arith::SubFOp>(when(isFloat, SubtractFloats))
      .Case<arith::MulFOp>(when(isFloat, MultiplyFloats))
      .Case<arith::DivFOp>(when(isFloat, Divide))
      .Case<arith::AndIOp>(when(isTruth, And))
      .Case<arith::OrIOp>(when(isTruth, Or))
      .Case<arith::XOrIOp>(when(isTruth, Xor))
      .Case([&](arith::SIToFPOp cast) {
        return when(isInteger && cast.getType().isF64(), ToFloat)(op);
      })
      .Case([&](arith::IndexCastOp cast) {
        return when(isInteger && (cast.getType().isIndex() ||
                                  cast.getType().isInteger(64)),
                    Copy)(op);
      })
      .Case<arith::SelectOp>(when(
          isTruth && !isa<husk::TensorType>(op->getOperands().back().getType()),
          Select))
      .Case<ub::PoisonOp>(when(true, Undefined))
      .Case([&](arith::CmpIOp own) {
        using enum arith::CmpIPredicate;
        return compare(isInteger, own.getPredicate(),
                       {eq, ne, slt, sle, sgt, sge});
      })
      .Case([&](arith::CmpFOp own) {
        using enum arith::CmpFPredicate;
        return compare(isFloat, own.getPredicate(),
                       {OEQ, UNE, OLT, OLE, OGT, OGE});
      })
      .Default(std::nullopt);
}

LogicalResult husk::serializeAction(Operation *op, schema::ActionUnion &out) {
  using namespace schema;
  auto getKernel = [](auto launch) {
    return launch.getKernel().getLeafReference().str();
  };
  llvm::TypeSwitch<mlir::Operation *>(op)
      .Case([&](TorchOp own) { serializeCall(own, choose<CallT>(out)); })
      .Case([&](CheckedCallOp own) {
        serializeCheckedCall(own, choose<CheckedCallT>(out));
      })
      .Case([&](arith::ConstantOp own) {
        serializeConstant(own.getValue(), emplace(choose<LiteralT>(out).value));
      })
      .Case([&](ExtentOp own) {
        auto &extent = choose<ExtentT>(out);
        extent.dim = own.getDimAttr().getInt();
        extent.is_stride = own.getStride();
      })
      .Case([&](ItemOp) { choose<ItemT>(out); })
      .Case([&](AssumeOp own) {
        choose<AssumeT>(out).message = own.getMessage();
      })
      .Case([&](AssumeValueOp own) {
        auto &assume = choose<AssumeT>(out);
        assume.message = own.getMessage();
        serializeConstant(own.getValue(), emplace(assume.value));
      })
      .Case([&](RaiseOp own) {
        choose<RaiseT>(out).message =
            (own.getException() + ": " + own.getMessage()).str();
      })
      .Case([&](AllocOp own) {
        auto &alloc = choose<AllocT>(out);
        serializeType(own.getType(), emplace(alloc.type));
        alloc.buffer = own.getBuffer().value_or(-1) + 1;
      })
      .Case([&](LaunchOp own) {
        auto &launch = choose<LaunchT>(out);
        launch.kernel = getKernel(own);
        launch.with_next = own.getWithNext();
      })
      .Case([&](GPULaunchOp own) {
        auto &launch = choose<GPULaunchT>(out);
        launch.kernel = getKernel(own);
        launch.outputs = own.getOutputs().size();
        launch.counts = own.getCounts();
        for (OpOperand &operand : own.getInputsMutable())
          if (isa<PackedType>(operand.get().getType()))
            launch.packed.push_back(operand.getOperandNumber());
      })
      .Case([&](MapLaunchOp own) {
        auto &launch = choose<MapLaunchT>(out);
        launch.kernel = getKernel(own);
        launch.offsets = own.getOffsets();
        for (Type view : own.getViews().getAsValueRange<TypeAttr>())
          serializeType(cast<husk::TensorType>(view), append(launch.views));
      })
      .Case<DequantMatmulOp, RoutedMatmulOp, DequantRowsOp, MapOp>(
          [&](auto) { choose<UnloweredT>(out); })
      .Default([&](mlir::Operation *) {
        if (std::optional<schema::Operation> operation = findOperation(op))
          choose<ArithmeticT>(out).operation = *operation;
      });
  if (out.type == Action::NONE)
    return op->emitOpError(
        "is not an op that the runtime executes, or not on these types");
  return success();
}
