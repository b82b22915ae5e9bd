// A small language for writing kernels in the arith, scf and vector dialects.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/Expr.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;
using namespace husk;

static bool isFloat(Value value) {
  return getElementTypeOrSelf(value).isFloat();
}

static SmallVector<Value> unwrap(const Exprs &values) {
  return {values.begin(), values.end()};
}

template <typename IntegerOp, typename FloatOp>
Expr Expr::apply(Expr other) const {
  return isFloat(*this) ? builder->emit<FloatOp>(Value(*this), Value(other))
                        : builder->emit<IntegerOp>(Value(*this), Value(other));
}

Expr Expr::operator+(Expr other) const {
  return apply<arith::AddIOp, arith::AddFOp>(other);
}
Expr Expr::operator-(Expr other) const {
  return apply<arith::SubIOp, arith::SubFOp>(other);
}
Expr Expr::operator*(Expr other) const {
  return apply<arith::MulIOp, arith::MulFOp>(other);
}
Expr Expr::operator/(Expr other) const {
  return apply<arith::DivSIOp, arith::DivFOp>(other);
}
Expr Expr::operator&(Expr other) const { return apply<arith::AndIOp>(other); }
Expr Expr::operator|(Expr other) const { return apply<arith::OrIOp>(other); }
Expr Expr::operator^(Expr other) const { return apply<arith::XOrIOp>(other); }
Expr Expr::min(Expr other) const {
  return apply<arith::MinSIOp, arith::MinimumFOp>(other);
}
Expr Expr::max(Expr other) const {
  return apply<arith::MaxSIOp, arith::MaximumFOp>(other);
}
Expr Expr::operator<<(int64_t bits) const {
  return apply<arith::ShLIOp>(like(bits));
}
Expr Expr::operator>>(int64_t bits) const {
  return apply<arith::ShRSIOp>(like(bits));
}
Expr Expr::shiftDown(Expr bits) const { return apply<arith::ShRUIOp>(bits); }

Expr Expr::operator<(Expr other) const {
  if (isFloat(*this))
    return builder->emit<arith::CmpFOp>(arith::CmpFPredicate::OLT, *this,
                                        other);
  return builder->emit<arith::CmpIOp>(arith::CmpIPredicate::slt, *this, other);
}

Expr Expr::like(double number) const {
  return builder->constant(getType(), number);
}

Expr Expr::bitcast(Type element) const {
  auto type = dyn_cast<VectorType>(getType());
  if (!type)
    return builder->emit<arith::BitcastOp>(element, *this);
  int64_t lanes = type.getNumElements() * type.getElementTypeBitWidth() /
                  element.getIntOrFloatBitWidth();
  return builder->emit<vector::BitCastOp>(VectorType::get(lanes, element),
                                          *this);
}

Expr Expr::convert(Type element) const {
  Type own = getElementTypeOrSelf(*this);
  auto vector = dyn_cast<VectorType>(getType());
  Type type = vector ? vector.clone(element) : element;
  if (own == element)
    return *this;
  if (own.isFloat() && !element.isFloat())
    return builder->emit<arith::FPToSIOp>(type, *this);
  if (own.isFloat())
    return own.getIntOrFloatBitWidth() < element.getIntOrFloatBitWidth()
               ? builder->emit<arith::ExtFOp>(type, *this)
               : builder->emit<arith::TruncFOp>(type, *this);
  if (element.isFloat())
    return builder->emit<arith::SIToFPOp>(type, *this);
  if (own.isIndex() || element.isIndex())
    return builder->emit<arith::IndexCastOp>(type, *this);
  if (own.getIntOrFloatBitWidth() < element.getIntOrFloatBitWidth())
    return builder->emit<arith::ExtSIOp>(type, *this);
  return builder->emit<arith::TruncIOp>(type, *this);
}

Expr Expr::operator[](int64_t position) const {
  return builder->emit<vector::ExtractOp>(Value(*this), position);
}

Expr Expr::shuffle(Expr other, ArrayRef<int64_t> places) const {
  return builder->emit<vector::ShuffleOp>(*this, other, places);
}

Expr Expr::repeat(int64_t count) const {
  int64_t own = cast<VectorType>(getType()).getNumElements();
  return shuffle(*this, llvm::map_to_vector(llvm::seq(count), [&](int64_t at) {
    return at % own;
  }));
}

Exprs ExprBuilder::wrap(ValueRange values) {
  return llvm::to_vector_of<Expr>(
      llvm::map_range(values, [&](Value value) { return wrap(value); }));
}

void ExprBuilder::nameArgument(Block &body, StringRef name) {
  BlockArgument next = body.getArgument(arguments.size());
  next.setLoc(NameLoc::get(getStringAttr(name)));
  arguments[name] = next;
}

Expr ExprBuilder::argument(StringRef name) { return wrap(arguments.at(name)); }

Expr ExprBuilder::constant(Type type, double value) {
  Type element = getElementTypeOrSelf(type);
  TypedAttr attribute =
      element.isFloat() ? TypedAttr(getFloatAttr(element, value))
                        : getIntegerAttr(element, static_cast<int64_t>(value));
  if (auto vector = dyn_cast<VectorType>(type))
    attribute = DenseElementsAttr::get(vector, attribute);
  return emit<arith::ConstantOp>(attribute);
}

Expr ExprBuilder::select(Expr condition, Expr ifTrue, Expr ifFalse) {
  return emit<arith::SelectOp>(condition, ifTrue, ifFalse);
}

Expr ExprBuilder::fma(Expr a, Expr b, Expr c) {
  if (!isa<VectorType>(a.getType()))
    return fma(splat(a, 1), splat(b, 1), splat(c, 1))[0];
  return emit<vector::FMAOp>(a, b, c);
}

Expr ExprBuilder::splat(Expr scalar, int64_t lanes) {
  return emit<vector::BroadcastOp>(VectorType::get(lanes, scalar.getType()),
                                   scalar);
}

Expr ExprBuilder::round(Expr floats) {
  // The last bit of such a sum is worth 1.
  Expr magic = floats.like(0x1.8p23);
  return (floats + magic).bitcast(getI32Type()) - magic.bitcast(getI32Type());
}

Expr ExprBuilder::join(ArrayRef<Expr> scalars) {
  return emit<vector::FromElementsOp>(
      VectorType::get(std::ssize(scalars), scalars.front().getType()),
      unwrap(Exprs(scalars)));
}

void ExprBuilder::yield(const Exprs &values) {
  scf::YieldOp::create(*this, unwrap(values));
}

Exprs ExprBuilder::loop(Expr from, Expr to, int64_t step, const Exprs &initial,
                        function_ref<Exprs(Expr, Exprs)> body) {
  auto op = scf::ForOp::create(
      *this, from, to, constant(from.getType(), static_cast<double>(step)),
      unwrap(initial),
      [&](OpBuilder &, Location, Value position, ValueRange carried) {
        yield(body(wrap(position), wrap(carried)));
      });
  return wrap(op.getResults());
}

void ExprBuilder::loop(Expr from, Expr to, int64_t step,
                       function_ref<void(Expr)> body) {
  loop(from, to, step, {}, [&](Expr position, const Exprs &) {
    body(position);
    return Exprs();
  });
}

void ExprBuilder::walk(Expr from, Expr to, function_ref<Expr(Expr)> body) {
  scf::WhileOp::create(
      *this, from.getType(), ValueRange{from},
      [&](OpBuilder &, Location, ValueRange position) {
        scf::ConditionOp::create(*this, wrap(position[0]) < to, position);
      },
      [&](OpBuilder &, Location, ValueRange position) {
        yield({body(wrap(position[0]))});
      });
}

Expr ExprBuilder::descend(Expr from, Expr to, int64_t step,
                          function_ref<Expr(Expr)> stops) {
  auto goesOn = [&](Expr position) {
    Expr no = constant(getI1Type(), 0);
    return branch(
        to < position,
        [&] { return Exprs{stops(position + -step) ^ no.like(-1.0)}; },
        [&] { return Exprs{no}; })[0];
  };
  return wrap(scf::WhileOp::create(
                  *this, from.getType(), ValueRange{from},
                  [&](OpBuilder &, Location, ValueRange position) {
                    scf::ConditionOp::create(*this, goesOn(wrap(position[0])),
                                             position);
                  },
                  [&](OpBuilder &, Location, ValueRange position) {
                    yield({wrap(position[0]) + -step});
                  })
                  .getResult(0));
}

Exprs ExprBuilder::branch(Expr condition, function_ref<Exprs()> ifTrue,
                          function_ref<Exprs()> ifFalse) {
  auto op = scf::IfOp::create(
      *this, condition, [&](OpBuilder &, Location) { yield(ifTrue()); },
      [&](OpBuilder &, Location) { yield(ifFalse()); });
  return wrap(op.getResults());
}

void ExprBuilder::when(Expr condition, function_ref<void()> body) {
  scf::IfOp::create(*this, condition, [&](OpBuilder &, Location) {
    body();
    yield({});
  });
}
