// Lays out a kernel's variables and arguments, and runs its blocks.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Decoder.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace husk::simulator {

// The limits of the GPUs from sm_80 on, or of the most generous of them.
static constexpr uint64_t kMaxThreads = 1024, kMaxSharedBytes = 227 * 1024;
static constexpr uint64_t kMaxBlocks = 1 << 24;

struct Module::Impl {
  std::map<std::string, KernelSyntax> kernels;
};

Module::Module(std::string_view ptx)
    : impl(std::make_unique<Impl>(Impl{parse(ptx)})) {}

Module::~Module() = default;

/// Reserves room for `variable` in a memory of `size` bytes so far.
static size_t place(const Variable &variable, size_t &size) {
  size_t start =
      (size + variable.alignment - 1) / variable.alignment * variable.alignment;
  size = start + variable.size;
  return start;
}

static Bits encodeArgument(const Variable &parameter,
                           const Argument &argument) {
  Type type = Type::parse(parameter.type).value_or(Type());
  if (parameter.size != type.getBytes())
    fail("the parameter ", parameter.name,
         " is a structure, which is not supported");
  if (const auto *buffer = std::get_if<Buffer>(&argument)) {
    if (type.bits != 64 || type.isFloat())
      fail("the parameter ", parameter.name, " is a .", parameter.type,
           ", and no pointer");
    return reinterpret_cast<uintptr_t>(buffer->data());
  }
  // LLVM declares a float as plain bits.
  if (const auto *real = std::get_if<double>(&argument)) {
    if (!type.isFloat() && (parameter.type[0] != 'b' || type.bits < 32))
      fail("the parameter ", parameter.name, " is a .", parameter.type,
           ", and no float");
    return Type::parse("f" + std::to_string(type.bits))
        .value_or(type)
        .encode(*real);
  }
  int64_t integer = std::get<int64_t>(argument);
  if (type.isFloat())
    return type.encode(integer);
  if (type.bits < 64 && integer >> type.bits != 0 &&
      integer >> (type.bits - 1) != -1)
    fail(integer, " does not fit the parameter ", parameter.name, ", a .",
         parameter.type);
  return integer;
}

namespace {

/// The variables of one launch.
struct Storage {
  Storage(const KernelSyntax &syntax, const Launch &launch, Kernel &kernel);

  std::map<std::string, Bits> addresses;
  std::vector<std::byte> parameters;
  std::deque<std::vector<std::byte>> globals;
  GlobalMemory memory;
};

} // namespace

Storage::Storage(const KernelSyntax &syntax, const Launch &launch,
                 Kernel &kernel) {
  auto expected =
      std::ranges::count(syntax.variables, Space::Param, &Variable::space);
  if (std::cmp_not_equal(expected, launch.arguments.size()))
    fail("the kernel takes ", expected, " arguments, but got ",
         launch.arguments.size());
  auto argument = launch.arguments.begin();

  for (const Variable &variable : syntax.variables) {
    Bits &address = addresses[variable.name];
    if (variable.space == Space::Shared) {
      address = variable.size ? place(variable, kernel.sharedBytes) : 0;
    } else if (variable.space == Space::Local) {
      address = place(variable, kernel.localBytes);
    } else if (variable.space == Space::Param) {
      size_t size = parameters.size();
      address = place(variable, size);
      parameters.resize(size);
      Bits bits = encodeArgument(variable, *argument);
      std::memcpy(&parameters[address], &bits, variable.size);
      bool isSettled = std::ranges::count(launch.settled,
                                          argument - launch.arguments.begin());
      if (const auto *buffer = std::get_if<Buffer>(&*argument++))
        memory.add(*buffer, isSettled);
    } else {
      std::vector<std::byte> &bytes = globals.emplace_back(variable.initial);
      bytes.resize(variable.size);
      address = reinterpret_cast<uintptr_t>(bytes.data());
      memory.add(bytes, /*isSettled=*/true);
    }
  }
  // The array that the launch sizes comes after all other shared memory.
  for (const Variable &variable : syntax.variables)
    if (variable.space == Space::Shared && variable.size == 0)
      addresses[variable.name] = place(variable, kernel.sharedBytes);
}

static uint64_t countWithin(const std::array<uint32_t, 3> &sizes,
                            uint64_t limit, const char *what) {
  double count = 1.0 * sizes[0] * sizes[1] * sizes[2];
  if (count < 1 || count > static_cast<double>(limit))
    fail("a launch has from 1 to ", limit, " ", what, ", not ", count);
  return static_cast<uint64_t>(count);
}

std::vector<Counts> Module::launch(const std::string &name,
                                   const Launch &launch) const {
  auto found = impl->kernels.find(name);
  if (found == impl->kernels.end()) {
    std::string names;
    for (const auto &[other, syntax] : impl->kernels)
      names += (names.empty() ? "" : ", ") + other;
    fail("there is no kernel '", name, "'; the kernels are: ", names);
  }
  const KernelSyntax &syntax = found->second;
  countWithin(launch.block, kMaxThreads, "threads in a block");
  std::vector<uint32_t> order(countWithin(launch.grid, kMaxBlocks, "blocks"));

  Kernel kernel;
  Storage storage(syntax, launch, kernel);
  if (launch.sharedBytes > kMaxSharedBytes ||
      kernel.sharedBytes + launch.sharedBytes > kMaxSharedBytes)
    fail("a block has at most ", kMaxSharedBytes, " bytes of shared memory");
  Grid grid{kernel,
            launch,
            storage.memory,
            storage.parameters,
            {},
            std::mt19937_64(launch.seed)};
  Decoder decoder(syntax, storage.addresses, kernel);
  for (const Statement &statement : syntax.statements) {
    decoder.decode(statement);
    grid.counts.push_back({.line = statement.line, .opcode = statement.opcode});
  }

  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, grid.random);
  auto [width, height, depth] = launch.grid;
  for (uint32_t number : order)
    Block(grid,
          {number % width, number / width % height, number / width / height})
        .run();
  return std::move(grid.counts);
}

} // namespace husk::simulator
