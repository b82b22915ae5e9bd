// Constants, arithmetic on sizes, and the guards that use it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Machine/Instruction.h"
#include "husk/Runtime/Executable.h"

#include <ATen/core/Tensor.h>
#include <c10/util/generic_math.h>

#include <bit>

namespace husk::runtime {

/// In the order of the schema's enum, after `Absent`.
static constexpr std::array kDtypes = {at::kBool,          at::kChar,
                                       at::kShort,         at::kInt,
                                       at::kLong,          at::kByte,
                                       at::kUInt16,        at::kUInt32,
                                       at::kUInt64,        at::kHalf,
                                       at::kBFloat16,      at::kFloat,
                                       at::kDouble,        at::kComplexHalf,
                                       at::kComplexFloat,  at::kComplexDouble,
                                       at::kFloat8_e4m3fn, at::kFloat8_e4m3fnuz,
                                       at::kFloat8_e5m2,   at::kFloat8_e5m2fnuz,
                                       at::kFloat8_e8m0fnu};
static_assert(kDtypes.size() == static_cast<size_t>(schema::DType::MAX));

c10::ScalarType decodeDtype(schema::DType dtype) {
  size_t position = static_cast<size_t>(dtype) - 1;
  TORCH_CHECK(position < kDtypes.size(),
              "the program has a dtype that PyTorch lacks");
  return kDtypes[position];
}

schema::DType encodeDtype(c10::ScalarType dtype) {
  size_t position = std::ranges::find(kDtypes, dtype) - kDtypes.begin();
  return static_cast<schema::DType>((position + 1) % (kDtypes.size() + 1));
}

c10::IValue decodeConstant(const schema::ConstantT &constant) {
  using enum schema::ConstantKind;
  switch (constant.kind) {
  case Truth:
    return constant.integer != 0;
  case Integer:
    return constant.integer;
  case Real:
    return constant.reals.at(0);
  case Complex:
    return c10::complex<double>(constant.reals.at(0), constant.reals.at(1));
  case Text:
    return constant.text;
  case Device:
    return c10::Device(constant.text);
  case ElementType:
    return decodeDtype(constant.dtype);
  default:
    return {};
  }
}

template <typename T, typename Compute>
static Action binary(const Encoded &encoded, Compute compute) {
  return [compute, a = encoded.operands.at(0), b = encoded.operands.at(1),
          out = encoded.results.at(0)](Frame &frame) {
    frame[out] = compute(frame[a].to<T>(), frame[b].to<T>());
  };
}

/// Sizes are computed before the guards that would have ruled out a zero.
template <typename T>
static T checkDivisor(T divisor) {
  if (divisor == 0)
    throw NotApplicable("no number is divided by zero");
  return divisor;
}

/// Python's integers never wrap around.
template <typename Compute>
static Action checkedBinary(const Encoded &encoded, Compute overflows) {
  return binary<int64_t>(encoded, [=](int64_t a, int64_t b) {
    int64_t result = 0;
    if (overflows(a, b, &result))
      throw NotApplicable("an integer needs more than 64 bits");
    return result;
  });
}

/// Of two integers or two floats.
template <typename Relation>
static Action compare(const Encoded &encoded, Relation holds) {
  return [holds, a = encoded.operands.at(0), b = encoded.operands.at(1),
          out = encoded.results.at(0)](Frame &frame) {
    frame[out] = frame[a].isInt()
                     ? holds(frame[a].toInt(), frame[b].toInt())
                     : holds(frame[a].toDouble(), frame[b].toDouble());
  };
}

Action decodeArithmetic(const Encoded &encoded) {
  using enum schema::Operation;
  using Int = int64_t;
  const Registers &in = encoded.operands;
  uint32_t out = encoded.results.at(0);
  switch (encoded.action.AsArithmetic()->operation) {
  case AddInts:
    return checkedBinary(encoded, [](Int a, Int b, Int *result) {
      return __builtin_add_overflow(a, b, result);
    });
  case SubtractInts:
    return checkedBinary(encoded, [](Int a, Int b, Int *result) {
      return __builtin_sub_overflow(a, b, result);
    });
  case MultiplyInts:
    return checkedBinary(encoded, [](Int a, Int b, Int *result) {
      return __builtin_mul_overflow(a, b, result);
    });
  case FloorDivide:
    return binary<Int>(encoded, [](Int a, Int b) {
      return c10::div_floor_integer(a, checkDivisor(b));
    });
  case Minimum:
    return binary<Int>(encoded, [](Int a, Int b) { return std::min(a, b); });
  case Maximum:
    return binary<Int>(encoded, [](Int a, Int b) { return std::max(a, b); });
  case AddFloats:
    return binary<double>(encoded, std::plus());
  case SubtractFloats:
    return binary<double>(encoded, std::minus());
  case MultiplyFloats:
    return binary<double>(encoded, std::multiplies());
  case Divide:
    return binary<double>(
        encoded, [](double a, double b) { return a / checkDivisor(b); });
  case And:
    return binary<bool>(encoded, std::logical_and());
  case Or:
    return binary<bool>(encoded, std::logical_or());
  case Xor:
    return binary<bool>(encoded, std::not_equal_to());
  case Equal:
    return compare(encoded, std::equal_to());
  case Unequal:
    return compare(encoded, std::not_equal_to());
  case Less:
    return compare(encoded, std::less());
  case AtMost:
    return compare(encoded, std::less_equal());
  case Greater:
    return compare(encoded, std::greater());
  case AtLeast:
    return compare(encoded, std::greater_equal());
  case ToFloat:
    return [out, a = in.at(0)](Frame &frame) {
      frame[out] = static_cast<double>(frame[a].toInt());
    };
  case Copy:
    return [out, a = in.at(0)](Frame &frame) { frame[out] = frame[a]; };
  case Select:
    return [out, a = in.at(0), b = in.at(1), c = in.at(2)](Frame &frame) {
      frame[out] = frame[frame[a].toBool() ? b : c];
    };
  case Undefined:
    return [](Frame &) {};
  }
  TORCH_CHECK(false, "the program has arithmetic that the runtime lacks");
}

Action decodeLiteral(const Encoded &encoded) {
  return [out = encoded.results.at(0),
          value = decodeConstant(*encoded.action.AsLiteral()->value)](
             Frame &frame) { frame[out] = value; };
}

Action decodeExtent(const Encoded &encoded) {
  return [in = encoded.operands.at(0), out = encoded.results.at(0),
          own = *encoded.action.AsExtent()](Frame &frame) {
    const at::Tensor &tensor = frame[in].toTensor();
    frame[out] = own.is_stride ? tensor.stride(own.dim) : tensor.size(own.dim);
  };
}

Action decodeItem(const Encoded &encoded) {
  return
      [in = encoded.operands.at(0), out = encoded.results.at(0)](Frame &frame) {
        c10::Scalar value = frame[in].toTensor().item();
        frame[out] = value.isFloatingPoint() ? c10::IValue(value.toDouble())
                                             : c10::IValue(value.toLong());
      };
}

static bool holds(const at::Tensor &tensor, const c10::IValue &expected) {
  c10::Scalar value = tensor.item();
  if (expected.isDouble())
    return std::bit_cast<int64_t>(value.toDouble()) ==
           std::bit_cast<int64_t>(expected.toDouble());
  return value.toLong() == expected.toScalar().toLong();
}

Action decodeAssume(const Encoded &encoded) {
  const schema::AssumeT &own = *encoded.action.AsAssume();
  return [in = encoded.operands.at(0), message = own.message,
          expected = own.value ? decodeConstant(*own.value)
                               : c10::IValue()](Frame &frame) {
    if (expected.isNone() ? !frame[in].toBool()
                          : !holds(frame[in].toTensor(), expected))
      throw NotApplicable(message);
  };
}

} // namespace husk::runtime
