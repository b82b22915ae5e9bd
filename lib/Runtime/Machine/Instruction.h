// What the instructions of a program have in common.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_MACHINE_INSTRUCTION_H
#define HUSK_LIB_RUNTIME_MACHINE_INSTRUCTION_H

#include "Machine/Journal.h"
#include "husk/Runtime/Driver.h"
#include "husk/Schema/Executable.h"

#include <ATen/core/ivalue.h>

#include <functional>
#include <vector>

namespace husk::runtime {

class CodeMapping;
class Library;
using Registers = std::vector<uint32_t>;

/// Where a function runs.
struct RunContext {
  Driver &getDriver() const { return driver ? *driver : Driver::getCUDA(); }
  /// The device that stands for `named` in the program.
  c10::Device place(c10::Device named) const {
    return home && (named.is_cuda() || named.is_cpu()) ? *home : named;
  }

  /// Null for NVIDIA's.
  Driver *driver = nullptr;
  /// The device that stands in for all others, in a recipe or a simulation.
  std::optional<c10::Device> home = std::nullopt;
  /// See `GPULaunch::isCheck`.
  bool isCheck = false;
  /// Whether the run only goes into a CUDA graph, and so has nothing to undo.
  bool isRecorded = false;
};

/// The state of one run of a function.
struct Frame {
  c10::IValue &operator[](uint32_t index) { return registers[index]; }

  std::vector<c10::IValue> registers;
  /// Kept between operator calls to save allocations.
  std::vector<c10::IValue> stack;
  Journal journal;
  RunContext context;
  /// For each `buffer` of a `husk.alloc`, its tensor once it has one.
  std::vector<at::Tensor> buffers;
  /// The memory of the other large results of kernels, in use or not.
  std::vector<c10::Storage> large;
};

/// An instruction as it is run, with all its decoding done.
using Action = std::function<void(Frame &)>;

// Each of these decodes an instruction with the action of that name.
using Encoded = schema::InstructionT;
Action decodeCall(const Encoded &encoded);
Action decodeArithmetic(const Encoded &encoded);
Action decodeLiteral(const Encoded &encoded);
Action decodeExtent(const Encoded &encoded);
Action decodeItem(const Encoded &encoded);
Action decodeAssume(const Encoded &encoded);
Action decodeAlloc(const Encoded &encoded);
Action decodeLaunches(const std::vector<const Encoded *> &together,
                      const CodeMapping &code);
Action decodeMapLaunch(const Encoded &encoded, const CodeMapping &code);
Action decodeGPULaunch(const Encoded &encoded, Library &library);
Action decodeCheckedCall(const Encoded &encoded, Library &library);

/// Whether a kernel can read `tensor` where it is.
inline bool isPlainMemory(const at::Tensor &tensor) {
  return tensor.is_contiguous() && !tensor.is_neg() && !tensor._is_zerotensor();
}

/// Passes `message` to the handler of `setWarningHandler`.
void warn(const std::string &message);

/// Any but a list or an operand.
c10::IValue decodeConstant(const schema::ConstantT &constant);
c10::ScalarType decodeDtype(schema::DType dtype);
/// `Absent` if the schema has none for `dtype`.
schema::DType encodeDtype(c10::ScalarType dtype);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_MACHINE_INSTRUCTION_H
