// Generates the kernel for a chain of element-wise ops.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Kernels.h"
#include "Math.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"

#include <set>

using namespace mlir;
using namespace husk;

static Type getElement(Value tensor) {
  return cast<husk::TensorType>(tensor.getType()).getElementType();
}

namespace {

/// Computes in f32, and rounds after each op to that op's type, as eager does.
class MapKernel {
public:
  MapKernel(KernelBuilder &b, func::FuncOp body, int64_t lanes)
      : b(b), body(body), lanes(lanes),
        result(body.front().getTerminator()->getOperand(0)) {}

  void generate();

private:
  /// Some adjacent elements of a row. All positions that `step` can add to
  /// `first` lie in the same operand of every concatenation.
  struct Piece {
    int64_t first;
    Expr step;
    int64_t lanes;
  };

  void findRow(Expr row);
  void findCuts(Value value, int64_t start, std::set<int64_t> &cuts);
  /// Carries `carried` through a visit of each piece of a row of `value`.
  Exprs forPieces(Value value, Exprs carried,
                  function_ref<Exprs(Piece, Expr, Exprs)> visit);
  Expr evaluate(Value value, Piece piece);
  Expr compute(TorchOp op, RowOp kind, Piece piece);
  Expr reduce(TorchOp op, RowOp kind);
  Expr roundTo(Expr floats, Type type) {
    return b.widen(b.narrow(floats, type), type);
  }

  KernelBuilder &b;
  func::FuncOp body;
  int64_t lanes;
  Value result;
  /// For each argument and for the result: its buffer, and where the row
  /// starts.
  DenseMap<Value, std::pair<Expr, Expr>> rows;
  /// The values that have one element in a row.
  DenseMap<Value, Expr> scalars;
  /// What has been evaluated for the current piece, by value and first
  /// position.
  DenseMap<std::pair<Value, int64_t>, Expr> known;
};

} // namespace

void MapKernel::findRow(Expr row) {
  unsigned leading = getShape(result).size() - 1;
  Exprs indices(leading);
  for (unsigned dim = leading; dim-- > 0;) {
    Expr size = b.argument(2 + dim), outer = row / size;
    indices[dim] = getShape(result)[dim] == 1 ? b.index(0) : row - outer * size;
    row = getShape(result)[dim] == 1 ? row : outer;
  }
  SmallVector<Value> tensors(body.getArguments());
  tensors.push_back(result);
  unsigned next = 2 + leading, buffer = next + tensors.size() * leading;
  for (Value tensor : tensors) {
    Expr start = b.index(0);
    for (Expr index : indices)
      start = start + index * b.argument(next++);
    rows[tensor] = {b.argument(buffer++), start};
  }
}

void MapKernel::findCuts(Value value, int64_t start, std::set<int64_t> &cuts) {
  SetVector<std::pair<Value, int64_t>> places;
  places.insert({value, start});
  for (size_t next = 0; next < places.size(); ++next) {
    auto [own, first] = places[next];
    cuts.insert(first);
    auto op = own.getDefiningOp<TorchOp>();
    if (!op || getWidth(own) == 1)
      continue;
    for (Value operand : op.getOperands()) {
      places.insert({operand, first});
      first += classifyRowOp(op) == RowOp::Cat ? getWidth(operand) : 0;
    }
  }
}

Exprs MapKernel::forPieces(Value value, Exprs carried,
                           function_ref<Exprs(Piece, Expr, Exprs)> visit) {
  std::set<int64_t> cuts = {getWidth(value)};
  findCuts(value, 0, cuts);
  auto visitPiece = [&](Piece piece, Exprs values) {
    known.clear();
    return visit(piece, evaluate(value, piece), std::move(values));
  };
  for (auto [first, end] : llvm::zip(cuts, llvm::drop_begin(cuts))) {
    int64_t whole = (end - first) / lanes * lanes;
    if (whole)
      carried =
          b.loop(b.index(0), b.index(whole), lanes, carried,
                 [&](Expr step, Exprs values) {
                   return visitPiece({first, step, lanes}, std::move(values));
                 });
    if (int64_t rest = end - first - whole)
      carried = visitPiece({first + whole, b.index(0), rest}, carried);
  }
  return carried;
}

Expr MapKernel::evaluate(Value value, Piece piece) {
  if (Expr scalar = scalars.lookup(value))
    return b.splat(scalar, piece.lanes);
  if (Expr earlier = known.lookup({value, piece.first}))
    return earlier;
  Expr floats;
  if (auto op = value.getDefiningOp<TorchOp>()) {
    floats =
        roundTo(compute(op, classifyRowOp(op).value_or(RowOp::Copy), piece),
                getElement(value));
  } else {
    auto [buffer, start] = rows.lookup(value);
    floats =
        b.widen(b.load(buffer, start + piece.step + piece.first, piece.lanes),
                getElement(value));
  }
  return known[{value, piece.first}] = floats;
}

Expr MapKernel::compute(TorchOp op, RowOp kind, Piece piece) {
  using enum RowOp;
  if (kind == Cat) {
    auto operand = op.getOperands().begin();
    for (; piece.first >= getWidth(*operand); ++operand)
      piece.first -= getWidth(*operand);
    return evaluate(*operand, piece);
  }
  auto getOperand = [&](unsigned position) {
    TensorValue tensor = op.getTensor(position);
    Expr operand =
        tensor ? evaluate(tensor, piece)
               : b.constant(VectorType::get(piece.lanes, b.getF32Type()),
                            getNumber(op, position).value_or(0));
    // PyTorch keeps a scalar in f32 only if it is the second of two factors.
    Type type = getElement(op.getResult(0));
    bool isRounded = kind <= Sub || (kind <= Div && position == 0);
    return isRounded && !(tensor && getElement(tensor) == type)
               ? roundTo(operand, type)
               : operand;
  };
  Expr x = getOperand(0), one = x.like(1.0), minusOne = x.like(-1.0);
  switch (kind) {
  case Add:
    return x + getOperand(1);
  case Sub:
    return x - getOperand(1);
  case Mul:
    return x * getOperand(1);
  case Div:
    return x / getOperand(1);
  case Pow:
    return getNumber(op, 1) == 2 ? x * x : x * x * x;
  case Neg:
    return x * minusOne;
  case Sqrt:
    return computeSqrt(b, x);
  case Rsqrt:
    return one / computeSqrt(b, x);
  case Exp:
    return computeExp(b, x);
  case Tanh:
    return computeTanh(b, x);
  case Sigmoid:
    return one / (one + computeExp(b, x * minusOne));
  case Activate:
    return computeActivation(b, *getActivation(op), x);
  default:
    return x;
  }
}

Expr MapKernel::reduce(TorchOp op, RowOp kind) {
  Type f32 = b.getF32Type();
  // Turning four sums round keeps each from waiting for the one before, and
  // from growing long.
  Exprs sums(4, b.constant(VectorType::get(lanes, f32), 0));
  Value operand = op.getOperand(0);
  sums = forPieces(operand, sums, [&](Piece piece, Expr floats, Exprs own) {
    auto padded = llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) {
      return std::min(lane, piece.lanes);
    });
    own.push_back(own.front() + floats.shuffle(floats.like(0.0), padded));
    return Exprs(llvm::drop_begin(own));
  });
  Expr sum = sumLanes(b, (sums[0] + sums[1]) + (sums[2] + sums[3]));
  if (kind == RowOp::Mean)
    sum = sum / sum.like(static_cast<double>(getWidth(operand)));
  return roundTo(b.splat(sum, 1), getElement(op.getResult(0)))[0];
}

void MapKernel::generate() {
  b.loop(b.argument(0), b.argument(1), 1, [&](Expr row) {
    findRow(row);
    SmallVector<Value> values(body.getArguments());
    for (TorchOp op : body.getOps<TorchOp>())
      values.push_back(op.getResult(0));
    for (Value value : values) {
      if (getWidth(value) != 1)
        continue;
      auto op = value.getDefiningOp<TorchOp>();
      RowOp kind = op ? classifyRowOp(op).value_or(RowOp::Copy) : RowOp::Copy;
      known.clear();
      Expr scalar = kind == RowOp::Sum || kind == RowOp::Mean
                        ? reduce(op, kind)
                        : evaluate(value, {0, b.index(0), 1})[0];
      scalars[value] = scalar;
    }
    forPieces(result, {}, [&](Piece piece, Expr floats, const Exprs &) {
      auto [buffer, start] = rows.lookup(result);
      b.store(b.narrow(floats, getElement(result)), buffer,
              start + piece.step + piece.first);
      return Exprs();
    });
  });
}

LogicalResult husk::generateMapKernel(ModuleOp module, StringRef name,
                                      func::FuncOp body,
                                      const VectorUnit &unit) {
  if (!body.getBody().hasOneBlock())
    return body.emitOpError("must have exactly one block");
  for (Operation &op : body.front().without_terminator())
    if (!isa<TorchOp>(op) || !classifyRowOp(cast<TorchOp>(op)))
      return op.emitOpError("can't be a part of a husk.map");
  Value result = body.front().getTerminator()->getOperand(0);
  if (!result.getDefiningOp() || getShape(result).empty())
    return body.emitOpError("must compute rows");

  SmallVector<Type> buffers;
  for (Value tensor :
       llvm::concat<Value>(ValueRange(body.getArguments()), ValueRange(result)))
    buffers.push_back(KernelBuilder::getStorageType(getElement(tensor)));
  unsigned leading = getShape(result).size() - 1;
  KernelBuilder b(module, name, unit, 2 + leading * (1 + buffers.size()),
                  buffers);
  MapKernel(b, body, unit.lanes).generate();
  return success();
}
