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
  if (isa<DequantRowsOp>(use.op))
    return {Tier()};
  PackedType type = use.pack.getType();
  SmallVector<Tier> tiers =
      use.isTransposed()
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
      DenseI64ArrayAttr(), kernel);
  return choice.finish("multiply_tall", call.getResults());
}

void Lowering::lower(WeightUse use) {
  auto [op, pack] = use;
  TorchBuilder b(op->getLoc(), op);
  auto product = dyn_cast<DequantMatmulOp>(op);
  SmallVector<Value> sizes = use.getLeadingSizes(b);
  auto constant = [&](int64_t value) {
    return arith::ConstantIntOp::create(b, value, 64);
  };

  // The functions take a matrix, or a list of indices.
  SmallVector<Value> flatSizes = {multiplySizes(b, sizes)};
  SmallVector<int64_t> flatShape = {ShapedType::kDynamic};
  if (product) {
    flatShape.push_back(use.isTransposed() ? pack.getType().getRows()
                                           : pack.getType().getColumns());
    flatSizes.push_back(constant(flatShape.back()));
  }
  TensorValue input = use.getInput();
  husk::TensorType flat = input.getType().getView(flatShape);
  if (sizes.size() != 1)
    input = b.callWithSizes(aten::Reshape, input, flatSizes, flat);
  SmallVector<Type> types = {flat, pack.getType()};
  TensorValue bias = product ? product.getBias() : TensorValue();
  if (bias)
    types.push_back(bias.getType());

  KernelSpec spec{{pack.getLayoutAttr().getValue()},
                  use.getActivation(),
                  target.capability};
  SmallVector<Attribute> callees;
  SmallVector<int64_t> limits;
  for (Tier tier : findTiers(use, spec, flatSizes.front())) {
    HostFunction host(target, op->getLoc(), spec, types);
    FlatSymbolRefAttr callee = !product ? host.lookUp()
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
  } else if (product && !use.isTransposed() &&
             canDecode(spec, pack.getType().getRows())) {
    unfused =
        HostFunction(target, op->getLoc(), spec, types).decodeAndMultiply();
    sources = {pack};
  }

  husk::TensorType type = use.getType();
  int64_t width = type.getShape().back();
  auto call = CheckedCallOp::create(
      b,
      sizes.size() == 1
          ? type
          : type.getDense({ShapedType::kDynamic, width}, type.getElementType()),
      b.getArrayAttr(callees), b.getDenseI64ArrayAttr(limits), unfused, input,
      ValueRange{pack}, bias ? SmallVector<Value>{bias} : SmallVector<Value>(),
      ValueRange(), ValueRange(), sources, DenseI64ArrayAttr(), StringAttr());
  auto result = cast<TensorValue>(call.getResult(0));
  if (sizes.size() != 1) {
    sizes.push_back(constant(width));
    result = b.callWithSizes(aten::UnsafeView, result, sizes, type);
  }
  op->getResult(0).replaceAllUsesWith(result);
  op->erase();
}

} // namespace husk::cuda
