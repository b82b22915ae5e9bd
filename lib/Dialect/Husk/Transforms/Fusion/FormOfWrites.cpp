// Finds the form of a tensor that is filled, or scaled, piece by piece.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "FormFinder.h"

using namespace mlir;
using namespace husk;

static constexpr size_t kCodes = WeightForm::kCodes;

/// Gives each term a buffer with the sizes and strides of the written tensor.
/// The same views then select the same elements of each, and a write to the
/// tensor becomes writes to the buffers.
class FormFinder::Replay {
public:
  Replay(FormFinder &finder, TensorValue root)
      : finder(finder), builder(finder.builder), root(root) {}

  /// Starts from the contents that the tensor is created with.
  bool start();
  bool apply(TorchOp writer);
  /// The form of `view`, from the buffers as they are now.
  WeightForm read(TensorValue view);

private:
  TensorValue getView(size_t term, TensorValue view);
  void store(TorchOp writer, const WeightForm &form);
  bool applyArithmetic(TorchOp writer);

  FormFinder &finder;
  TorchBuilder &builder;
  TensorValue root;
  std::array<TensorValue, kCodes + 1> buffers;
};

/// The part of a term's buffer that `view` is of the tensor.
TensorValue FormFinder::Replay::getView(size_t term, TensorValue view) {
  husk::TensorType type = view.getType();
  type = husk::TensorType::get(builder.getContext(), type.getShape(),
                               builder.getF32Type(), type.getStrides(),
                               type.getDevice(), /*conj=*/false, /*neg=*/false);
  if (view != root) {
    auto op = view.getDefiningOp<TorchOp>();
    TensorValue source = getView(term, op.getTensor(0));
    Operation *copy = builder.clone(*op);
    copy->setOperand(0, source);
    Value result = copy->getResult(cast<OpResult>(view).getResultNumber());
    result.setType(type);
    return cast<TensorValue>(result);
  }
  TensorValue &buffer = buffers[term];
  if (buffer)
    return buffer;
  Attribute sizes = builder.getI64ArrayAttr(type.getShape());
  Attribute f32 = TypeAttr::get(builder.getF32Type());
  buffer =
      type.isContiguous()
          ? builder.call(aten::Empty, {sizes, f32}, type)
          : builder.call(
                aten::EmptyStrided,
                {sizes, builder.getI64ArrayAttr(type.getStrides()), f32}, type);
  builder.write(aten::FillWith, {buffer, builder.getF64FloatAttr(
                                             WeightForm::getNeutral(term))});
  return buffer;
}

WeightForm FormFinder::Replay::read(TensorValue view) {
  WeightForm form;
  for (auto [term, buffer] : llvm::enumerate(buffers))
    if (buffer)
      form.terms[term] = {getView(term, view), getShape(view)};
  return form;
}

bool FormFinder::Replay::start() {
  auto op = root.getDefiningOp<TorchOp>();
  if (llvm::any_of(op.getOperands(), [&](Value operand) {
        return finder.isWrittenFrom(operand, op);
      }))
    return false;
  MaybeForm form = finder.lookThrough(op, root);
  if (!form) {
    // The tensor itself is overwritten by now, so it is made again.
    Value again =
        builder.clone(*op)->getResult(cast<OpResult>(root).getResultNumber());
    form = WeightForm::of(cast<TensorValue>(again));
  }
  FormAlgebra algebra(builder, getShape(root));
  for (auto [term, found] : llvm::enumerate(form->terms)) {
    if (found) {
      TensorValue buffer = getView(term, root);
      builder.write(aten::CopyTo, {buffer, algebra.get(*form, term)});
    }
  }
  return true;
}

/// Does for each term what `writer` does with its last operand, whose form is
/// `form`.
void FormFinder::Replay::store(TorchOp writer, const WeightForm &form) {
  ArrayRef<int64_t> shape = getShape(writer.getOperands().back());
  for (auto [term, found] : llvm::enumerate(form.terms)) {
    if (!found && !buffers[term])
      continue;
    SmallVector<Value> operands(writer.getOperands());
    operands.front() = getView(term, writer.getTensor(0));
    TensorValue source = FormAlgebra(builder, shape).get(form, term);
    operands.back() =
        builder.expand(builder.convert(source, builder.getF32Type()), shape);
    builder.clone(*writer)->setOperands(operands);
  }
}

bool FormFinder::Replay::applyArithmetic(TorchOp writer) {
  TensorValue target = writer.getTensor(0), other = writer.getTensor(1);
  std::optional<double> alpha = getNumber(writer, 2, 1);
  if (!alpha || (!other && !getNumber(writer, 1)) ||
      finder.hasOwnCodes(other, getNumElements(target)))
    return false;
  TensorValue coefficient = finder.getCoefficient(
      writer, 1, isOneOf(writer, {aten::SubFrom}) ? -*alpha : *alpha);
  auto update = [&](StringRef schema, Plane plane) {
    builder.write(schema, {getView(plane, target), coefficient});
    finder.blame(plane, writer, coefficient);
  };
  if (isOneOf(writer, {aten::AddTo, aten::SubFrom})) {
    if (buffers[Scale])
      update(aten::AddTo, Offset);
    else
      update(aten::SubFrom, Zero);
    return true;
  }
  StringRef schema = isOneOf(writer, {aten::MulBy}) ? aten::MulBy : aten::DivBy;
  update(schema, Scale);
  if (buffers[Offset])
    update(schema, Offset);
  return true;
}

bool FormFinder::Replay::apply(TorchOp writer) {
  const Aliasing &aliasing = finder.aliasing;
  TensorValue target = writer.getTensor(0);
  if (!target || writer.getRaw() || writer.getWrites() != ArrayRef<int64_t>{0})
    return false;
  // `tensor[part] *= scale` ends by copying the part onto itself.
  if (writer.getSchema() == aten::CopyTo &&
      aliasing.getStorage(writer.getOperand(1)) == aliasing.getStorage(root)) {
    store(writer, read(writer.getTensor(1)));
    return true;
  }
  if (llvm::any_of(writer.getOperands().drop_front(), [&](Value operand) {
        return finder.isWrittenFrom(operand, writer);
      }))
    return false;

  if (isOneOf(writer, {aten::AddTo, aten::SubFrom, aten::MulBy, aten::DivBy}))
    return applyArithmetic(writer);
  StringRef schema = writer.getSchema();
  if (schema == aten::ZeroOut ||
      (schema == aten::FillWith && getNumber(writer, 1) == 0) ||
      (schema == aten::MaskedFillWith && getNumber(writer, 2) == 0)) {
    // Zero is zero at any scale, so the groups of the scale stay whole.
    for (size_t term : {kCodes, size_t{Zero}, size_t{Offset}}) {
      if (buffers[term]) {
        TensorValue view = getView(term, target);
        builder.clone(*writer)->setOperand(0, view);
      }
    }
    return true;
  }
  if (schema != aten::CopyTo && schema != aten::IndexCopyTo &&
      schema != aten::ScatterTo &&
      (schema != aten::IndexPutTo || getNumber(writer, 3, 0) != 0))
    return false;
  store(writer, finder.find(cast<TensorValue>(writer.getOperands().back())));
  return true;
}

FormFinder::MaybeForm FormFinder::throughWrites(TensorValue value) {
  // One op must make the storage, and plain views of one type the rest.
  TensorValue root;
  for (Value member : aliasing.getAliases(value)) {
    auto alias = cast<TensorValue>(member);
    auto op = alias.getDefiningOp<TorchOp>();
    if (!op || op.getRaw() || alias.getType().getNeg() ||
        alias.getType().getElementType() != value.getType().getElementType() ||
        (!op.getAliases().empty() && op.getNumOperands() != 1))
      return std::nullopt;
    if (op.getAliases().empty())
      root = alias;
  }
  if (!root || ShapedType::isDynamicShape(root.getType().getStrides()))
    return std::nullopt;

  Replay replay(*this, root);
  if (!replay.start() ||
      !llvm::all_of(aliasing.getWriters(value),
                    [&](TorchOp writer) { return replay.apply(writer); }))
    return std::nullopt;
  WeightForm form = replay.read(value);
  // Without planes the tensor serves as codes, and is made only once.
  return form.hasVaryingPlane() ? MaybeForm(form) : std::nullopt;
}
