// Translates the instructions of a version 1 file to the schema.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Safetensors.h"
#include "Files/Version1.h"
#include "husk/Schema/Buffers.h"

#include <nlohmann/json.hpp>

#include <bit>

namespace husk::runtime {

using Json = nlohmann::json;
using schema::append, schema::choose, schema::emplace;

/// The member of `Enum` that has the place of `name` among `names`.
template <typename Enum>
static Enum findByName(std::string_view name,
                       std::initializer_list<std::string_view> names) {
  const auto *found = std::ranges::find(names, name);
  TORCH_CHECK(found != names.end(), "version 1 has nothing called '", name,
              "'");
  return static_cast<Enum>(found - names.begin());
}

schema::DType translateDtype(const std::string &name) {
  return findByName<schema::DType>(name, {"",
                                          "i1",
                                          "i8",
                                          "i16",
                                          "i32",
                                          "i64",
                                          "ui8",
                                          "ui16",
                                          "ui32",
                                          "ui64",
                                          "f16",
                                          "bf16",
                                          "f32",
                                          "f64",
                                          "complex<f16>",
                                          "complex<f32>",
                                          "complex<f64>",
                                          "f8E4M3FN",
                                          "f8E4M3FNUZ",
                                          "f8E5M2",
                                          "f8E5M2FNUZ",
                                          "f8E8M0FNU"});
}

void translateType(const Json &old, schema::TensorTypeT &type) {
  type.dtype = translateDtype(old.at("dtype"));
  old.at("shape").get_to(type.shape);
  type.strides = old.value("strides", type.strides);
  type.device = old.value("device", "");
}

static void translateConstant(const Json &old, schema::ConstantT &constant) {
  using enum schema::ConstantKind;
  if (old.is_boolean() || old.is_number_integer()) {
    constant.kind = old.is_boolean() ? Truth : Integer;
    constant.integer = old.is_boolean() ? old.get<bool>() : old.get<int64_t>();
  } else if (old.is_string()) {
    constant.kind = Text;
    constant.text = old;
  } else if (old.is_array()) {
    constant.kind = List;
    for (const Json &element : old)
      translateConstant(element, append(constant.elements));
  } else if (old.contains("operand")) {
    constant.kind = Operand;
  } else if (old.contains("dtype")) {
    constant.kind = ElementType;
    constant.dtype = translateDtype(old["dtype"]);
  } else if (!old.is_null()) {
    constant.kind = old.contains("float") ? Real : Complex;
    for (int64_t bits : old.contains("float") ? Json::array({old["float"]})
                                              : old.at("complex"))
      constant.reals.push_back(std::bit_cast<double>(bits));
  }
}

static void translateCall(const Json &old, schema::CallT &call) {
  call.schema = old.at("schema");
  for (const Json &argument : old.at("arguments"))
    translateConstant(argument, append(call.arguments));
  call.autograd = findByName<schema::Autograd>(
      old.at("autograd").get<std::string>(), {"skip", "track", "record"});
  call.dtype = translateDtype(old.value("dtype", ""));
  call.is_raw = old.value("raw", false);
  call.is_constant = old.value("constant", false);
  call.saves = old.value("saves", call.saves);
  call.saves_generator = old.value("saves_generator", "");
  call.commits = old.value("commits", false);
}

static void translateAction(const Json &old, schema::ActionUnion &action) {
  using namespace schema;
  std::string op = old.at("op");
  if (op == "husk.op") {
    translateCall(old, choose<CallT>(action));
  } else if (op == "husk.alloc") {
    auto &alloc = choose<AllocT>(action);
    translateType(old, emplace(alloc.type));
    alloc.buffer =
        old.at("buffer").is_null() ? 0 : old["buffer"].get<uint16_t>() + 1;
  } else if (op == "husk.launch") {
    auto &launch = choose<LaunchT>(action);
    launch.kernel = old.at("kernel");
    launch.with_next = old.at("with_next");
  } else if (op == "husk.map_launch") {
    auto &launch = choose<MapLaunchT>(action);
    launch.kernel = old.at("kernel");
    old.at("offsets").get_to(launch.offsets);
    for (const Json &view : old.at("views"))
      translateType(view, append(launch.views));
  } else if (op == "husk.gpu_launch") {
    choose<GPULaunchT>(action).kernel = old.at("kernel");
  } else if (op == "husk.checked_call") {
    auto &call = choose<CheckedCallT>(action);
    old.at("callees").get_to(call.callees);
    old.at("limits").get_to(call.limits);
    call.unfused = old.at("unfused");
    call.weights = 1;
    call.sources = old.at("sources");
    call.weight_rows = old.at("weight_rows");
    call.description = old.at("description");
  } else if (op == "husk.extent") {
    auto &extent = choose<ExtentT>(action);
    extent.dim = old.at("dim");
    extent.is_stride = old.at("stride");
  } else if (op == "husk.assume" || op == "husk.assume_value") {
    auto &assume = choose<AssumeT>(action);
    assume.message = old.at("message");
    if (old.contains("value"))
      translateConstant(old["value"], emplace(assume.value));
  } else if (op == "arith.constant") {
    translateConstant(old.at("value"), emplace(choose<LiteralT>(action).value));
  } else {
    choose<ArithmeticT>(action).operation = findByName<Operation>(
        old.value("predicate", op),
        {"arith.addi",  "arith.subi",  "arith.muli", "arith.floordivsi",
         "arith.minsi", "arith.maxsi", "arith.addf", "arith.subf",
         "arith.mulf",  "arith.divf",  "arith.andi", "arith.ori",
         "arith.xori",  "eq",          "ne",         "slt",
         "sle",         "sgt",         "sge",        "arith.sitofp"});
  }
}

/// A saved program takes its weights packed, and so has no packs or recipes.
static void translateFunction(const Json &old, schema::FunctionT &function) {
  function.registers = old.at("registers");
  function.arguments = old.at("arguments");
  old.at("written").get_to(function.written);
  old.at("results").get_to(function.results);
  for (auto [name, list] :
       {std::pair("prologue", &function.prologue), {"body", &function.body}}) {
    for (const Json &fields : old.at(name)) {
      schema::InstructionT &instruction = append(*list);
      translateAction(fields, instruction.action);
      fields.at("in").get_to(instruction.operands);
      fields.at("out").get_to(instruction.results);
      fields.at("free").get_to(instruction.dying);
    }
  }
}

std::string translateCode(std::string_view code) {
  // An empty line, a line of JSON, and the machine code.
  size_t end = code.find('\n', 1);
  TORCH_CHECK(end != std::string_view::npos, "the program is cut short");
  const Json old = parseJson(code.substr(0, end));
  schema::ExecutableT program;
  program.image.assign(code.begin() + end + 1, code.end());
  program.architecture = old.at("architecture");
  old.at("features").get_to(program.features);
  program.follows_arguments = old.value("follows_arguments", false);
  translateFunction(old.at("main"), emplace(program.main));
  for (const auto &[name, function] : old.at("functions").items()) {
    translateFunction(function, append(program.functions));
    program.functions.back()->name = name;
  }
  for (const auto &[name, start] : old.at("kernels").items()) {
    schema::KernelT &kernel = append(program.kernels);
    kernel.name = name;
    kernel.start = start;
  }
  for (const auto &[name, fields] : old.at("gpu_kernels").items()) {
    schema::GPUKernelT &kernel = append(program.gpu_kernels);
    kernel.name = name;
    kernel.ptx = fields.at("ptx");
    kernel.capability = fields.at("capability");
    kernel.threads = fields.at("threads");
    kernel.shared_bytes = fields.at("shared_bytes");
  }
  return schema::toBytes(program);
}

} // namespace husk::runtime
