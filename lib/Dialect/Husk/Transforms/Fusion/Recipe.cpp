// Outlines the computation of a weight's codes and planes.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Recipe.h"
#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace husk;

namespace {
/// All that some values depend on, through operands and through memory.
struct Slice {
  SetVector<Value> arguments;
  SmallVector<Operation *> ops;
  std::string obstacle;
};
} // namespace

static Slice findSlice(ArrayRef<Value> roots, Operation *user,
                       const Aliasing &aliasing) {
  Slice slice;
  SetVector<Value> values(roots.begin(), roots.end());
  SetVector<Operation *> ops;
  auto include = [&](TorchOp op) {
    if (op.getGrad())
      slice.obstacle = "the weight needs a gradient; freeze it, or run under "
                       "torch.no_grad()";
    if (ops.insert(op))
      values.insert_range(op.getOperands());
  };
  size_t next = 0;
  while (next < values.size()) {
    Value value = values[next++];
    ArrayRef<TorchOp> writers = aliasing.getWriters(value);
    auto type = dyn_cast<husk::TensorType>(value.getType());
    if (type && type.getDevice() != "cpu")
      slice.obstacle = "a part of the weight is not on the CPU; move it there";
    if (auto op = value.getDefiningOp<TorchOp>())
      include(op);
    else if (!isa<BlockArgument>(value))
      slice.obstacle = "the weight is computed from another quantized product; "
                       "compute it ahead";
    else if (!writers.empty())
      slice.obstacle = "the program writes to the weight; do that outside the "
                       "compiled function";
    else
      slice.arguments.insert(value);
    for (TorchOp writer : writers)
      if (writer->isBeforeInBlock(user))
        include(writer);
  }
  slice.ops = llvm::to_vector(ops);
  llvm::sort(slice.ops,
             [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  return slice;
}

void Weight::findObstacle(husk::TensorType type) {
  Type element = type.getElementType();
  bool isInteger =
      user.getSchema() == "aten::_int_mm" && element.isSignlessInteger(8);
  if (user.getGrad())
    obstacle = "the product needs a gradient; run under torch.no_grad()";
  else if (user.getRaw())
    obstacle = "an operand has a conj or neg bit; resolve it first";
  else if (type.getDevice() != "cpu")
    obstacle = "there are kernels for the CPU only";
  else if (!isActivationType(element) && !isInteger)
    obstacle =
        "the activations are not float32, bfloat16 or float16; convert them";
  else if (rows == 0 || columns == 0)
    obstacle = "the weight is empty";
}

/// The form that `aten::_weight_int4pack_mm_for_cpu` gives its arguments.
static WeightForm unpackInt4(TorchBuilder &builder, TensorValue packed,
                             TensorValue planes, const Weight &weight) {
  // The order of the nibbles depends on the processor, so the runtime has an
  // operator that asks PyTorch.
  WeightForm form = WeightForm::of(builder.call(
      "husk::unpack_int4", {packed},
      husk::TensorType::get({weight.rows, weight.columns},
                            builder.getIntegerType(8, /*isSigned=*/false))));
  int64_t groups = getShape(planes)[0];
  SmallVector<int64_t> shape = {weight.rows, groups, weight.columns / groups};
  auto getPlane = [&](int64_t position) {
    return builder.reshape(
        builder.transpose(builder.select(planes, 2, position)),
        {weight.rows, groups, 1});
  };
  form.terms[Zero] = {builder.scalar(8), shape};
  form.terms[Scale] = {getPlane(0), shape};
  form.terms[Offset] = {getPlane(1), shape};
  return form;
}

Recipe Recipe::outline(const Weight &weight, const Aliasing &aliasing) {
  SmallVector<Value> roots = {weight.value, weight.scale, weight.int4Planes};
  llvm::erase(roots, Value());
  Slice slice = findSlice(roots, weight.user, aliasing);
  Recipe recipe;
  recipe.obstacle = slice.obstacle;
  if (!recipe.obstacle.empty())
    return recipe;

  Location loc = weight.value.getLoc();
  TorchBuilder builder(loc, loc.getContext());
  recipe.sources = llvm::to_vector(slice.arguments);
  recipe.ops = slice.ops;
  TypeRange sourceTypes = ValueRange(recipe.sources).getTypes();
  recipe.function = func::FuncOp::create(
      loc, "recipe", builder.getFunctionType(sourceTypes, {}));
  func::FuncOp function = *recipe.function;
  function.setPrivate();
  builder.setInsertionPointToEnd(function.addEntryBlock());
  IRMapping mapping;
  mapping.map(recipe.sources, function.getArguments());
  for (Operation *op : slice.ops)
    builder.clone(*op, mapping);
  auto getCopy = [&](Value value) {
    return cast<TensorValue>(mapping.lookup(value));
  };

  Aliasing localAliasing(function.front());
  Provenance provenance(function, localAliasing);
  FormFinder finder(builder, provenance);
  WeightForm form = weight.int4Planes
                        ? unpackInt4(builder, getCopy(weight.value),
                                     getCopy(weight.int4Planes), weight)
                        : finder.find(getCopy(weight.value));
  recipe.culprits = finder.culprits;
  if (weight.isTransposed)
    FormAlgebra(builder, {weight.columns, weight.rows}).transpose(form);
  if (weight.scale)
    FormAlgebra(builder, {weight.rows, weight.columns})
        .multiply(form, builder.reshape(getCopy(weight.scale),
                                        {getNumElements(weight.scale), 1}));

  auto expand = [&](const Term &term) {
    return builder.expand(term.value, term.shape);
  };
  SmallVector<Value> results = {expand(form.terms[WeightForm::kCodes])};
  for (Plane plane : kPlanes) {
    if (form.terms[plane]) {
      results.push_back(expand(form.terms[plane]));
      recipe.planes.push_back(kPlaneNames[plane]);
    }
  }
  func::ReturnOp::create(builder, results);
  function.setType(
      builder.getFunctionType(sourceTypes, ValueRange(results).getTypes()));
  return recipe;
}

Culprit Recipe::blame(ObstacleAttr measured) const {
  StringRef subject = measured.getText();
  if (!subject.consume_front("its "))
    return {};
  for (Plane plane : kPlanes)
    if (subject.starts_with(kPlaneNames[plane]))
      return culprits[plane];
  return culprits[WeightForm::kCodes];
}
