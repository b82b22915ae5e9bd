// A list of instructions, which may hold branches and loops.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Machine/Block.h"
#include "Machine/Library.h"

#include <span>

namespace husk::runtime {

Registers checkRegisters(Registers registers, size_t count) {
  for (uint32_t index : registers)
    TORCH_CHECK(index < count, "the program has no register ", index);
  return registers;
}

/// All are read before any is written, since a loop may pass its values round.
static void assign(Frame &frame, std::span<const uint32_t> to,
                   std::span<const uint32_t> from) {
  c10::SmallVector<c10::IValue, 4> values;
  for (uint32_t index : from)
    values.push_back(frame[index]);
  for (size_t position = 0; position < to.size(); ++position)
    frame[to[position]] = std::move(values[position]);
}

namespace {
/// A side of a branch, or the body of a loop.
struct Region {
  Region(const schema::BlockT &own, size_t numResults, size_t numRegisters,
         Library &library)
      : block(own.instructions, numRegisters, library),
        arguments(checkRegisters(own.arguments, numRegisters)),
        results(checkRegisters(own.results, numRegisters)) {
    TORCH_CHECK(results.size() == numResults,
                "a branch or a loop lacks results");
  }
  Block block;
  Registers arguments, results;
};
} // namespace

static Action decodeBranch(const Encoded &encoded, size_t numRegisters,
                           Library &library) {
  const schema::BranchT &own = *encoded.action.AsBranch();
  size_t count = encoded.results.size();
  return [condition = encoded.operands.at(0), out = encoded.results,
          ifTrue = Region(*own.if_true, count, numRegisters, library),
          ifFalse = Region(*own.if_false, count, numRegisters, library)](
             Frame &frame) {
    const Region &taken = frame[condition].toBool() ? ifTrue : ifFalse;
    taken.block.run(frame);
    assign(frame, out, taken.results);
  };
}

static Action decodeLoop(const Encoded &encoded, size_t numRegisters,
                         Library &library) {
  enum Operand : uint8_t { Start, End, Step, FirstCarried };
  size_t count = encoded.results.size();
  Region body(*encoded.action.AsLoop()->body, count, numRegisters, library);
  TORCH_CHECK(encoded.operands.size() == FirstCarried + count &&
                  body.arguments.size() == 1 + count,
              "a loop lacks operands");
  return [in = encoded.operands, out = encoded.results, body](Frame &frame) {
    std::span carried = std::span(body.arguments).subspan(1);
    int64_t step = frame[in[Step]].toInt(), position = frame[in[Start]].toInt();
    TORCH_CHECK(step > 0, "the step of a loop must be positive, but is ", step);
    assign(frame, carried, std::span(in).subspan(FirstCarried));
    for (bool isPast = false; !isPast && position < frame[in[End]].toInt();
         isPast = __builtin_add_overflow(position, step, &position)) {
      frame[body.arguments[0]] = position;
      body.block.run(frame);
      assign(frame, carried, body.results);
    }
    assign(frame, out, carried);
  };
}

static Action decodeAction(const Encoded &encoded, size_t numRegisters,
                           Library &library) {
  using Kind = schema::Action;
  switch (encoded.action.type) {
  case Kind::Call:
    return decodeCall(encoded);
  case Kind::Arithmetic:
    return decodeArithmetic(encoded);
  case Kind::Literal:
    return decodeLiteral(encoded);
  case Kind::Extent:
    return decodeExtent(encoded);
  case Kind::Item:
    return decodeItem(encoded);
  case Kind::Assume:
    return decodeAssume(encoded);
  case Kind::Raise:
    return [message = encoded.action.AsRaise()->message](Frame &) {
      throw std::runtime_error(message);
    };
  case Kind::Alloc:
    return decodeAlloc(encoded);
  case Kind::MapLaunch:
    return decodeMapLaunch(encoded, library.code);
  case Kind::GPULaunch:
    return decodeGPULaunch(encoded, library);
  case Kind::CheckedCall:
    return decodeCheckedCall(encoded, library);
  case Kind::Unlowered:
    return [](Frame &) { TORCH_CHECK(false, "a fused op has no kernel"); };
  case Kind::Branch:
    return decodeBranch(encoded, numRegisters, library);
  case Kind::Loop:
    return decodeLoop(encoded, numRegisters, library);
  default:
    TORCH_CHECK(false, "the program has an instruction that the runtime lacks");
  }
}

Block::Block(const std::vector<std::unique_ptr<Encoded>> &list,
             size_t numRegisters, Library &library) {
  std::vector<const Encoded *> launches;
  Registers dying;
  for (const auto &encoded : list) {
    checkRegisters(encoded->operands, numRegisters);
    checkRegisters(encoded->results, numRegisters);
    std::ranges::copy(checkRegisters(encoded->dying, numRegisters),
                      std::back_inserter(dying));
    const schema::LaunchT *launch = encoded->action.AsLaunch();
    if (launch)
      launches.push_back(encoded.get());
    if (launch && launch->with_next)
      continue;
    instructions.push_back(
        {launch ? decodeLaunches(std::exchange(launches, {}), library.code)
                : decodeAction(*encoded, numRegisters, library),
         std::exchange(dying, {})});
  }
}

} // namespace husk::runtime
