// What the instructions of a program have in common.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_INSTRUCTION_H
#define HUSK_LIB_RUNTIME_INSTRUCTION_H

#include "Journal.h"

#include <ATen/core/ivalue.h>
#include <nlohmann/json_fwd.hpp>

#include <functional>
#include <vector>

namespace husk::runtime {

class CodeMapping;
using Json = nlohmann::json;
using Registers = std::vector<uint32_t>;

/// The state of one run of a function.
struct Frame {
  c10::IValue &operator[](uint32_t index) { return registers[index]; }

  std::vector<c10::IValue> registers;
  /// Kept between operator calls to save allocations.
  std::vector<c10::IValue> stack;
  Journal journal;
};

/// An instruction as it is read: its operands, its results and its own fields.
struct Encoded {
  const Json &fields;
  Registers in, out;
};

/// An instruction as it is run, with all its decoding done.
using Action = std::function<void(Frame &)>;

/// `husk.op`.
Action decodeOperatorCall(const Encoded &encoded);
/// `husk.alloc` and `husk.launch`.
Action decodeAlloc(const Encoded &encoded);
Action decodeLaunch(const Encoded &encoded, const CodeMapping &code);
/// The `arith` ops, `husk.extent` and the two `husk.assume` ops.
Action decodeScalarOp(const Encoded &encoded);

/// A number, string, dtype or None.
c10::IValue decodeConstant(const Json &constant);
/// MLIR's name for an element type.
c10::ScalarType decodeDtype(const std::string &name);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_INSTRUCTION_H
