// The operators that the body of a `husk.map` may have.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace husk;

std::optional<Activation> husk::getActivation(TorchOp op) {
  using enum Activation;
  if (op.getSchema() == "aten::gelu")
    return op.getArgument(1) ==
                   OpFoldResult(StringAttr::get(op.getContext(), "tanh"))
               ? GeluTanh
               : Gelu;
  return llvm::StringSwitch<std::optional<Activation>>(op.getSchema())
      .Case("aten::relu", Relu)
      .Case("aten::silu", Silu)
      .Default(std::nullopt);
}

std::optional<RowOp> husk::findRowOpKind(TorchOp op) {
  using enum RowOp;
  if (getActivation(op))
    return Activate;
  return llvm::StringSwitch<std::optional<RowOp>>(op.getSchema())
      .Cases({"aten::add.Tensor", "aten::add.Scalar"}, Add)
      .Cases({"aten::sub.Tensor", "aten::sub.Scalar"}, Sub)
      .Cases({"aten::mul.Tensor", "aten::mul.Scalar"}, Mul)
      .Cases({"aten::div.Tensor", "aten::div.Scalar"}, Div)
      .Case("aten::pow.Tensor_Scalar", Pow)
      .Cases({"aten::_to_copy", "aten::clone"}, Copy)
      .Case("aten::neg", Neg)
      .Case("aten::sqrt", Sqrt)
      .Case("aten::rsqrt", Rsqrt)
      .Case("aten::exp", Exp)
      .Case("aten::tanh", Tanh)
      .Case("aten::sigmoid", Sigmoid)
      .Case("aten::sum.dim_IntList", Sum)
      .Case("aten::mean.dim", Mean)
      .Case("aten::cat", Cat)
      .Default(std::nullopt);
}

/// Floats on the CPU, in rows of a known width whose elements are adjacent.
static bool hasPlainRows(Value value) {
  auto type = dyn_cast<husk::TensorType>(value.getType());
  return type && isActivationType(type.getElementType()) &&
         type.getDevice() == "cpu" && !type.getNeg() && getWidth(value) > 0 &&
         (getWidth(value) == 1 || type.computeStrides().back() == 1);
}

std::optional<RowOp> husk::classifyRowOp(TorchOp op) {
  std::optional<RowOp> kind = findRowOpKind(op);
  if (!kind || op.getGrad() || op.getRaw() || op.getOrdered() ||
      op.getConstant() || op.getNumResults() != 1 || op.getNumOperands() == 0 ||
      !op.getAliases().empty() || !hasPlainRows(op.getResult(0)) ||
      !llvm::all_of(op.getOperands(), hasPlainRows))
    return std::nullopt;
  auto type = cast<husk::TensorType>(op.getResult(0).getType());
  auto getConstant = [&](unsigned position) {
    return dyn_cast_if_present<Attribute>(op.getArgument(position));
  };
  auto isLast = [&](Attribute dim) {
    auto number = dyn_cast_if_present<IntegerAttr>(dim);
    return number &&
           (number.getInt() == -1 || number.getInt() == type.getRank() - 1);
  };
  auto isOperand = [&](unsigned position) {
    return op.getTensor(position) || getNumber(op, position);
  };

  bool fits = static_cast<bool>(op.getTensor(0));
  if (*kind <= RowOp::Div) {
    fits = isOperand(0) && isOperand(1) && getNumber(op, 2, 1) == 1;
  } else if (kind == RowOp::Pow) {
    fits &= getNumber(op, 1) == 2 || getNumber(op, 1) == 3;
  } else if (kind == RowOp::Sum || kind == RowOp::Mean) {
    auto dims = dyn_cast_if_present<ArrayAttr>(getConstant(1));
    fits &= dims && dims.size() == 1 && isLast(dims[0]) &&
            getNumber(op, 2) == 1 && !op.getArgument(3);
  } else if (kind == RowOp::Cat) {
    fits = isLast(getConstant(1));
  }
  return fits ? kind : std::nullopt;
}

std::optional<SmallVector<int64_t>> husk::findDimOrder(husk::TensorType type) {
  auto order = llvm::to_vector(llvm::seq(type.getRank()));
  if (type.isContiguous())
    return order;
  ArrayRef<int64_t> shape = type.getShape(), strides = type.getStrides();
  // Where a dimension of size 1 goes does not matter, and an unknown stride
  // steps over an unknown size.
  auto getKey = [&](int64_t dim) {
    return shape[dim] == 1                       ? INT64_MAX
           : ShapedType::isDynamic(strides[dim]) ? INT64_MAX - 1
                                                 : strides[dim];
  };
  llvm::stable_sort(
      order, [&](int64_t a, int64_t b) { return getKey(a) > getKey(b); });
  int64_t expected = 1, unknown = 0;
  for (int64_t dim : llvm::reverse(order)) {
    if (shape[dim] == 1)
      continue;
    unknown += ShapedType::isDynamic(expected);
    if (strides[dim] != expected || unknown > 1)
      return std::nullopt;
    expected = ShapedType::isStaticShape({expected, shape[dim]})
                   ? expected * shape[dim]
                   : ShapedType::kDynamic;
  }
  if (order.back() != type.getRank() - 1)
    return std::nullopt;
  return order;
}
