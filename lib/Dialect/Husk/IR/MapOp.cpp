// What a husk.map may contain.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Verification.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace husk;

LogicalResult husk::verifyViews(Operation *op, ValueRange inputs,
                                ArrayRef<int64_t> offsets, ArrayAttr views) {
  if (offsets.size() != inputs.size() || views.size() != inputs.size())
    return op->emitOpError("needs an offset and a view for each input");
  for (auto [input, offset, type] :
       llvm::zip(inputs, offsets, views.getAsValueRange<TypeAttr>())) {
    auto base = cast<husk::TensorType>(input.getType());
    auto view = dyn_cast<husk::TensorType>(type);
    if (!view || view.getElementType() != base.getElementType())
      return op->emitOpError("can't view ") << base << " as " << type;
    if (offset == -1)
      continue;
    SmallVector<int64_t> strides = view.computeStrides();
    bool fits = offset >= 0 && base.hasStaticShape() && view.hasStaticShape() &&
                llvm::all_of(strides, [](int64_t step) { return step >= 0; });
    int64_t last = offset;
    for (auto [size, stride] : llvm::zip(view.getShape(), strides))
      last += fits ? (size - 1) * stride : 0;
    if (!fits || last >= base.getNumElements())
      return op->emitOpError("can't find ")
             << view << " at " << offset << " in " << base;
  }
  return success();
}

Type MapOp::getRowType(husk::TensorType tensor) {
  int64_t width = getWidth(tensor);
  return width == 1 ? tensor.getElementType()
                    : VectorType::get(width, tensor.getElementType());
}

static bool isRow(Type type) {
  auto vector = dyn_cast<VectorType>(type);
  Type element = getElementTypeOrSelf(type);
  return (vector ? vector.getRank() == 1 && !vector.isScalable()
                 : type == element) &&
         (isRowElement(element) || element.isInteger(1));
}

static bool isF32(Type type) { return getElementTypeOrSelf(type).isF32(); }

static bool isAllowed(Operation *op) {
  using enum vector::CombiningKind;
  return llvm::TypeSwitch<Operation *, bool>(op)
      .Case<arith::SelectOp, vector::InsertStridedSliceOp>(
          [](auto) { return true; })
      .Case([](arith::ExtFOp cast) { return isF32(cast.getType()); })
      .Case([](arith::TruncFOp cast) {
        return !cast.getRoundingmode() && isF32(cast.getIn().getType());
      })
      .Case([](arith::SIToFPOp cast) {
        return isF32(cast.getType()) &&
               isCodeType(getElementTypeOrSelf(cast.getIn()));
      })
      .Case([](arith::FPToSIOp cast) {
        return isF32(cast.getIn().getType()) &&
               isCodeType(getElementTypeOrSelf(cast.getType()));
      })
      .Case([](arith::ConstantOp constant) {
        return isa<FloatAttr, BoolAttr, SplatElementsAttr>(constant.getValue());
      })
      .Case([](vector::BroadcastOp broadcast) {
        return !isa<VectorType>(broadcast.getSourceType());
      })
      .Case([](vector::ReductionOp reduction) {
        return isF32(reduction.getType()) && !reduction.getAcc() &&
               llvm::is_contained({ADD, MAXIMUMF}, reduction.getKind());
      })
      .Case<arith::AddFOp, arith::SubFOp, arith::MulFOp, arith::DivFOp,
            arith::NegFOp, arith::CmpFOp, math::AbsFOp, math::SqrtOp,
            arith::MinimumFOp, arith::MaximumFOp, math::RoundEvenOp,
            math::FloorOp, math::ExpOp, math::TanhOp, math::ErfcOp>(
          [](Operation *own) { return isF32(own->getOperand(0).getType()); })
      .Default(false);
}

/// Whether a kernel can take the rows of `view` for those of `result`.
static bool hasRowsFor(husk::TensorType view, husk::TensorType result) {
  bool fits = isRowElement(view.getElementType()) && getWidth(view) > 0 &&
              view.getRank() <= result.getRank() &&
              view.getDevice() == result.getDevice() &&
              (getWidth(view) == 1 || view.computeStrides().back() == 1);
  for (auto [size, wanted] :
       llvm::drop_begin(llvm::zip(llvm::reverse(view.getShape()),
                                  llvm::reverse(result.getShape())),
                        fits && view.getRank() > 0))
    fits &= size == 1 || succeeded(verifyCompatibleDims({size, wanted}));
  return fits;
}

LogicalResult MapOp::verifyRegions() {
  if (failed(verifyViews(*this, getInputs(), getOffsets(), getViews())))
    return failure();
  if (getType().getRank() == 0 || !hasRowsFor(getType(), getType()))
    return emitOpError("gives contiguous rows of floats or codes and of a "
                       "known width, not ")
           << getType();
  SmallVector<Type> rows;
  for (unsigned input : llvm::seq(getNumOperands())) {
    if (!hasRowsFor(getView(input), getType()))
      return emitOpError("can't take the rows of ")
             << getView(input) << " for " << getType();
    rows.push_back(getRowType(getView(input)));
  }

  Block &body = getBody().front();
  if (!llvm::equal(body.getArgumentTypes(), rows))
    return emitOpError("needs a body that takes ") << rows;
  auto yield = dyn_cast<YieldOp>(body.back());
  if (!yield || yield.getNumOperands() != 1 ||
      getYielded().getType() != getRowType(getType()))
    return emitOpError("needs a body that yields ") << getRowType(getType());
  for (Operation &op : body.without_terminator())
    if (!isAllowed(&op) || !llvm::all_of(op.getResultTypes(), isRow))
      return op.emitOpError("can't be a part of a husk.map in this form");
  return success();
}
