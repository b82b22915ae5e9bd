// What a husk.decode may contain.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Verification.h"
#include "husk/Dialect/Husk/IR/Elements.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"
#include "mlir/Interfaces/FunctionInterfaces.h"

using namespace mlir;
using namespace husk;

static bool isFloat8(Type type) {
  return type.isFloat() && type.getIntOrFloatBitWidth() == 8;
}

static bool isElement(Type type) {
  return isActivationType(type) || type.isF64() || isFloat8(type) ||
         (type.isSignlessInteger() &&
          llvm::is_contained({1U, 8U, 16U, 32U, 64U},
                             type.getIntOrFloatBitWidth()));
}

RankedTensorType DecodeOp::getBodyType(husk::TensorType tensor) {
  Type element = makeSignless(tensor.getElementType());
  if (!isElement(element) || tensor.getNeg() || !tensor.hasStaticShape() ||
      tensor.getNumElements() == 0 || tensor.getNumElements() > kMaxElements)
    return {};
  return RankedTensorType::get(tensor.getShape(), element);
}

/// For an op that gives an index.
static bool isIndexArithmetic(Operation *op) {
  APInt constant;
  return isa<PositionOp, arith::ConstantOp, arith::AddIOp>(op) ||
         (isa<arith::MulIOp, arith::DivUIOp, arith::RemUIOp>(op) &&
          matchPattern(op->getOperand(1), m_ConstantInt(&constant)) &&
          (isa<arith::MulIOp>(op) || constant.isStrictlyPositive()));
}

bool DecodeOp::takes(Operation *op) {
  using namespace math;
  if (op->getNumResults() != 1)
    return false;
  Type type = op->getResult(0).getType();
  if (type.isIndex())
    return isIndexArithmetic(op);
  if (!isElement(type))
    return false;
  if (isa<tensor::ExtractOp, arith::ConstantOp, arith::SelectOp,
          arith::BitcastOp>(op))
    return true;
  if (isa<MathDialect>(op->getDialect()))
    return isa<AbsIOp>(op) ||
           (type.isF32() &&
            isa<AbsFOp, CopySignOp, SqrtOp, PowFOp, ExpOp, Exp2Op, ExpM1Op,
                LogOp, Log2Op, Log1pOp, SinOp, CosOp, TanOp, AsinOp, AtanOp,
                AcosOp, SinhOp, CoshOp, TanhOp, AsinhOp, AtanhOp, ErfOp, ErfcOp,
                RoundEvenOp, CeilOp, TruncOp, FloorOp>(op));
  // A kernel imports nothing, and rounds to no float of 8 bits.
  return isa<arith::ArithDialect>(op->getDialect()) && !isFloat8(type) &&
         !isa<arith::RemFOp, arith::IndexCastOp>(op);
}

LogicalResult DecodeOp::verifySymbolUses(SymbolTableCollection &symbols) {
  return success(!getUnfused() ||
                 lookupOrComplain<FunctionOpInterface>(
                     *this, symbols, getUnfusedAttr(), "a function"));
}

LogicalResult DecodeOp::verifyRegions() {
  husk::TensorType input = getInput().getType();
  Type element = getType().getElementType();
  SmallVector<int64_t> shape(input.getShape());
  bool fits = isActivationType(element);
  if (isLookup()) {
    fits &= input.getElementType().isSignlessInteger(64);
    shape.push_back(getSize(1));
  } else {
    fits &= input.getElementType() == element && !shape.empty() &&
            succeeded(verifyCompatibleDims({shape.pop_back_val(), getSize(1)}));
    shape.push_back(getSize(0));
  }
  if (!fits || failed(verifyCompatibleShape(shape, getType().getShape())) ||
      getType() != input.getDense(getType().getShape(), element))
    return emitOpError("can't make ") << getType() << " from " << input;
  if (getEnds() && failed(verifyRouting(*this, input, getEnds().getType())))
    return failure();
  if (getSize(0) > kMaxElements / getSize(1) / getNumMatrices())
    return emitOpError("takes a weight of less than 2^31 elements");

  SmallVector<Type> arguments(2, IndexType::get(getContext()));
  for (Type type : getTensors().getTypes()) {
    auto tensor = cast<husk::TensorType>(type);
    arguments.push_back(getBodyType(tensor));
    if (!arguments.back() || tensor.getDevice() != input.getDevice())
      return emitOpError("can't read ") << tensor << " in its kernel";
  }
  Block &body = getBody().front();
  if (!llvm::equal(body.getArgumentTypes(), arguments))
    return emitOpError("needs a body that takes ") << arguments;
  auto yield = dyn_cast<YieldOp>(body.back());
  if (!yield || yield.getNumOperands() != 1 ||
      !yield.getOperand(0).getType().isF32())
    return emitOpError("needs a body that yields f32");
  for (Operation &op : body.without_terminator())
    if (!takes(&op))
      return op.emitOpError("can't be a part of a husk.decode in this form");
  return success();
}
