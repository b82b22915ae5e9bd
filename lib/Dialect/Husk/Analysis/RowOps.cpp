// The operators that can become a part of a `husk.map`.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"

using namespace mlir;
using namespace husk;

/// Floats or codes in rows of a known width whose elements are adjacent.
static bool hasPlainRows(Value value) {
  auto type = dyn_cast<husk::TensorType>(value.getType());
  return type && isRowElement(type.getElementType()) && !type.getNeg() &&
         getWidth(value) > 0 &&
         (getWidth(value) == 1 || type.computeStrides().back() == 1);
}

/// Whether the argument at `position` is the last dimension, or a list of it.
static bool isLastDim(TorchOp op, unsigned position, int64_t rank) {
  SmallVector<OpFoldResult> dims = op.getList(position);
  auto dim = dims.size() == 1 ? dyn_cast_if_present<IntegerAttr>(
                                    dyn_cast_if_present<Attribute>(dims[0]))
                              : IntegerAttr();
  return dim && (dim.getInt() == -1 || dim.getInt() == rank - 1);
}

static bool hasCodes(Value tensor) {
  return isCodeType(cast<husk::TensorType>(tensor.getType()).getElementType());
}

/// Whether `op` makes codes of floats that a clamp has brought into their
/// range. What a cast does with others differs between releases and devices.
static bool isQuantization(TorchOp op) {
  using enum Meaning;
  auto source = op.getOperand(0).getDefiningOp<TorchOp>();
  while (source && source.getNumOperands() == 1 &&
         !hasCodes(source.getOperand(0)) &&
         llvm::is_contained({Round, Floor, Reshape}, source.getMeaning()))
    source = source.getOperand(0).getDefiningOp<TorchOp>();
  if (op.getMeaning() != Convert || !source || source.getMeaning() != Clamp ||
      hasCodes(op.getOperand(0)))
    return false;
  auto type = dyn_cast<FloatType>(
      cast<husk::TensorType>(op.getResult(0).getType()).getElementType());
  double most =
      type ? APFloat::getLargest(type.getFloatSemantics()).convertToDouble()
           : INT8_MAX;
  std::optional<double> low = getNumber(source, 1), high = getNumber(source, 2);
  return low && high && *low >= (type ? -most : INT8_MIN) && *low <= *high &&
         *high <= most;
}

bool husk::isReduction(TorchOp op) {
  using enum Meaning;
  return llvm::is_contained({Sum, Mean, Max, Min, Softmax, LayerNorm},
                            op.getMeaning());
}

/// On a GPU one block takes all of a row that it reduces.
static bool suitsDevice(TorchOp op) {
  constexpr int64_t kMaxReducedWidth = 1 << 16;
  auto getDevice = [](Value tensor) {
    return cast<husk::TensorType>(tensor.getType()).getDevice();
  };
  StringRef device = getDevice(op.getResult(0));
  return llvm::all_of(op.getOperands(),
                      [&](Value own) { return getDevice(own) == device; }) &&
         (device == "cpu" ||
          (isGPU(device) && (!isReduction(op) ||
                             getWidth(op.getOperand(0)) <= kMaxReducedWidth)));
}

bool husk::isDecodingAttention(Value query, Value keys, Value values,
                               Value mask, husk::TensorType result) {
  using enum AttentionOp::Dim;
  constexpr int64_t kMaxQueries = 8, kMaxWidth = 256, kVectorBits = 128;
  auto type = cast<husk::TensorType>(keys.getType());
  Type element = type.getElementType();
  if (!isGPU(type.getDevice()) || !isActivationType(element) ||
      !type.isContiguous() || values.getType() != type ||
      result.getShape() != getShape(query))
    return false;
  if (auto own =
          mask ? cast<husk::TensorType>(mask.getType()) : husk::TensorType())
    if (own.getRank() == 0 || own.getDevice() != type.getDevice() ||
        (own.getElementType() != element &&
         !own.getElementType().isInteger(1)) ||
        ShapedType::isDynamicShape(own.getShape().drop_back().take_back(2)))
      return false;
  ArrayRef<int64_t> sizes = result.getShape();
  std::optional<SmallVector<int64_t>> order = findDimOrder(result);
  int64_t lanes = std::max(kVectorBits / element.getIntOrFloatBitWidth(),
                           sizes[Width] > kMaxWidth / 2 ? 8 : int64_t{1});
  return order && order->front() == Batch &&
         sizes[Batch] == type.getShape()[Batch] && type.getShape()[Rows] != 0 &&
         sizes[Rows] > 0 && sizes[Rows] <= kMaxQueries &&
         sizes[Width] == getWidth(type) && sizes[Width] > 0 &&
         sizes[Width] <= kMaxWidth && sizes[Width] % lanes == 0;
}

bool husk::isRowOp(TorchOp op) {
  using enum Meaning;
  if (op.getGrad() || op.getRaw() || op.getOrdered() || op.getConstant() ||
      op.getNumResults() == 0 || !op.getResults().drop_front().use_empty() ||
      op.getNumOperands() == 0 || !op.getAliases().empty() ||
      !hasPlainRows(op.getResult(0)) ||
      !llvm::all_of(op.getOperands(), hasPlainRows) || !suitsDevice(op))
    return false;
  if (hasCodes(op.getResult(0)))
    return isQuantization(op);
  int64_t rank = std::ssize(getShape(op.getResult(0)));
  auto isOperand = [&](unsigned position) {
    return op.getTensor(position) || getNumber(op, position);
  };
  switch (op.getMeaning()) {
  case Add:
  case Sub:
  case Rsub:
  case Mul:
    return isOperand(0) && isOperand(1) && getNumber(op, 2, 1) == 1;
  case Div:
    return isOperand(0) && isOperand(1) && !op.getArgument(2);
  case Pow:
    return op.getTensor(0) && (getNumber(op, 1) == 2 || getNumber(op, 1) == 3);
  case Minimum:
  case Maximum:
  case ClampAbove:
    return op.getTensor(0) && isOperand(1);
  case Clamp:
    return op.getTensor(0) &&
           llvm::all_of(std::array{1U, 2U}, [&](unsigned bound) {
             return !op.getArgument(bound) || isOperand(bound);
           });
  case Round:
    return op.getTensor(0) && !op.getArgument(1);
  case Zeros: // What a row's least or greatest is compared with.
    return op.getSchema() == aten::ZerosLike && getWidth(op.getResult(0)) == 1;
  case Floor:
  case Convert:
  case Neg:
  case Abs:
  case Sqrt:
  case Rsqrt:
  case Reciprocal:
  case Exp:
  case Tanh:
  case Sigmoid:
  case Relu:
  case Silu:
  case Gelu:
    return static_cast<bool>(op.getTensor(0));
  case Sum:
  case Mean:
  case Max:
  case Min:
    return op.getTensor(0) && isLastDim(op, 1, rank) && getNumber(op, 2) == 1 &&
           !op.getArgument(3);
  case Softmax:
    return op.getTensor(0) && isLastDim(op, 1, rank);
  case LayerNorm:
    return op.getTensor(0) && op.getList(1).size() == 1 && getNumber(op, 4);
  case Cat:
    return isLastDim(op, 1, rank);
  default:
    return false;
  }
}
