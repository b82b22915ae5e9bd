// Lowers one product with a quantized weight, or one lookup of its rows.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "HostFunction.h"
#include "Lowering.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace husk::cuda {

/// The weight's unfused use, followed by the addition of any bias.
FlatSymbolRefAttr Lowering::getUnfused(PackOp pack, Type bias) {
  if (!bias)
    return pack.getUnfusedAttr();
  func::FuncOp function =
      symbols.lookupSymbolIn<func::FuncOp>(module, pack.getUnfusedAttr())
          .clone();
  Block &body = function.front();
  Operation *end = body.getTerminator();
  TorchBuilder b(function.getLoc(), end);
  auto product = cast<TensorValue>(end->getOperand(0));
  end->setOperand(0, b.call(aten::Add,
                            {product, body.addArgument(bias, b.getLoc())},
                            product.getType()));
  function.setType(
      b.getFunctionType(body.getArgumentTypes(), function.getResultTypes()));
  return target.functions.add(function);
}

/// The tiers that an input of `rows` rows can fall into.
SmallVector<Tier> Lowering::findTiers(WeightUse use, const KernelSpec &spec,
                                      Value rows) const {
  if (isa<DequantRowsOp>(use.op) || use.pack.getSparse())
    return {Tier()};
  PackedType type = use.pack.getType();
  auto routed = dyn_cast<RoutedMatmulOp>(use.op);
  SmallVector<Tier> tiers =
      routed ? planRoutedTiers(spec, getShape(routed.getEnds())[0],
                               type.getColumns(), use.isTransposed())
      : use.isTransposed()
          ? planTransposedTiers(spec)
          : planTiers(spec, type.getRows(), type.getColumns(), tuning);
  APInt known;
  if (!matchPattern(rows, m_ConstantInt(&known)))
    return tiers;
  return {*llvm::find_if(tiers,
                         [&](Tier tier) { return known.sle(tier.maxRows); })};
}

/// `callee`, unless it has `wgmma`. Then `mma.sync` takes over on a later GPU,
/// and wherever the two differ.
FlatSymbolRefAttr Lowering::guardWarpgroups(WeightUse use,
                                            const KernelSpec &spec,
                                            TypeRange types, Tier tier,
                                            FlatSymbolRefAttr callee,
                                            StringAttr kernel) {
  if (!target.kernels.lookupSymbol(kernel)->hasAttr(kSpecificAttr))
    return callee;
  constexpr int64_t kPortableTile = 32;
  PackedType type = use.pack.getType();
  FlatSymbolRefAttr portable =
      HostFunction(target, use.op->getLoc(), spec, types)
          .multiply(planTier(spec, tier.maxRows, kPortableTile, type.getRows(),
                             type.getColumns()));
  Callee choice(target, use.op->getLoc(), types);
  ValueRange given = choice.getArguments();
  TorchBuilder &b = choice.b;
  auto call = CheckedCallOp::create(
      b,
      use.getType().getDense({ShapedType::kDynamic, type.getRows()},
                             spec.getResult()),
      b.getArrayAttr(callee), b.getDenseI64ArrayAttr({}), portable, given[0],
      given[1], given.drop_front(2), ValueRange(), ValueRange(), given[1],
      DenseI64ArrayAttr(), kernel, IntegerAttr());
  return choice.finish("multiply_tall", call.getResults());
}

FlatUse::FlatUse(TorchBuilder &b, WeightUse use, int64_t width)
    : use(use), sizes(use.getLeadingSizes(b)), rows(multiplySizes(b, sizes)),
      input(use.getInput()) {
  SmallVector<Value> flatSizes = {rows};
  SmallVector<int64_t> shape = {ShapedType::kDynamic};
  if (width) {
    shape.push_back(width);
    flatSizes.push_back(arith::ConstantIntOp::create(b, width, 64));
  }
  type = input.getType().getView(shape);
  if (sizes.size() != 1)
    input = b.callWithSizes(aten::Reshape, input, flatSizes, type);
}

husk::TensorType FlatUse::getResultType() const {
  husk::TensorType own = use.getType();
  return sizes.size() == 1 ? own
                           : own.getDense({ShapedType::kDynamic, getWidth(own)},
                                          own.getElementType());
}

void FlatUse::replace(TorchBuilder &b, Value result) {
  if (sizes.size() != 1) {
    sizes.push_back(
        arith::ConstantIntOp::create(b, getWidth(use.getType()), 64));
    result = b.callWithSizes(aten::UnsafeView, cast<TensorValue>(result), sizes,
                             use.getType());
  }
  use.op->getResult(0).replaceAllUsesWith(result);
  use.op->erase();
}

void Lowering::lowerRouted(WeightUse use) {
  auto op = cast<RoutedMatmulOp>(use.op);
  PackOp pack = use.pack;
  TorchBuilder b(op.getLoc(), op);
  FlatUse flat(b, use, getWidth(op.getInput().getType()));
  KernelSpec spec{{pack.getLayoutAttr().getValue()},
                  use.getActivation(),
                  target.capability};
  spec.isRouted = true;
  spec.matrixRows = op.getMatrixRows();
  SmallVector<Type> types = {flat.type, pack.getType(), op.getEnds().getType()};
  Callees callees;
  for (Tier tier : findTiers(use, spec, flat.rows)) {
    HostFunction host(target, op.getLoc(), spec, types);
    callees.functions.push_back(op.getTransposed()
                                    ? host.multiplyTransposed(tier)
                                    : host.multiply(tier));
    callees.limits.push_back(tier.maxRows);
    callees.kernel = callees.kernel ? callees.kernel : host.kernel;
  }
  callees.limits.pop_back();
  pack->setAttr(kKernelAttr, callees.kernel);
  auto call = CheckedCallOp::create(
      b, flat.getResultType(), b.getArrayAttr(callees.functions),
      b.getDenseI64ArrayAttr(callees.limits),
      isFrozen ? nullptr : pack.getUnfusedAttr(), flat.input, ValueRange{pack},
      op.getEnds(), ValueRange(), ValueRange(),
      isFrozen ? ValueRange() : ValueRange(pack.getSources()),
      DenseI64ArrayAttr(), callees.kernel, IntegerAttr());
  flat.replace(b, call.getResult(0));
}

void Lowering::lower(WeightUse use) {
  auto [op, pack] = use;
  if (isa<RoutedMatmulOp>(op))
    return lowerRouted(use);
  TorchBuilder b(op->getLoc(), op);
  auto product = dyn_cast<DequantMatmulOp>(op);
  FlatUse flat(b, use,
               !product             ? 0
               : use.isTransposed() ? pack.getType().getRows()
                                    : pack.getType().getColumns());
  SmallVector<Type> types = {flat.type, pack.getType()};
  TensorValue bias = product ? product.getBias() : TensorValue();
  if (bias)
    types.push_back(bias.getType());

  KernelSpec spec{{pack.getLayoutAttr().getValue()},
                  use.getActivation(),
                  target.capability};
  SmallVector<Attribute> callees;
  SmallVector<int64_t> limits;
  for (Tier tier : findTiers(use, spec, flat.rows)) {
    HostFunction host(target, op->getLoc(), spec, types);
    FlatSymbolRefAttr callee = !product           ? host.lookUp()
                               : pack.getSparse() ? host.multiplySparse()
                               : use.isTransposed()
                                   ? host.multiplyTransposed(tier)
                               : tier.tileRows ? host.multiply(tier)
                                               : host.decodeAndMultiply();
    if (callees.empty())
      pack->setAttr(kKernelAttr, host.kernel);
    callees.push_back(
        guardWarpgroups(use, spec, types, tier, callee, host.kernel));
    limits.push_back(tier.maxRows);
  }
  limits.pop_back();

  // Without the sources, the nearest to an unfused product is another kernel's.
  FlatSymbolRefAttr unfused;
  SmallVector<Value> sources;
  if (!isFrozen) {
    unfused = getUnfused(pack, bias ? bias.getType() : Type());
    sources = pack.getSources();
  } else if (product && !use.isTransposed() && !pack.getSparse() &&
             canDecode(spec, pack.getType().getRows())) {
    unfused =
        HostFunction(target, op->getLoc(), spec, types).decodeAndMultiply();
    sources = {pack};
  }

  auto call = CheckedCallOp::create(
      b, flat.getResultType(), b.getArrayAttr(callees),
      b.getDenseI64ArrayAttr(limits), unfused, flat.input, ValueRange{pack},
      bias ? SmallVector<Value>{bias} : SmallVector<Value>(), ValueRange(),
      ValueRange(), sources, DenseI64ArrayAttr(), StringAttr(), IntegerAttr());
  flat.replace(b, call.getResult(0));
}

} // namespace husk::cuda
