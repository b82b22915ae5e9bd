// Turns the body of a husk.map into loops over a row, for any target.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/MapGenerator.h"
#include "Common/Functions.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

#include <set>

using namespace mlir;
using namespace husk;
using Piece = MapTarget::Piece;

static int64_t getRowWidth(Value row) {
  auto vector = dyn_cast<VectorType>(row.getType());
  return vector ? vector.getNumElements() : 1;
}

static int64_t getOffset(vector::InsertStridedSliceOp op) {
  return cast<IntegerAttr>(op.getOffsets()[0]).getInt();
}

/// The positions in `row` where some concatenation goes over to another part,
/// and its two ends. No piece crosses one.
static std::set<int64_t> findCuts(Value row) {
  std::set<int64_t> cuts;
  SetVector<std::pair<Value, int64_t>> places;
  places.insert({row, 0});
  for (size_t next = 0; next < places.size(); ++next) {
    auto [value, start] = places[next];
    if (!isa<VectorType>(value.getType()) && value != row)
      continue;
    cuts.insert({start, start + getRowWidth(value)});
    if (auto insert = value.getDefiningOp<vector::InsertStridedSliceOp>()) {
      places.insert({insert.getValueToStore(), start + getOffset(insert)});
      places.insert({insert.getDest(), start});
    } else if (Operation *op = value.getDefiningOp();
               op && isa<VectorType>(value.getType())) {
      for (Value operand : op->getOperands())
        places.insert({operand, start});
    }
  }
  return cuts;
}

namespace {

struct RowGenerator {
  RowGenerator(ExprBuilder &b, MapTarget &target) : b(b), target(target) {}
  void generate(MapOp op);

  /// Carries `carried` through a visit of each piece of `row`, with its values.
  Exprs forPieces(Value row, Exprs carried,
                  function_ref<Exprs(Piece, Expr, Exprs)> visit);
  Expr evaluate(Value row, Piece piece);
  Expr compute(Operation *op, Piece piece);
  Expr makeConstant(arith::ConstantOp op, int64_t lanes);
  Expr reduce(vector::ReductionOp op);
  Expr widen(Expr stored, Type type);
  Expr narrow(Expr floats, Type type);

  ExprBuilder &b;
  MapTarget &target;
  /// What is no vector is computed once for the row, in one lane.
  DenseMap<Value, Expr> scalars;
  /// What the current piece has evaluated, by row and first position.
  DenseMap<std::pair<Value, int64_t>, Expr> known;
};

} // namespace

Exprs RowGenerator::forPieces(Value row, Exprs carried,
                              function_ref<Exprs(Piece, Expr, Exprs)> visit) {
  std::set<int64_t> cuts = findCuts(row);
  for (auto [first, end] : llvm::zip(cuts, llvm::drop_begin(cuts)))
    carried =
        target.forPieces(first, end, carried, [&](Piece piece, Exprs own) {
          known.clear();
          return visit(piece, evaluate(row, piece), std::move(own));
        });
  return carried;
}

Expr RowGenerator::evaluate(Value row, Piece piece) {
  if (Expr scalar = scalars.lookup(row))
    return b.splat(scalar[0], piece.lanes);
  if (Expr earlier = known.lookup({row, piece.first}))
    return earlier;
  auto argument = dyn_cast<BlockArgument>(row);
  Expr values = argument ? target.load(argument.getArgNumber(), piece)
                         : compute(row.getDefiningOp(), piece);
  return known[{row, piece.first}] = values;
}

Expr RowGenerator::makeConstant(arith::ConstantOp op, int64_t lanes) {
  Attribute value = op.getValue();
  if (auto splat = dyn_cast<SplatElementsAttr>(value))
    value = splat.getSplatValue<Attribute>();
  if (auto flag = dyn_cast<BoolAttr>(value))
    return b.constant(VectorType::get(lanes, b.getI1Type()), -flag.getValue());
  if (auto code = dyn_cast<IntegerAttr>(value))
    return b.constant(VectorType::get(lanes, code.getType()),
                      static_cast<double>(code.getInt()));
  return narrow(b.constant(VectorType::get(lanes, b.getF32Type()),
                           cast<FloatAttr>(value).getValueAsDouble()),
                getElementTypeOrSelf(op.getType()));
}

Expr RowGenerator::widen(Expr stored, Type type) {
  if (type.isInteger())
    return stored.convert(b.getI32Type()).convert(b.getF32Type());
  return isCodeType(type) ? widenFloat8(b, stored, cast<FloatType>(type))
                          : target.widen(stored, type);
}

Expr RowGenerator::narrow(Expr floats, Type type) {
  if (type.isInteger())
    return floats.convert(b.getI32Type()).convert(type);
  return isCodeType(type) ? roundToFloat8(b, floats, cast<FloatType>(type))
                          : target.narrow(floats, type);
}

Expr RowGenerator::compute(Operation *op, Piece piece) {
  auto getOperand = [&] { return evaluate(op->getOperand(0), piece); };
  return llvm::TypeSwitch<Operation *, Expr>(op)
      .Case(
          [&](arith::ConstantOp own) { return makeConstant(own, piece.lanes); })
      .Case([&](vector::BroadcastOp) { return getOperand(); })
      .Case([&](vector::InsertStridedSliceOp own) {
        Piece within = piece;
        within.first -= getOffset(own);
        bool isInside = within.first >= 0 &&
                        within.first < getRowWidth(own.getValueToStore());
        return isInside ? evaluate(own.getValueToStore(), within)
                        : evaluate(own.getDest(), piece);
      })
      .Case<arith::ExtFOp, arith::SIToFPOp>([&](auto own) {
        return widen(getOperand(), getElementTypeOrSelf(own.getIn()));
      })
      .Case<arith::TruncFOp, arith::FPToSIOp>([&](auto own) {
        return narrow(getOperand(), getElementTypeOrSelf(own.getOut()));
      })
      .Case([&](math::RoundEvenOp) { return computeRound(b, getOperand()); })
      .Case([&](math::FloorOp) { return computeFloor(b, getOperand()); })
      .Case([&](math::AbsFOp) {
        return (getOperand().bitcast(b.getI32Type()) & INT32_MAX)
            .bitcast(b.getF32Type());
      })
      .Case([&](math::SqrtOp) { return computeSqrt(b, getOperand()); })
      .Case([&](math::ExpOp) { return computeExp(b, getOperand()); })
      .Case([&](math::TanhOp) { return computeTanh(b, getOperand()); })
      .Case([&](math::ErfcOp) { return computeErfc(b, getOperand()); })
      .Default([&](Operation *) {
        // The arith dialect takes a piece as it takes a row.
        auto operands = llvm::map_to_vector(op->getOperands(), [&](Value row) {
          return Value(evaluate(row, piece));
        });
        Operation *copy = b.clone(*op);
        copy->setOperands(operands);
        copy->getResult(0).setType(
            isa<arith::CmpFOp>(op) ? VectorType::get(piece.lanes, b.getI1Type())
                                   : operands.back().getType());
        return b.wrap(copy->getResult(0));
      });
}

Expr RowGenerator::reduce(vector::ReductionOp op) {
  bool isSum = op.getKind() == vector::CombiningKind::ADD;
  auto combine = [&](Expr lhs, Expr rhs) {
    return isSum ? lhs + rhs : lhs.max(rhs);
  };
  int64_t lanes = target.getLanes();
  double neutral = isSum ? 0 : -std::numeric_limits<double>::infinity();
  // Turning four results round keeps each from waiting for the one before, and
  // a sum from growing long.
  Exprs parts(4, b.constant(VectorType::get(lanes, b.getF32Type()), neutral));
  parts = forPieces(
      op.getVector(), parts, [&](Piece piece, Expr floats, Exprs own) {
        auto padded = llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) {
          return std::min(lane, piece.lanes);
        });
        own.push_back(
            combine(own.front(), floats.shuffle(floats.like(neutral), padded)));
        return Exprs(llvm::drop_begin(own));
      });
  return target.reduceLanes(
      isSum ? MapTarget::Reduction::Sum : MapTarget::Reduction::Maximum,
      combine(combine(parts[0], parts[1]), combine(parts[2], parts[3])));
}

void RowGenerator::generate(MapOp op) {
  SmallVector<Value> rows(op.getBody().getArguments());
  for (Operation &inner : op.getBody().front())
    llvm::append_range(rows, inner.getResults());
  for (Value row : rows) {
    if (isa<VectorType>(row.getType()))
      continue;
    known.clear();
    auto reduction = row.getDefiningOp<vector::ReductionOp>();
    Expr scalar =
        reduction ? reduce(reduction) : evaluate(row, target.getFirstElement());
    scalars[row] = scalar;
  }
  forPieces(op.getYielded(), {}, [&](Piece piece, Expr values, const Exprs &) {
    target.store(values, piece);
    return Exprs();
  });
}

void husk::generateMapRow(ExprBuilder &b, MapOp op, MapTarget &target) {
  RowGenerator{b, target}.generate(op);
}
