// Constants, arithmetic on sizes, and the guards that use it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Instruction.h"
#include "husk/Runtime/Executable.h"

#include <ATen/core/Tensor.h>
#include <c10/util/generic_math.h>
#include <nlohmann/json.hpp>

#include <bit>
#include <set>

namespace husk::runtime {

c10::ScalarType decodeDtype(const std::string &name) {
  using enum c10::ScalarType;
  static const std::map<std::string, c10::ScalarType> dtypes = {
      {"i1", Bool},
      {"i8", Char},
      {"i16", Short},
      {"i32", Int},
      {"i64", Long},
      {"ui8", Byte},
      {"ui16", UInt16},
      {"ui32", UInt32},
      {"ui64", UInt64},
      {"f16", Half},
      {"bf16", BFloat16},
      {"f32", Float},
      {"f64", Double},
      {"complex<f16>", ComplexHalf},
      {"complex<f32>", ComplexFloat},
      {"complex<f64>", ComplexDouble},
      {"f8E4M3FN", Float8_e4m3fn},
      {"f8E4M3FNUZ", Float8_e4m3fnuz},
      {"f8E5M2", Float8_e5m2},
      {"f8E5M2FNUZ", Float8_e5m2fnuz},
      {"f8E8M0FNU", Float8_e8m0fnu}};
  auto found = dtypes.find(name);
  TORCH_CHECK(found != dtypes.end(), "PyTorch has no dtype for ", name);
  return found->second;
}

c10::IValue decodeConstant(const Json &constant) {
  auto toDouble = [](const Json &bits) {
    return std::bit_cast<double>(bits.get<int64_t>());
  };
  if (constant.is_null())
    return {};
  if (constant.is_boolean())
    return constant.get<bool>();
  if (constant.is_number_integer())
    return constant.get<int64_t>();
  if (constant.is_string())
    return constant.get<std::string>();
  if (constant.contains("float"))
    return toDouble(constant["float"]);
  if (constant.contains("dtype"))
    return decodeDtype(constant["dtype"]);
  const Json &parts = constant.at("complex");
  return c10::complex<double>(toDouble(parts.at(0)), toDouble(parts.at(1)));
}

template <typename T, typename Compute>
static Action binary(const Encoded &encoded, Compute compute) {
  return [compute, a = encoded.in.at(0), b = encoded.in.at(1),
          out = encoded.out.at(0)](Frame &frame) {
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

template <typename T>
static Action decodeComparison(const Encoded &encoded,
                               std::string_view relation) {
  if (relation.ends_with("eq"))
    return binary<T>(encoded, std::equal_to());
  if (relation.ends_with("ne"))
    return binary<T>(encoded, std::not_equal_to());
  if (relation.ends_with("lt"))
    return binary<T>(encoded, std::less());
  if (relation.ends_with("le"))
    return binary<T>(encoded, std::less_equal());
  if (relation.ends_with("gt"))
    return binary<T>(encoded, std::greater());
  return binary<T>(encoded, std::greater_equal());
}

static Action decodeArithmetic(const std::string &op, const Encoded &encoded) {
  using Int = int64_t;
  if (op == "arith.addi")
    return checkedBinary(encoded, [](Int a, Int b, Int *result) {
      return __builtin_add_overflow(a, b, result);
    });
  if (op == "arith.subi")
    return checkedBinary(encoded, [](Int a, Int b, Int *result) {
      return __builtin_sub_overflow(a, b, result);
    });
  if (op == "arith.muli")
    return checkedBinary(encoded, [](Int a, Int b, Int *result) {
      return __builtin_mul_overflow(a, b, result);
    });
  if (op == "arith.floordivsi")
    return binary<Int>(encoded, [](Int a, Int b) {
      return c10::div_floor_integer(a, checkDivisor(b));
    });
  if (op == "arith.minsi")
    return binary<Int>(encoded, [](Int a, Int b) { return std::min(a, b); });
  if (op == "arith.maxsi")
    return binary<Int>(encoded, [](Int a, Int b) { return std::max(a, b); });
  if (op == "arith.andi")
    return binary<bool>(encoded, std::logical_and());
  if (op == "arith.ori")
    return binary<bool>(encoded, std::logical_or());
  if (op == "arith.xori")
    return binary<bool>(encoded, std::not_equal_to());
  if (op == "arith.addf")
    return binary<double>(encoded, std::plus());
  if (op == "arith.subf")
    return binary<double>(encoded, std::minus());
  if (op == "arith.mulf")
    return binary<double>(encoded, std::multiplies());
  if (op == "arith.divf")
    return binary<double>(
        encoded, [](double a, double b) { return a / checkDivisor(b); });
  TORCH_CHECK(op == "arith.cmpi" || op == "arith.cmpf",
              "the runtime has no instruction ", op);

  // These are Python's comparisons: signed, and with a NaN false but for `!=`.
  static const std::set<std::string> ofIntegers = {"eq",  "ne",  "slt",
                                                   "sle", "sgt", "sge"},
                                     ofFloats = {"oeq", "une", "olt",
                                                 "ole", "ogt", "oge"};
  std::string predicate = encoded.fields.at("predicate");
  bool isFloat = op == "arith.cmpf";
  TORCH_CHECK((isFloat ? ofFloats : ofIntegers).contains(predicate),
              "the runtime has no comparison ", predicate);
  return isFloat ? decodeComparison<double>(encoded, predicate)
                 : decodeComparison<Int>(encoded, predicate);
}

static bool holds(const at::Tensor &tensor, const c10::IValue &expected) {
  c10::Scalar value = tensor.item();
  if (expected.isDouble())
    return std::bit_cast<int64_t>(value.toDouble()) ==
           std::bit_cast<int64_t>(expected.toDouble());
  return value.toLong() == expected.toScalar().toLong();
}

Action decodeScalarOp(const Encoded &encoded) {
  const Json &fields = encoded.fields;
  std::string op = fields.at("op");
  if (op == "arith.constant")
    return [out = encoded.out.at(0),
            value = decodeConstant(fields.at("value"))](Frame &frame) {
      frame[out] = value;
    };

  uint32_t in = encoded.in.at(0);
  if (op == "arith.sitofp")
    return [in, out = encoded.out.at(0)](Frame &frame) {
      frame[out] = static_cast<double>(frame[in].toInt());
    };
  if (op == "husk.extent")
    return [in, out = encoded.out.at(0), dim = fields.at("dim").get<int64_t>(),
            isStride = fields.at("stride").get<bool>()](Frame &frame) {
      const at::Tensor &tensor = frame[in].toTensor();
      frame[out] = isStride ? tensor.stride(dim) : tensor.size(dim);
    };
  if (op == "husk.item")
    return [in, out = encoded.out.at(0)](Frame &frame) {
      c10::Scalar value = frame[in].toTensor().item();
      frame[out] = value.isFloatingPoint() ? c10::IValue(value.toDouble())
                                           : c10::IValue(value.toLong());
    };
  if (op == "husk.assume")
    return
        [in, message = fields.at("message").get<std::string>()](Frame &frame) {
          if (!frame[in].toBool())
            throw NotApplicable(message);
        };
  if (op == "husk.assume_value")
    return [in, expected = decodeConstant(fields.at("value")),
            message = fields.at("message").get<std::string>()](Frame &frame) {
      if (!holds(frame[in].toTensor(), expected))
        throw NotApplicable(message);
    };
  return decodeArithmetic(op, encoded);
}

} // namespace husk::runtime
