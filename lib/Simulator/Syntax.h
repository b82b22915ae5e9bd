// PTX as it is written.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_SIMULATOR_SYNTAX_H
#define HUSK_LIB_SIMULATOR_SYNTAX_H

#include "husk/Simulator/Simulator.h"

#include <map>
#include <set>
#include <sstream>

namespace husk::simulator {

template <typename... Parts>
[[noreturn]] void fail(const Parts &...parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Fault(message.str());
}

enum class Space : uint8_t { Generic, Global, Shared, Local, Param, Const };

struct Operand {
  /// One name or number; or those in `{a, b}`, or on both sides of `a|b`.
  std::vector<std::string> parts;
  /// The constant in `[a + 4]`.
  int64_t offset = 0;
  bool isNegated = false;
};

struct Statement {
  size_t line = 0;
  std::string opcode;
  /// It has no parts if there is no `@p`.
  Operand predicate;
  std::vector<Operand> operands;
};

struct Variable {
  std::string name;
  Space space = Space::Generic;
  /// The element type, such as "u32".
  std::string type;
  /// The size is 0 for an array of shared memory that the launch sizes.
  size_t size = 0, alignment = 1;
  std::vector<std::byte> initial;
};

struct KernelSyntax {
  std::vector<Variable> variables;
  std::set<std::string> registers;
  std::map<std::string, size_t> labels;
  std::vector<Statement> statements;
};

/// The kernels by name. Each has the module's variables among its own.
std::map<std::string, KernelSyntax> parse(std::string_view ptx);

/// The bits of a number as PTX spells it.
uint64_t parseNumber(std::string_view text);

} // namespace husk::simulator

#endif // HUSK_LIB_SIMULATOR_SYNTAX_H
