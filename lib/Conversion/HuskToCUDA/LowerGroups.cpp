// Lowers a group to one kernel, which is checked against its ops one by one.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "HostFunction.h"
#include "Lowering.h"
#include "husk/Support/Launches.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Transforms/RegionUtils.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace husk::cuda {

static bool isPacked(Value value) { return isa<PackedType>(value.getType()); }

/// The tensors and the weights that `group` takes from outside.
static SetVector<Value> findOperands(GroupOp group) {
  SetVector<Value> operands;
  getUsedValuesDefinedAbove(group.getBody(), operands);
  operands.remove_if(
      [](Value value) { return matchPattern(value, m_Constant()); });
  return operands;
}

/// Copies the ops of `group` to the end of `callee`, and gives their results.
static SmallVector<Value> copyBody(GroupOp group, ValueRange operands,
                                   Callee &callee) {
  IRMapping values;
  values.map(operands, callee.getArguments());
  visitUsedValuesDefinedAbove(group.getBody(), [&](OpOperand *use) {
    if (!values.contains(use->get()))
      callee.b.clone(*use->get().getDefiningOp(), values);
  });
  for (Operation &op : group.getBody().front().without_terminator())
    callee.b.clone(op, values);
  return llvm::map_to_vector(group.getYielded(),
                             [&](Value own) { return values.lookup(own); });
}

Lowering::Callees Lowering::launchProducts(GroupOp group, ValueRange operands) {
  auto products = llvm::to_vector(group.getBody().getOps<DequantMatmulOp>());
  auto pack = products.front().getWeight().getDefiningOp<PackOp>();
  husk::TensorType input = products.front().getInput().getType();
  KernelSpec spec{{pack.getLayoutAttr().getValue()},
                  input.getElementType(),
                  target.capability};
  spec.weights = std::ssize(products);
  SmallVector<Value> others, results(products.begin(), products.end());
  for (MapOp map : group.getBody().getOps<MapOp>()) {
    spec.epilogue = {map, {}};
    for (Value own : map.getInputs()) {
      const Value *product = llvm::find(results, own);
      spec.epilogue->products.push_back(
          product == results.end() ? -1 : product - results.begin());
      if (product == results.end())
        others.push_back(own);
    }
    results = {map};
  }
  int64_t outputs = 0, rows = 1;
  for (DequantMatmulOp product : products)
    outputs += ceilDiv(getWidth(product.getType()), kBlockRows) * kBlockRows;
  for (int64_t size : input.getShape().drop_back())
    rows *= std::max<int64_t>(size, 1);

  Callees callees;
  callees.isOpen = true;
  for (Tier tier : planTiers(spec, outputs, getWidth(input), tuning)) {
    int64_t limit = std::min(tier.maxRows, launches::kMaxGroupedRows);
    if (limit < rows)
      continue;
    if (!tier.tileRows || tier.tileRows == kTallTile ||
        llvm::is_contained(callees.limits, limit))
      break;
    HostFunction host(target, group.getLoc(), spec, operands.getTypes());
    IRMapping values;
    values.map(operands, host.getArguments());
    auto factors = llvm::map_to_vector(products, [&](DequantMatmulOp own) {
      return Factor{values.lookup(Value(own.getWeight())),
                    values.lookupOrNull(Value(own.getBias()))};
    });
    auto lookUp = [&](Value own) { return values.lookup(own); };
    values.map(results, host.multiplyAll(tier, factors,
                                         llvm::map_to_vector(others, lookUp)));
    callees.functions.push_back(host.finish(
        "multiply_together", llvm::map_to_vector(group.getYielded(), lookUp)));
    callees.limits.push_back(limit);
    callees.kernel = callees.kernel ? callees.kernel : host.kernel;
    callees.isOpen = !input.hasStaticShape();
    if (!callees.isOpen)
      break;
  }
  return callees;
}

Lowering::Callees Lowering::launchGroup(GroupOp group, ValueRange operands) {
  Operation &first = group.getBody().front().front();
  if (isa<DequantMatmulOp>(first))
    return launchProducts(group, operands);
  Callee callee(target, group.getLoc(), operands.getTypes());
  IRMapping values;
  values.map(operands, callee.getArguments());
  auto attention = dyn_cast<AttentionOp>(first);
  attention ? launchAttention(callee, attention, values)
            : launchRows(callee, group, values);
  auto results = llvm::map_to_vector(
      group.getYielded(), [&](Value own) { return values.lookup(own); });
  return {{callee.finish(attention ? "attend" : "compute_rows", results)},
          {kAnyRows},
          callee.kernel};
}

void Lowering::lowerEach(GroupOp group) {
  Block &body = group.getBody().front();
  bool hasProducts = isa<DequantMatmulOp>(body.front());
  for (Operation *op :
       llvm::to_vector(llvm::make_pointer_range(body.without_terminator()))) {
    if (auto product = dyn_cast<DequantMatmulOp>(op))
      lower({op, product.getWeight().getDefiningOp<PackOp>()});
    else if (hasProducts)
      lower(GroupOp::enclose(op));
    else
      llvm::TypeSwitch<Operation *>(op).Case<MapOp, PutRowsOp, AttentionOp>(
          [](auto own) { expand(own); });
  }
}

void Lowering::lower(GroupOp group) {
  SetVector<Value> others = findOperands(group);
  SmallVector<Value> weights, indices, targets;
  SmallVector<int64_t> dims;
  for (PutRowsOp put : group.getBody().getOps<PutRowsOp>()) {
    indices.push_back(put.getIndices());
    targets.push_back(put.getTarget());
    dims.push_back(put.getDimAttr().getInt());
  }
  Value input = others.front();
  llvm::copy_if(others, std::back_inserter(weights), isPacked);
  others.remove_if([&](Value own) {
    return own == input || isPacked(own) || llvm::is_contained(indices, own) ||
           llvm::is_contained(targets, own);
  });
  auto listOperands = [&](ArrayRef<Value> second) {
    SmallVector<Value> all = {input};
    for (ArrayRef<Value> part :
         {second, others.getArrayRef(), ArrayRef(indices), ArrayRef(targets)})
      llvm::append_range(all, part);
    return all;
  };

  SmallVector<Value> operands = listOperands(weights);
  Callee outline(target, group.getLoc(), ValueRange(operands).getTypes());
  func::ReturnOp::create(outline.b, copyBody(group, operands, outline));
  std::string text = describe(outline.b.getBlock()->getParentOp());
  for (Value weight : weights)
    llvm::raw_string_ostream(text)
        << weight.getDefiningOp<PackOp>().getLayoutAttr();
  if (!known.contains(text))
    known[text] = launchGroup(group, operands);
  Callees callees = known[text];

  lowerEach(group);
  SetVector<Value> sources = findOperands(group);
  sources.set_subtract(listOperands({}));
  operands = listOperands(sources.getArrayRef());
  Callee reference(target, group.getLoc(), ValueRange(operands).getTypes());
  FlatSymbolRefAttr unfused =
      reference.finish("one_by_one", copyBody(group, operands, reference));

  // Beyond the last limit the runtime calls `unfused` itself.
  if (callees.isOpen)
    callees.functions.push_back(unfused);
  else
    callees.limits.pop_back();
  TorchBuilder b(group.getLoc(), group);
  for (Value weight : callees.kernel ? weights : SmallVector<Value>())
    weight.getDefiningOp()->setAttr(kKernelAttr, callees.kernel);
  group->replaceAllUsesWith(CheckedCallOp::create(
      b, group.getResultTypes(), b.getArrayAttr(callees.functions),
      b.getDenseI64ArrayAttr(callees.limits), unfused, input, weights,
      others.getArrayRef(), indices, targets, sources.getArrayRef(),
      dims.empty() ? DenseI64ArrayAttr() : b.getDenseI64ArrayAttr(dims),
      callees.kernel ? callees.kernel : b.getStringAttr(""), IntegerAttr()));
  group.erase();
}

} // namespace husk::cuda
