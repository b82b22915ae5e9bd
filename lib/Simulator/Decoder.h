// Turns statements into instructions that are ready to run.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_SIMULATOR_DECODER_H
#define HUSK_LIB_SIMULATOR_DECODER_H

#include "Block.h"

namespace husk::simulator {

using Registers = std::vector<Register>;

/// Decodes the statements of one kernel. The code for an opcode takes the
/// modifiers that it knows, and any that is left over is an error.
class Decoder {
public:
  /// `addresses` has that of each variable, within its own space.
  Decoder(const KernelSyntax &syntax,
          const std::map<std::string, Bits> &addresses, Kernel &kernel)
      : syntax(syntax), addresses(addresses), kernel(kernel) {}

  void decode(const Statement &statement);

  /// The opcode without its modifiers.
  const std::string &getName() const { return name; }
  bool take(std::string_view modifier);
  /// Takes the first of `choices` that is there, and gives it or "".
  std::string_view takeAny(std::initializer_list<std::string_view> choices);
  /// Takes the first modifier that is a type.
  Type takeType();
  /// Takes `.rn` or one of its kin, or with a `suffix` such as `.rni`.
  std::optional<Rounding> takeRounding(std::string_view suffix = "");

  size_t getNumOperands() const { return statement->operands.size(); }
  const Operand &getOperand(size_t position) const;
  /// The `count` registers of an operand, or however many it has.
  Registers getList(size_t position,
                    std::optional<size_t> count = std::nullopt);
  Register get(size_t position) { return getList(position, 1).front(); }
  Register getConstant(Bits value) { return resolve(std::to_string(value)); }

  /// What is being decoded.
  Instruction instruction;

private:
  Register resolve(const std::string &atom);
  bool decodeControl();

  const KernelSyntax &syntax;
  const std::map<std::string, Bits> &addresses;
  Kernel &kernel;
  std::map<std::string, Register> registers;

  const Statement *statement = nullptr;
  std::string name;
  std::vector<std::string> modifiers;
};

// Each fills in `decoder.instruction`, or returns false for another's opcode.
bool decodeArithmetic(Decoder &decoder);
bool decodeConversion(Decoder &decoder);
bool decodeMemoryOp(Decoder &decoder);
bool decodeWarpOp(Decoder &decoder);
bool decodeWarpgroupOp(Decoder &decoder);

/// Sets operand 0 to `compute(a, b, c, d)` of the `count` operands after it.
template <typename Compute>
void setPure(Decoder &decoder, size_t count, Compute compute) {
  if (decoder.getNumOperands() != count + 1)
    fail("expected ", count + 1, " operands");
  std::array<Register, 4> in{};
  for (size_t position = 0; position < count; ++position) {
    if (decoder.getOperand(position + 1).isNegated ||
        decoder.getOperand(position + 1).offset)
      fail("operand ", position + 1, " must be a plain register or number");
    in[position] = decoder.get(position + 1);
  }
  decoder.instruction.action = [=, out = decoder.get(0)](Thread &thread) {
    thread[out] =
        compute(thread[in[0]], thread[in[1]], thread[in[2]], thread[in[3]]);
  };
}

/// Where the shared and the local memory lie among generic addresses, and the
/// host has nothing.
inline constexpr Bits kSharedWindow = Bits{1} << 62,
                      kLocalWindow = Bits{1} << 61;

} // namespace husk::simulator

#endif // HUSK_LIB_SIMULATOR_DECODER_H
