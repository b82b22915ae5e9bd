// Calls any operator through PyTorch's dispatcher.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Machine/Instruction.h"
#include "Weights/Contents.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/CallOnce.h>

namespace husk::runtime {
namespace {

/// Builds the value of one parameter of a schema.
class Argument {
public:
  /// Takes the registers for its operands from `encoded.operands`, from `next`
  /// on.
  Argument(const schema::ConstantT &argument, c10::TypePtr type,
           const Encoded &encoded, size_t &next);
  explicit Argument(c10::IValue constant) : constant(std::move(constant)) {}

  c10::IValue build(Frame &frame) const {
    if (source)
      return coerce(frame[*source]);
    if (constant.isDevice())
      return frame.context.place(constant.toDevice());
    return elementType ? buildList(frame) : constant;
  }

private:
  c10::IValue coerce(const c10::IValue &value) const;
  c10::IValue buildList(Frame &frame) const;

  c10::TypeKind kind = c10::TypeKind::AnyType;
  c10::IValue constant;
  std::optional<uint32_t> source;
  /// Set for a list that is not constant.
  c10::TypePtr elementType;
  std::vector<Argument> elements;
};

} // namespace

/// The type under which the dispatcher holds a value of `type` in a list.
static c10::TypePtr getBoxedType(const c10::TypePtr &type) {
  return type->kind() == c10::TypeKind::SymIntType ? c10::IntType::get() : type;
}

Argument::Argument(const schema::ConstantT &argument, c10::TypePtr type,
                   const Encoded &encoded, size_t &next) {
  if (auto optional = type->cast<c10::OptionalType>())
    type = optional->getElementType();
  kind = type->kind();

  if (argument.kind == schema::ConstantKind::List) {
    auto list = type->cast<c10::ListType>();
    TORCH_CHECK(list, "a list is given for a parameter of type ", type->str());
    size_t first = next;
    elementType = getBoxedType(list->getElementType());
    for (const auto &element : argument.elements)
      elements.emplace_back(*element, elementType, encoded, next);
    if (next == first) {
      Frame unused;
      constant = buildList(unused);
      elementType = nullptr;
    }
  } else if (argument.kind == schema::ConstantKind::Operand) {
    source = encoded.operands.at(next++);
  } else {
    // The constant outlives the mode that the program is loaded in.
    c10::InferenceMode normalTensors(false);
    constant = coerce(decodeConstant(argument));
  }
}

/// Makes the conversions that PyTorch's Python bindings would.
c10::IValue Argument::coerce(const c10::IValue &value) const {
  if (value.isTensor() || value.isNone() || value.isDevice())
    return value;
  switch (kind) {
  case c10::TypeKind::TensorType:
    return at::native::wrapped_scalar_tensor(value.toScalar());
  case c10::TypeKind::FloatType:
    return value.toScalar().toDouble();
  case c10::TypeKind::DeviceObjType:
    return c10::Device(value.toStringRef());
  default:
    return value;
  }
}

c10::IValue Argument::buildList(Frame &frame) const {
  c10::impl::GenericList list(elementType);
  list.reserve(elements.size());
  for (const Argument &element : elements)
    list.push_back(element.build(frame));
  return list;
}

namespace {

class OperatorCall {
public:
  OperatorCall(const Encoded &encoded, const schema::CallT &call);
  void operator()(Frame &frame) const;

private:
  void saveEffects(Frame &frame) const;
  void storeResults(Frame &frame) const;
  void checkShapes(Frame &frame) const;

  c10::OperatorHandle handle;
  std::vector<Argument> arguments;
  Registers results;
  /// Those that the results must have, with -1 for any size. Often left out.
  std::vector<std::vector<int64_t>> shapes;
  /// That of the first result, where it may depend on PyTorch's default.
  std::optional<c10::ScalarType> dtype;
  /// The returns of the schema that have results.
  std::vector<size_t> newReturns;
  /// Whether the program says which those are. Otherwise its results are the
  /// tensors that turn out to be defined.
  bool knowsReturns;
  bool records, tracks;
  c10::DispatchKeySet excluded;
  /// The tensors, and the device's random numbers, that are saved before it.
  Registers saved;
  std::optional<c10::Device> savedGenerator;
  /// Whether it has an effect that is not saved.
  bool commits;
};

} // namespace

static c10::OperatorHandle findOperator(const std::string &schema) {
  size_t dot = schema.find('.');
  return c10::Dispatcher::singleton().findSchemaOrThrow(
      schema.substr(0, dot).c_str(),
      dot == std::string::npos ? "" : schema.c_str() + dot + 1);
}

OperatorCall::OperatorCall(const Encoded &encoded, const schema::CallT &call)
    : handle(findOperator(call.schema)), results(encoded.results),
      knowsReturns(call.lists_returns),
      records(call.autograd == schema::Autograd::Record),
      tracks(call.autograd == schema::Autograd::Track),
      // The trace was taken below autocast, so it already holds the casts.
      excluded(c10::autocast_dispatch_keyset), commits(call.commits) {
  for (size_t number : call.saves)
    saved.push_back(encoded.operands.at(number));
  if (!call.saves_generator.empty())
    savedGenerator.emplace(call.saves_generator);
  if (call.is_raw)
    excluded = excluded | c10::DispatchKeySet({c10::DispatchKey::Conjugate,
                                               c10::DispatchKey::Negative});
  if (!records && !tracks)
    excluded = excluded | c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  for (const auto &shape : call.shapes)
    shapes.push_back(shape->sizes);
  if (call.dtype != schema::DType::Absent)
    dtype = decodeDtype(call.dtype);

  const c10::FunctionSchema &schema = handle.schema();
  const auto &given = call.arguments;
  TORCH_CHECK(given.size() <= schema.arguments().size(),
              "too many arguments for ", schema);
  // It keeps what its gradient needs only in grad mode, even beneath autograd.
  records |= schema.name() == "aten::mkldnn_rnn_layer" &&
             results.size() == schema.returns().size();
  size_t next = 0;
  for (const c10::Argument &parameter : schema.arguments()) {
    const std::optional<c10::IValue> &fallback = parameter.default_value();
    if (dtype && parameter.name() == "dtype" &&
        schema.name().starts_with("aten::")) {
      arguments.emplace_back(c10::IValue(*dtype));
    } else if (arguments.size() < given.size()) {
      arguments.emplace_back(*given[arguments.size()], parameter.type(),
                             encoded, next);
    } else {
      TORCH_CHECK(fallback, "no '", parameter.name(), "' is given for ",
                  schema);
      arguments.emplace_back(*fallback);
    }
  }
  for (size_t position = 0; position < schema.returns().size(); ++position) {
    const c10::AliasInfo *alias = schema.returns()[position].alias_info();
    if ((!alias || !alias->isWrite()) &&
        !std::ranges::count(call.absent, position))
      newReturns.push_back(position);
  }
}

void OperatorCall::saveEffects(Frame &frame) const {
  for (uint32_t index : saved)
    frame.journal.saveTensor(frame[index].toTensor(),
                             handle.operator_name().name, frame.stack);
  if (savedGenerator)
    frame.journal.saveGenerator(frame.context.place(*savedGenerator));
  if (commits)
    frame.journal.commit(shapes.empty() || handle.schema().is_mutable());
}

void OperatorCall::storeResults(Frame &frame) const {
  size_t count = 0;
  auto store = [&](c10::IValue value) {
    // A factory that names no device has made its tensor on the CPU.
    if (frame.context.home && value.toTensor().defined())
      value = moveTo(value.toTensor(),
                     frame.context.place(value.toTensor().device()));
    if (count < results.size())
      frame[results[count]] = std::move(value);
    ++count;
  };
  auto storeDefined = [&](c10::IValue value) {
    if (value.isTensor() && value.toTensor().defined())
      store(std::move(value));
  };
  // A kernel may leave out what nobody has asked for, such as the sums that
  // attention keeps for its gradient. Which it does depends on the device.
  for (size_t position : newReturns) {
    c10::IValue &value = frame.stack[position];
    if (value.isList())
      std::ranges::for_each(value.toListRef(), storeDefined);
    else if (!knowsReturns)
      storeDefined(std::move(value));
    else if (value.isTensor() || value.isNone())
      store(value.isNone() ? c10::IValue(at::Tensor()) : std::move(value));
  }
  TORCH_CHECK(count == results.size(), handle.operator_name(), " returned ",
              count, " tensors, but ", results.size(), " when it was traced");
  TORCH_CHECK(!dtype || frame[results.at(0)].toTensor().scalar_type() == dtype,
              handle.operator_name(), " was traced with the default dtype ",
              *dtype, "; set that, or convert its integers to floats first");
}

void OperatorCall::checkShapes(Frame &frame) const {
  auto fits = [](int64_t traced, int64_t size) {
    return traced < 0 || traced == size;
  };
  for (size_t number = 0; number < shapes.size(); ++number) {
    const at::Tensor &result = frame[results.at(number)].toTensor();
    if (!result.defined() ||
        std::ranges::equal(shapes[number], result.sizes(), fits))
      continue;
    frame.journal.trustSchemas();
    TORCH_CHECK(false, handle.operator_name(), " returned the sizes ",
                result.sizes(), ", but ", c10::IntArrayRef(shapes[number]),
                " when it was traced");
  }
}

static bool isTrained(const c10::IValue &value) {
  return value.isTensor() && value.toTensor().requires_grad();
}

void OperatorCall::operator()(Frame &frame) const {
  for (const Argument &argument : arguments)
    frame.stack.push_back(argument.build(frame));
  if (!frame.context.isRecorded)
    saveEffects(frame);
  {
    // A view that is made with gradients off could never be given a history by
    // a write.
    auto needsGradient = [](const c10::IValue &value) {
      return value.isList() ? std::ranges::any_of(value.toListRef(), isTrained)
                            : isTrained(value);
    };
    c10::AutoGradMode gradMode(
        records || (tracks && c10::GradMode::is_enabled() &&
                    std::ranges::none_of(frame.stack, needsGradient)));
    c10::impl::ExcludeDispatchKeyGuard keys(excluded);
    handle.callBoxed(frame.stack);
  }
  storeResults(frame);
  checkShapes(frame);
  frame.stack.clear();
}

Action decodeCall(const Encoded &encoded) {
  OperatorCall call(encoded, *encoded.action.AsCall());
  if (!encoded.action.AsCall()->is_constant)
    return call;
  struct Constant {
    c10::once_flag isComputed;
    c10::IValue value;
  };
  return [call, out = encoded.results.at(0),
          constant = std::make_shared<Constant>()](Frame &frame) {
    c10::call_once(constant->isComputed, [&] {
      c10::InferenceMode normalTensors(false);
      call(frame);
      constant->value = frame[out];
    });
    frame[out] = constant->value;
  };
}

} // namespace husk::runtime
