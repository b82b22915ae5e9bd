// Outlines the computation of a weight's codes and planes.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Recipe.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;
using namespace husk;

static bool hasKernels(StringRef device) {
  return device == "cpu" || isGPU(device);
}

Slice Slice::of(const Weight &weight, const Aliasing &aliasing) {
  TorchOp user = weight.user;
  SetVector<Value> values;
  values.insert(weight.value);
  if (weight.scale)
    values.insert(weight.scale);
  if (weight.isOpaque)
    values.insert_range(user.getOperands().drop_front());
  Slice slice;
  SetVector<Operation *> ops;
  auto include = [&](TorchOp op) {
    if (op.getGrad() || op->hasAttr(kTrainedAttr))
      slice.obstacle = Cause::TrainedWeight;
    if (ops.insert(op))
      values.insert_range(op.getOperands());
  };
  size_t next = 0;
  while (next < values.size()) {
    Value value = values[next++];
    ArrayRef<TorchOp> writers = aliasing.getWriters(value);
    auto type = dyn_cast<husk::TensorType>(value.getType());
    if (type && !hasKernels(type.getDevice()))
      slice.obstacle = Cause::WeightElsewhere;
    if (auto op = value.getDefiningOp<TorchOp>())
      include(op);
    else if (!isa<BlockArgument>(value))
      slice.obstacle = Cause::FromAnotherProduct;
    else if (!writers.empty())
      slice.obstacle = Cause::Written;
    else
      slice.arguments.insert(value);
    for (TorchOp writer : writers) {
      if (!isa<func::FuncOp>(writer->getParentOp()))
        slice.obstacle = Cause::Written;
      else if (comesBefore(writer, user))
        include(writer);
    }
  }
  slice.ops = llvm::to_vector(ops);
  llvm::sort(slice.ops, comesBefore);
  return slice;
}

void Weight::findObstacle(husk::TensorType type) {
  device = type.getDevice();
  Type element = type.getElementType();
  bool isInteger =
      user.getSchema() == aten::IntMm && element.isSignlessInteger(8);
  if (user.getGrad())
    obstacle = Cause::TrainedProduct;
  else if (user.getRaw())
    obstacle = Cause::ConjOrNeg;
  else if (!hasKernels(device))
    obstacle = Cause::NoKernelsForDevice;
  else if (!isActivationType(element) && !isInteger)
    obstacle = Cause::ActivationType;
  else if (rows == 0 || columns == 0 || getNumMatrices() == 0)
    obstacle = Cause::Empty;
}

/// A function that takes `first`, if that is not null, and the sources of
/// `recipe`, and that has copies of its ops. Leaves `builder` at its end.
static func::FuncOp copyOps(TorchBuilder &builder, StringRef name, Type first,
                            const Recipe &recipe, IRMapping &mapping) {
  SmallVector<Type> types(ValueRange(recipe.sources).getTypes());
  if (first)
    types.insert(types.begin(), first);
  auto function = func::FuncOp::create(builder.getLoc(), name,
                                       builder.getFunctionType(types, {}));
  function.setPrivate();
  builder.setInsertionPointToEnd(function.addEntryBlock());
  mapping.map(recipe.sources,
              function.getArguments().take_back(recipe.sources.size()));
  for (Operation *op : recipe.ops)
    builder.clone(*op, mapping);
  return function;
}

static void finish(TorchBuilder &builder, func::FuncOp function,
                   ValueRange results) {
  func::ReturnOp::create(builder, results);
  function.setType(
      builder.getFunctionType(function.getArgumentTypes(), results.getTypes()));
}

/// Adds the forms of the planes that are themselves computed from codes.
static void addInnerTerms(TorchBuilder &builder, const WeightForm &form,
                          Recipe &recipe, SmallVectorImpl<Value> &results) {
  Aliasing aliasing(recipe.function->front());
  Provenance provenance(*recipe.function, aliasing);
  FormFinder finder(builder, provenance);
  for (Plane plane : kPlanes) {
    const TermValue &outer = form.terms[plane];
    if (!outer || !provenance.get(outer.value).codes ||
        !outer.value.getType().getElementType().isFloat())
      continue;
    WeightForm inner = finder.find(outer.value);
    FormAlgebra algebra(builder, getShape(outer.value));
    for (auto [term, found] : llvm::enumerate(inner.terms)) {
      if (!found)
        continue;
      results.push_back(builder.expand(algebra.get(inner, term), outer.shape));
      recipe.planes.push_back(
          (Twine(kPlaneNames[plane]) + "." +
           (term == WeightForm::kCodes ? "codes" : kPlaneNames[term]))
              .str());
    }
  }
}

/// The matrices of a routed weight as its packed copy has them. The padding
/// repeats a row, so that it asks nothing new of the layout.
static TensorValue arrangeStack(TorchBuilder &builder, const Weight &weight,
                                TensorValue stack) {
  stack = weight.isTransposed ? builder.transpose(stack) : stack;
  int64_t matrices = weight.getNumMatrices(), rows = weight.getPaddedRows();
  if (rows == weight.rows)
    return stack;
  TensorValue padding =
      builder.expand(builder.narrow(stack, 1, 1),
                     {matrices, rows - weight.rows, weight.columns});
  return builder.callWithList(
      aten::Cat, {stack, padding}, builder.getI64IntegerAttr(1),
      stack.getType().getView({matrices, rows, weight.columns}));
}

Recipe Recipe::outline(const Weight &weight, const Aliasing &aliasing) {
  TorchOp user = weight.user;
  Slice slice = Slice::of(weight, aliasing);
  Recipe recipe;
  recipe.obstacle = slice.obstacle;
  if (recipe.obstacle)
    return recipe;

  Location loc = weight.value.getLoc();
  TorchBuilder builder(loc, loc.getContext());
  recipe.sources = llvm::to_vector(slice.arguments);
  recipe.ops = slice.ops;
  IRMapping mapping;
  func::FuncOp function = copyOps(builder, "recipe", {}, recipe, mapping);
  recipe.function = function;
  auto getCopy = [&](Value value) {
    return cast<TensorValue>(mapping.lookup(value));
  };
  TensorValue value = getCopy(weight.value);
  if (weight.ends)
    value = arrangeStack(builder, weight, value);

  Aliasing localAliasing(function.front());
  Provenance provenance(function, localAliasing);
  FormFinder finder(builder, provenance);
  WeightForm form;
  if (weight.unpack) {
    OwningOpRef<TorchOp> copy = cast<TorchOp>(user->clone(mapping));
    form = weight.unpack(builder, *copy, weight);
  } else if (weight.isSparse) {
    form = WeightForm::of(value);
  } else {
    form = finder.find(value);
  }
  recipe.culprits = finder.culprits;
  if (weight.isTransposed && !weight.ends)
    FormAlgebra(builder, {weight.columns, weight.rows}).transpose(form);
  if (weight.scale)
    FormAlgebra(builder, {weight.rows, weight.columns})
        .multiply(form, builder.reshape(getCopy(weight.scale),
                                        {getNumElements(weight.scale), 1}));

  auto expand = [&](const TermValue &term) {
    return builder.expand(term.value, term.shape);
  };
  SmallVector<Value> results = {expand(form.terms[WeightForm::kCodes])};
  for (Plane plane : kPlanes) {
    if (form.terms[plane]) {
      results.push_back(expand(form.terms[plane]));
      recipe.planes.emplace_back(kPlaneNames[plane]);
    }
  }
  addInnerTerms(builder, form, recipe, results);
  finish(builder, function, results);
  return recipe;
}

OwningOpRef<func::FuncOp> Recipe::outlinePlain(const Weight &weight,
                                               IRMapping &copies) const {
  TorchBuilder builder(weight.value.getLoc(), weight.value.getContext());
  func::FuncOp function = copyOps(builder, "weight", {}, *this, copies);
  finish(builder, function, copies.lookup(Value(weight.value)));
  return function;
}

OwningOpRef<func::FuncOp> Recipe::outlineUnfused(const Weight &weight,
                                                 Type element) const {
  TorchOp user = weight.user;
  TorchBuilder builder(user.getLoc(), user.getContext());
  auto traced = cast<husk::TensorType>(user.getResult(0).getType());
  constexpr int64_t kAny = ShapedType::kDynamic;
  int64_t inputs = weight.columns, outputs = weight.rows;
  if (weight.isAdjoint || weight.isLookup)
    std::swap(inputs, outputs);
  IRMapping mapping;
  func::FuncOp function =
      copyOps(builder, "unfused",
              weight.isLookup ? traced.getDense(kAny, element)
                              : traced.getDense({kAny, inputs}, element),
              *this, mapping);
  auto input = cast<TensorValue>(function.getArgument(0));
  auto value = cast<TensorValue>(mapping.lookup(weight.value));
  husk::TensorType type =
      traced.getDense({kAny, outputs}, traced.getElementType());

  Value result;
  if (weight.isLookup) {
    Attribute place = builder.getAttr<OperandAttr>();
    result = TorchOp::create(
                 builder, type, aten::Index,
                 builder.getArrayAttr({place, builder.getArrayAttr(place)}),
                 ValueRange{value, input})
                 .getResult(0);
    result = builder.call(aten::Contiguous, {result}, type);
  } else if (weight.ends) {
    Value ends =
        function.front().addArgument(weight.ends.getType(), builder.getLoc());
    function.setType(
        builder.getFunctionType(function.front().getArgumentTypes(), {}));
    result = builder.call(own::kGroupedMm,
                          {input,
                           weight.isTransposed != weight.isAdjoint
                               ? value
                               : builder.transpose(value),
                           ends},
                          type);
  } else if (weight.isOpaque) {
    // Such an operator may ask for a contiguous input.
    Value dense = builder.call(aten::Contiguous, {input}, input.getType());
    Operation *copy = builder.clone(*user, mapping);
    copy->setOperand(0, dense);
    result = copy->getResult(0);
    result.setType(type);
  } else {
    TensorValue matrix = builder.reshape(value, getShape(value).take_back(2));
    auto scale = [&](TensorValue unscaled) {
      if (!weight.scale)
        return unscaled;
      auto factors = cast<TensorValue>(mapping.lookup(weight.scale));
      return builder.call(aten::Mul,
                          {unscaled, builder.reshape(factors, {weight.rows})},
                          unscaled.getType());
    };
    TensorValue product = builder.call(
        element.isInteger() ? aten::IntMm : aten::Mm,
        {weight.isAdjoint ? scale(input) : input,
         weight.isTransposed != weight.isAdjoint ? matrix
                                                 : builder.transpose(matrix)},
        type);
    result = weight.isAdjoint ? product : scale(product);
  }
  finish(builder, function, result);
  return function;
}

Culprit Recipe::blame(Term term) const {
  for (Plane plane : kPlanes)
    if (term == toTerm(plane))
      return culprits[plane];
  return term == Term::Codes ? culprits[WeightForm::kCodes] : Culprit();
}
