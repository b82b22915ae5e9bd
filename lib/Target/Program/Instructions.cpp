// Serializes a function as instructions over numbered registers.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Serialize.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using namespace husk;
namespace json = llvm::json;

namespace {

class FunctionWriter {
public:
  explicit FunctionWriter(func::FuncOp function);
  FailureOr<json::Object> write();

private:
  FailureOr<json::Object> writeInstruction(Operation *op);
  json::Object writeCall(TorchOp op);
  void writeEffects(TorchOp op, json::Object &fields);
  json::Object writePack(PackOp op);
  json::Array getRegisters(ValueRange values);
  /// The registers that nothing reads after `op`.
  json::Array getDying(Operation *op);

  Block &body;
  Aliasing aliasing;
  DenseMap<Value, size_t> registers;
  DenseMap<Value, Operation *> lastUsers;
  /// The storages that the caller can see afterwards.
  DenseSet<Value> visible;
  /// The last op that can stop the program, or null.
  Operation *lastCheck = nullptr;
};

} // namespace

static std::string print(auto printable) {
  std::string text;
  llvm::raw_string_ostream(text) << printable;
  return text;
}

/// Sizes or strides, with -1 for an unknown one.
static json::Array serializeExtents(ArrayRef<int64_t> extents) {
  return json::Array(llvm::map_range(extents, [](int64_t extent) {
    return ShapedType::isDynamic(extent) ? -1 : extent;
  }));
}

/// A double by its bits, since JSON has no infinity or NaN.
static int64_t getBits(double value) { return llvm::bit_cast<int64_t>(value); }

static json::Value writeConstant(Attribute constant) {
  return llvm::TypeSwitch<Attribute, json::Value>(constant)
      .Case([](BoolAttr flag) { return flag.getValue(); })
      .Case([](IntegerAttr integer) { return integer.getInt(); })
      .Case([](FloatAttr real) {
        return json::Object{{"float", getBits(real.getValueAsDouble())}};
      })
      .Case([](DenseF64ArrayAttr parts) {
        return json::Object{
            {"complex", {getBits(parts[0]), getBits(parts[1])}}};
      })
      .Case([](StringAttr text) { return serializeText(text); })
      .Case([](DeviceAttr device) { return serializeText(device.getText()); })
      .Case([](TypeAttr type) -> json::Value {
        if (isa<NoneType>(type.getValue()))
          return nullptr;
        return json::Object{{"dtype", print(type.getValue())}};
      })
      .Case([](ArrayAttr list) {
        return json::Array(llvm::map_range(list, writeConstant));
      })
      .Case([](OperandAttr) { return json::Object{{"operand", true}}; })
      .Default([](Attribute) { return nullptr; });
}

/// How a warning names the kernels behind `op`.
static json::Value describe(CheckedCallOp op) {
  PackedType type = op.getWeight().getType();
  Operation *pack = op.getWeight().getDefiningOp();
  auto kernel = pack ? pack->getAttrOfType<StringAttr>(kKernelAttr) : nullptr;
  return serializeText(
      llvm::formatv("the CUDA code for a {0} x {1} weight ({2})",
                    type.getRows(), type.getColumns(),
                    kernel ? kernel.getValue() : "")
          .str());
}

FunctionWriter::FunctionWriter(func::FuncOp function)
    : body(function.front()), aliasing(body) {
  for (Value argument : body.getArguments())
    registers.try_emplace(argument, registers.size());
  for (Operation &op : body) {
    for (Value value : llvm::concat<Value>(op.getOperands(), op.getResults())) {
      registers.try_emplace(value, registers.size());
      lastUsers[value] = &op;
    }
    auto call = dyn_cast<TorchOp>(op);
    // A frozen program has no eager run to fall back on. It fails as eager
    // does.
    bool mayFail =
        call ? call.checksValues() : isa<arith::ArithDialect>(op.getDialect());
    if (isa<AssumeOp, AssumeValueOp>(op) ||
        (mayFail && !function->hasAttr(kFrozenAttr)))
      lastCheck = &op;
  }
  for (Value result : body.getTerminator()->getOperands())
    visible.insert(aliasing.getStorage(result));
}

json::Array FunctionWriter::getRegisters(ValueRange values) {
  return json::Array(llvm::map_range(
      values, [&](Value value) { return registers.lookup(value); }));
}

json::Array FunctionWriter::getDying(Operation *op) {
  SmallVector<Value> dying;
  for (Value value : llvm::concat<Value>(op->getOperands(), op->getResults()))
    if (isa<husk::TensorType>(value.getType()) && lastUsers[value] == op &&
        !llvm::is_contained(dying, value))
      dying.push_back(value);
  return getRegisters(dying);
}

/// Says how to undo `op`, if the program can still fail once it has begun.
void FunctionWriter::writeEffects(TorchOp op, json::Object &fields) {
  json::Array external(
      llvm::make_filter_range(op.getWrites(), [&](int64_t number) {
        return aliasing.isExternal(op.getOperand(number));
      }));
  if (external.empty() && !op.getOrdered())
    return;
  bool isUnknown = op.getOrdered() && !op.isKnown();
  if (isUnknown || !lastCheck || lastCheck->isBeforeInBlock(op)) {
    fields["commits"] = true;
    return;
  }
  fields["saves"] = std::move(external);
  if (!op.getOrdered())
    return;
  // Random numbers come from the device that they are for.
  ValueRange drawn = op.getNumResults() ? ValueRange(op.getResults())
                                        : ValueRange(op.getOperands());
  if (auto type = drawn.empty()
                      ? nullptr
                      : dyn_cast<husk::TensorType>(drawn.front().getType()))
    fields["saves_generator"] = serializeText(type.getDevice());
}

json::Object FunctionWriter::writeCall(TorchOp op) {
  // Autograd has to know of writes, and of views that someone else may write
  // through. Every other op skips its layers of the dispatcher.
  bool isTracked = !op.getWrites().empty() ||
                   (!op.getAliases().empty() &&
                    llvm::any_of(op.getResults(), [&](Value view) {
                      return visible.contains(aliasing.getStorage(view)) ||
                             !aliasing.getWriters(view).empty();
                    }));
  json::Object fields{{"schema", serializeText(op.getSchema())},
                      {"arguments", writeConstant(op.getArguments())},
                      {"autograd", op.getGrad() ? "record"
                                   : isTracked  ? "track"
                                                : "skip"}};
  if (op.getNumResults() > 1 || !op.getAbsent().empty())
    fields["absent"] = json::Array(op.getAbsent());
  // Nothing says that a custom operator's sizes do not depend on the data.
  if (!op.isKnown())
    fields["shapes"] =
        json::Array(llvm::map_range(op.getResultTypes(), [](Type type) {
          return json::Value(
              serializeExtents(cast<husk::TensorType>(type).getShape()));
        }));
  if (op.getRaw())
    fields["raw"] = true;
  if (op.getConstant())
    fields["constant"] = true;
  auto isInexact = [](Type type) {
    auto tensor = dyn_cast<husk::TensorType>(type);
    return tensor && !tensor.getElementType().isInteger();
  };
  // Such a result may have PyTorch's default dtype, which can change.
  if (op.getNumResults() && isInexact(op.getResult(0).getType()) &&
      llvm::none_of(op.getOperandTypes(), isInexact))
    fields["dtype"] = print(
        cast<husk::TensorType>(op.getResult(0).getType()).getElementType());
  writeEffects(op, fields);
  return fields;
}

json::Object FunctionWriter::writePack(PackOp op) {
  json::Object fields{{"index", op.getIndex()},
                      {"recipe", serializeText(op.getRecipe())},
                      {"rows", op.getType().getRows()},
                      {"columns", op.getType().getColumns()},
                      {"device", serializeText(op.getType().getDevice())},
                      {"planes", writeConstant(op.getPlanes())}};
  if (LayoutAttr layout = op.getLayoutAttr())
    fields["layout"] = layout.getValue().str();
  if (ObstacleAttr obstacle = op.getObstacleAttr())
    fields["obstacle"] = serializeText(obstacle.getText());
  return fields;
}

FailureOr<json::Object> FunctionWriter::writeInstruction(Operation *op) {
  using Fields = FailureOr<json::Object>;
  Fields fields =
      llvm::TypeSwitch<Operation *, Fields>(op)
          .Case([&](TorchOp op) { return writeCall(op); })
          .Case([&](PackOp op) { return writePack(op); })
          .Case([](ExtentOp op) {
            return json::Object{{"dim", op.getDim()},
                                {"stride", op.getStride()}};
          })
          .Case([](AssumeOp op) {
            return json::Object{{"message", serializeText(op.getMessage())}};
          })
          .Case([](AssumeValueOp op) {
            return json::Object{{"value", writeConstant(op.getValue())},
                                {"message", serializeText(op.getMessage())}};
          })
          .Case([](AllocOp op) {
            return json::Object{
                {"shape", serializeExtents(op.getType().getShape())},
                {"buffer", op.getBuffer()},
                {"device", serializeText(op.getType().getDevice())},
                {"dtype", print(op.getType().getElementType())}};
          })
          .Case([](LaunchOp op) {
            return json::Object{
                {"kernel", serializeText(op.getKernel().getLeafReference())},
                {"with_next", op.getWithNext()}};
          })
          .Case([](GPULaunchOp op) {
            return json::Object{
                {"kernel", serializeText(op.getKernel().getLeafReference())}};
          })
          .Case([](MapLaunchOp op) {
            json::Array views;
            for (Type view : op.getViews().getAsValueRange<TypeAttr>())
              views.push_back(serializeType(cast<husk::TensorType>(view)));
            return json::Object{
                {"kernel", serializeText(op.getKernel().getLeafReference())},
                {"offsets", json::Array(op.getOffsets())},
                {"views", std::move(views)}};
          })
          .Case([](CheckedCallOp op) {
            return json::Object{
                {"callees",
                 json::Array(llvm::map_range(
                     op.getCallees().getAsValueRange<FlatSymbolRefAttr>(),
                     serializeText))},
                {"limits", json::Array(op.getLimits())},
                {"unfused", serializeText(op.getUnfused().value_or(""))},
                {"sources", op.getSources().size()},
                {"weight_rows", op.getWeight().getType().getRows()},
                {"description", describe(op)}};
          })
          .Case([](arith::ConstantOp op) {
            return json::Object{{"value", writeConstant(op.getValue())}};
          })
          .Case<arith::CmpIOp, arith::CmpFOp>([](auto op) {
            return json::Object{
                {"predicate", stringifyEnum(op.getPredicate())}};
          })
          // A product without a kernel stays, so that its weight is measured.
          .Case<DequantMatmulOp, DequantRowsOp, MapOp, ItemOp, arith::AddIOp,
                arith::SubIOp, arith::MulIOp, arith::FloorDivSIOp,
                arith::MinSIOp, arith::MaxSIOp, arith::AndIOp, arith::OrIOp,
                arith::XOrIOp, arith::SIToFPOp, arith::AddFOp, arith::SubFOp,
                arith::MulFOp, arith::DivFOp>(
              [](auto) { return json::Object(); })
          .Default([](Operation *op) -> Fields {
            return op->emitOpError("is not an op that the runtime executes");
          });
  if (failed(fields))
    return failure();
  (*fields)["op"] = op->getName().getStringRef();
  (*fields)["in"] = getRegisters(op->getOperands());
  (*fields)["out"] = getRegisters(op->getResults());
  (*fields)["free"] = getDying(op);
  return fields;
}

FailureOr<json::Object> FunctionWriter::write() {
  // Guards on sizes come first, and then the packing, so that a program that
  // must be replaced stops before it has done anything.
  json::Array prologue, packs, instructions;
  for (Operation &op : body.without_terminator()) {
    FailureOr<json::Object> instruction = writeInstruction(&op);
    if (failed(instruction))
      return failure();
    if (isa<PackOp>(op) &&
        !llvm::all_of(op.getOperands(), llvm::IsaPred<BlockArgument>))
      return op.emitOpError("must take arguments of the function");
    bool isScalar = isa<ExtentOp, AssumeOp>(op) ||
                    isa<arith::ArithDialect>(op.getDialect());
    if (isScalar && instructions.empty())
      (*instruction)["free"] = json::Array();
    (isa<PackOp>(op)                    ? packs
     : isScalar && instructions.empty() ? prologue
                                        : instructions)
        .push_back(std::move(*instruction));
  }

  SmallVector<Value> written;
  for (Value argument : body.getArguments())
    if (!aliasing.getWriters(argument).empty())
      written.push_back(argument);
  return json::Object{
      {"registers", registers.size()},
      {"arguments", body.getNumArguments()},
      {"written", getRegisters(written)},
      {"prologue", std::move(prologue)},
      {"packs", std::move(packs)},
      {"body", std::move(instructions)},
      {"results", getRegisters(body.getTerminator()->getOperands())}};
}

json::Object husk::serializeType(husk::TensorType type) {
  return json::Object{{"dtype", print(type.getElementType())},
                      {"shape", serializeExtents(type.getShape())},
                      {"strides", serializeExtents(type.computeStrides())},
                      {"device", serializeText(type.getDevice())}};
}

FailureOr<json::Object> husk::serializeFunction(func::FuncOp function) {
  if (!function.getBody().hasOneBlock())
    return function.emitOpError("must have exactly one block");
  return FunctionWriter(function).write();
}
