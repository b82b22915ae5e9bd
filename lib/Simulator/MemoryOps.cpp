// Loads, stores, atomic operations and asynchronous copies.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Address.h"

#include <algorithm>
#include <cstring>

namespace husk::simulator {

using Use = Address::Use;

Address::Address(Decoder &decoder, size_t position, size_t size)
    : base(decoder.get(position)), offset(decoder.getOperand(position).offset),
      size(size) {
  for (auto [name, named] : {std::pair("shared", Space::Shared),
                             {"global", Space::Global},
                             {"local", Space::Local},
                             {"param", Space::Param},
                             {"const", Space::Const}})
    if (space == Space::Generic && decoder.take(name))
      space = named;
  if (space == Space::Shared || space == Space::Generic)
    decoder.instruction.sharedSize = size;
}

std::pair<Space, Bits> Address::resolve(Thread &thread) const {
  Bits address = thread[base] + offset;
  Space actual = space;
  if (space == Space::Generic)
    actual = address & kSharedWindow  ? Space::Shared
             : address & kLocalWindow ? Space::Local
                                      : Space::Global;
  if (actual != Space::Global && actual != Space::Const)
    address = lowBits(address, 32);
  if (address % size != 0)
    fail("misaligned: an access of ", size, " bytes starts ", address % size,
         " past a multiple of that");
  if (actual == Space::Shared)
    thread.sharedOffsets[thread.current].back() = static_cast<int64_t>(address);
  return {actual, address};
}

std::byte *Address::access(Thread &thread, Use use) const {
  auto [actual, address] = resolve(thread);
  Block &block = *thread.block;
  if (use != Use::Read && (actual == Space::Param || actual == Space::Const))
    fail("this memory is read-only");
  switch (actual) {
  case Space::Shared:
    return use == Use::Read    ? block.shared.read(address, size, thread.now)
           : use == Use::Write ? block.shared.write(address, size, thread.now)
                               : block.shared.update(address, size, thread.now);
  case Space::Local:
    return locate(thread.local, address, size, "local memory");
  case Space::Param:
    return locate(block.grid.parameters, address, size, "the parameters");
  case Space::Global:
    return thread.accessGlobal(use, address, size);
  default:
    return block.grid.global.find(address, size);
  }
}

/// Takes the modifiers on caches and on ordering, which change no result here.
static void takeHints(Decoder &decoder) {
  while (!decoder
              .takeAny({"nc",
                        "ca",
                        "cg",
                        "cs",
                        "cv",
                        "lu",
                        "wb",
                        "wt",
                        "volatile",
                        "weak",
                        "relaxed",
                        "acquire",
                        "release",
                        "acq_rel",
                        "cta",
                        "gpu",
                        "sys",
                        "L1::no_allocate",
                        "L1::evict_first",
                        "L1::evict_last",
                        "L2::64B",
                        "L2::128B",
                        "L2::256B"})
              .empty()) {
  }
}

static Bits readBits(const std::byte *data, Type type) {
  Bits value = 0;
  std::memcpy(&value, data, type.getBytes());
  return type.extend(value);
}

static void decodeLoadOrStore(Decoder &decoder, bool isLoad) {
  size_t count = decoder.take("v4") ? 4 : decoder.take("v2") ? 2 : 1;
  Type type = decoder.takeType();
  Registers values = decoder.getList(!isLoad, count);
  Address address(decoder, isLoad, count * type.getBytes());
  decoder.instruction.action = [=](Thread &thread) {
    std::byte *data = address.access(thread, isLoad ? Use::Read : Use::Write);
    for (Register value : values) {
      if (isLoad)
        thread[value] = readBits(data, type);
      else
        std::memcpy(data, &thread[value], type.getBytes());
      data += type.getBytes();
    }
  };
}

/// `atom`, and `red`, which gives no result.
static void decodeAtomic(Decoder &decoder, bool hasResult) {
  std::string_view name =
      decoder.takeAny({"add", "inc", "exch", "cas", "min", "max", "and", "or"});
  Type type = decoder.takeType();
  if (name.empty() || (type.isFloat() && (name != "add" || type.lanes != 1)))
    fail("the simulator does not know this atomic operation");
  Address address(decoder, hasResult, type.getBytes());
  Register first = decoder.get(hasResult + 1),
           second = name == "cas" ? decoder.get(3) : first;
  std::optional<Register> result =
      hasResult ? std::optional(decoder.get(0)) : std::nullopt;

  auto combine = [=](Bits old, Bits value, Bits replacement) {
    bool isLess = type.isSigned
                      ? static_cast<int64_t>(old) < static_cast<int64_t>(value)
                      : old < value;
    if (name == "add")
      return type.isFloat() ? type.encode(type.decode(old) + type.decode(value))
                            : old + value;
    if (name == "inc")
      return isLess ? old + 1 : 0;
    if (name == "cas")
      return old == value ? replacement : old;
    if (name == "min" || name == "max")
      return isLess == (name == "min") ? old : value;
    return name == "and" ? old & value : name == "or" ? old | value : value;
  };
  std::string_view order = decoder.takeAny({"acq_rel", "acquire", "release"});
  decoder.instruction.action = [=](Thread &thread) {
    std::byte *data = address.access(thread, Use::Update);
    // A fence before a relaxed operation makes it release, and one after it
    // acquire.
    Grid &grid = thread.block->grid;
    auto word = reinterpret_cast<uintptr_t>(data);
    if (order.starts_with("acq") || grid.kernel.hasFence)
      grid.global.acquire(word, thread.getEvent());
    if (order == "acq_rel" || order == "release" || thread.hasFenced)
      grid.global.release(word, thread.getEvent());
    Bits old = readBits(data, type),
         combined = combine(old, type.extend(thread[first]), thread[second]);
    std::memcpy(data, &combined, type.getBytes());
    if (result)
      thread[*result] = old;
  };
}

/// A copy lands only when its thread waits for it. One that landed at once
/// would hide every missing wait.
static void decodeCopy(Decoder &decoder) {
  size_t size = parseNumber(decoder.getOperand(2).parts[0]);
  if (size != 4 && size != 8 && size != 16)
    fail("a copy has 4, 8 or 16 bytes");
  Address to(decoder, 0, size), from(decoder, 1, size);
  Register valid = decoder.get(decoder.getNumOperands() > 3 ? 3 : 2);
  decoder.instruction.action = [=](Thread &thread) {
    Thread::Copy copy{.destination = to.resolve(thread).second, .size = size};
    // The rest is filled with zeros, and its source need not exist.
    if (size_t count = lowBits(thread[valid], 32)) {
      if (count > size)
        fail("a copy of ", size, " bytes reads ", count);
      std::memcpy(
          copy.data.data(),
          thread.accessGlobal(Use::Read, from.resolve(thread).second, count),
          count);
    }
    thread.block->shared.startCopy(copy.destination, size, thread.now);
    thread.copies.back().push_back(copy);
  };
}

/// Finishes all the closed groups but the latest `pending`.
static void finishCopies(Thread &thread, size_t pending) {
  for (; thread.copies.size() - 1 > pending; thread.copies.pop_front())
    for (const Thread::Copy &copy : thread.copies.front())
      std::memcpy(thread.block->shared.finishCopy(copy.destination, copy.size,
                                                  thread.now),
                  copy.data.data(), copy.size);
}

static void decodeAsync(Decoder &decoder) {
  Action &action = decoder.instruction.action;
  if (decoder.take("commit_group")) {
    action = [](Thread &thread) { thread.copies.emplace_back(); };
  } else if (decoder.take("wait_group")) {
    action = [pending = decoder.get(0)](Thread &thread) {
      finishCopies(thread, thread[pending]);
    };
  } else if (decoder.take("wait_all")) {
    action = [](Thread &thread) {
      thread.copies.emplace_back();
      finishCopies(thread, 0);
    };
  } else {
    decodeCopy(decoder);
  }
}

bool decodeMemoryOp(Decoder &decoder) {
  const std::string &name = decoder.getName();
  if (name == "ld" || name == "st")
    decodeLoadOrStore(decoder, name == "ld");
  else if (name == "atom" || name == "red")
    decodeAtomic(decoder, name == "atom");
  else if (name == "cp" && decoder.take("async") && !decoder.take("bulk"))
    decodeAsync(decoder);
  else
    return false;
  takeHints(decoder);
  return true;
}

} // namespace husk::simulator
