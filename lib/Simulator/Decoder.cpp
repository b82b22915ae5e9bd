// Resolves the operands of statements, and decodes those that steer a thread.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Decoder.h"

#include <algorithm>

namespace husk::simulator {

/// What a register holds before its first write: a NaN in every float type.
static constexpr Bits kUndefined = ~Bits{0};

bool Decoder::take(std::string_view modifier) {
  auto found = std::ranges::find(modifiers, modifier);
  if (found == modifiers.end())
    return false;
  modifiers.erase(found);
  return true;
}

std::string_view
Decoder::takeAny(std::initializer_list<std::string_view> choices) {
  const auto *found = std::ranges::find_if(
      choices, [&](std::string_view choice) { return take(choice); });
  return found == choices.end() ? "" : *found;
}

Type Decoder::takeType() {
  for (auto modifier = modifiers.begin(); modifier != modifiers.end();
       ++modifier) {
    if (std::optional<Type> type = Type::parse(*modifier)) {
      modifiers.erase(modifier);
      return *type;
    }
  }
  fail("it lacks a type that the simulator knows");
}

std::optional<Rounding> Decoder::takeRounding(std::string_view suffix) {
  for (auto [text, rounding] : {std::pair("rn", Rounding::Nearest),
                                {"rz", Rounding::Zero},
                                {"rm", Rounding::Down},
                                {"rp", Rounding::Up}})
    if (take(std::string(text).append(suffix)))
      return rounding;
  return std::nullopt;
}

const Operand &Decoder::getOperand(size_t position) const {
  if (position >= getNumOperands())
    fail("it has too few operands");
  return statement->operands[position];
}

Registers Decoder::getList(size_t position, std::optional<size_t> count) {
  const std::vector<std::string> &parts = getOperand(position).parts;
  if (count && parts.size() != *count)
    fail("operand ", position, " needs ", *count, " registers, but has ",
         parts.size());
  Registers list(parts.size());
  std::ranges::transform(parts, list.begin(), [&](const std::string &part) {
    return resolve(part);
  });
  return list;
}

static std::function<Bits(const Thread &)> findSpecial(std::string_view name) {
  if (name == "%laneid")
    return [](const Thread &thread) { return thread.getLane(); };
  size_t axis = name.ends_with(".x") ? 0 : name.ends_with(".y") ? 1 : 2;
  if (axis == 2 && !name.ends_with(".z"))
    return {};
  name.remove_suffix(2);
  if (name == "%ctaid")
    return [=](const Thread &thread) { return thread.block->index[axis]; };
  if (name == "%nctaid")
    return [=](const Thread &thread) {
      return thread.block->grid.launch.grid[axis];
    };
  if (name == "%ntid")
    return [=](const Thread &thread) {
      return thread.block->grid.launch.block[axis];
    };
  if (name != "%tid")
    return {};
  return [=](const Thread &thread) {
    auto [x, y, z] = thread.block->grid.launch.block;
    return thread.now.thread / std::array{1U, x, x * y}[axis] %
           std::array{x, y, z}[axis];
  };
}

Register Decoder::resolve(const std::string &atom) {
  auto [entry, isNew] = registers.try_emplace(atom, kernel.registers.size());
  if (!isNew)
    return entry->second;
  Bits &initial = kernel.registers.emplace_back(kUndefined);
  if (auto variable = addresses.find(atom); variable != addresses.end())
    initial = variable->second;
  else if (std::isdigit(static_cast<unsigned char>(atom[0])) || atom[0] == '-')
    initial = parseNumber(atom);
  else if (atom == "WARP_SZ")
    initial = kWarpSize;
  else if (auto special = findSpecial(atom))
    kernel.specials.emplace_back(entry->second, special);
  else if (atom != "_" && !syntax.registers.contains(atom))
    fail("'", atom, "' is not declared");
  return entry->second;
}

bool Decoder::decodeControl() {
  if (name == "bra") {
    take("uni");
    auto label = syntax.labels.find(getOperand(0).parts[0]);
    if (label == syntax.labels.end())
      fail("there is no label ", getOperand(0).parts[0]);
    instruction.action = [target = label->second](Thread &thread) {
      thread.next = target;
    };
  } else if (name == "ret" || name == "exit") {
    instruction.action = [](Thread &thread) {
      thread.state = Thread::State::Done;
    };
  } else if (name == "trap") {
    instruction.action = [](Thread &) { fail("the kernel traps"); };
  } else if (name == "membar" || name == "fence") {
    // That of a proxy, or within the block, orders nothing that is not in order
    // here.
    bool isProxy = take("proxy") && take("async");
    takeAny({"sc", "acq_rel", "shared"});
    bool isWide = !isProxy && takeAny({"cta", "gl", "gpu", "sys"}) != "cta";
    kernel.hasFence |= isWide;
    instruction.action = [isWide](Thread &thread) {
      thread.hasFenced |= isWide;
    };
  } else if (name == "griddepcontrol") {
    // A launch ends before the next one starts.
    bool waits = takeAny({"wait", "launch_dependents"}) == "wait";
    kernel.awaits |= waits;
    instruction.action = [waits](Thread &thread) {
      thread.hasAwaited |= waits;
    };
  } else if ((name == "bar" || name == "barrier") &&
             std::ranges::count(modifiers, "warp") == 0) {
    if (!take("sync") || getNumOperands() != 1)
      fail("only a barrier that all threads wait at is supported");
    take("cta");
    take("aligned");
    instruction.action = [number = get(0)](Thread &thread) {
      thread.state = Thread::State::AtBarrier;
      thread.barrier = lowBits(thread[number], 32);
    };
  } else {
    return false;
  }
  return true;
}

void Decoder::decode(const Statement &next) try {
  statement = &next;
  modifiers.clear();
  std::istringstream words(next.opcode);
  std::getline(words, name, '.');
  for (std::string word; std::getline(words, word, '.');)
    modifiers.push_back(word == "shared::cta" ? "shared" : word);

  instruction = {};
  if (!next.predicate.parts.empty())
    instruction.predicate = resolve(next.predicate.parts[0]);
  instruction.isNegated = next.predicate.isNegated;
  if (!decodeControl() && !decodeMemoryOp(*this) && !decodeWarpOp(*this) &&
      !decodeWarpgroupOp(*this) && !decodeConversion(*this) &&
      !decodeArithmetic(*this))
    fail("the simulator does not know this instruction");
  if (!modifiers.empty())
    fail("the simulator does not know the modifier .", modifiers.front());
  kernel.instructions.push_back(std::move(instruction));
} catch (const Fault &fault) {
  fail("line ", next.line, " (", next.opcode, "): ", fault.what());
}

} // namespace husk::simulator
