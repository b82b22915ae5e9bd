// The threads of one block, and how they take turns.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Block.h"

#include <algorithm>

namespace husk::simulator {

using State = Thread::State;

Event Thread::getEvent() const {
  auto [width, height, depth] = block->grid.launch.grid;
  auto [x, y, z] = block->index;
  return block->grid.global.getEvent((z * height + y) * width + x, now);
}

std::byte *Thread::accessGlobal(GlobalMemory::Use use, uint64_t address,
                                size_t size) {
  using enum GlobalMemory::Use;
  GlobalMemory &memory = block->grid.global;
  std::byte *data = memory.find(address, size);
  if (block->grid.kernel.awaits && !hasAwaited &&
      (use != Read || !memory.isSettled(address)))
    fail("it comes before griddepcontrol.wait, while an earlier kernel may "
         "still use this memory");
  memory.check(use, address, size, getEvent());
  getCounts().globalBytesRead += use != Write ? size : 0;
  getCounts().globalBytesWritten += use != Read ? size : 0;
  return data;
}

Block::Block(Grid &grid, std::array<uint32_t, 3> index)
    : grid(grid), index(index),
      shared(grid.kernel.sharedBytes + grid.launch.sharedBytes),
      threads(grid.launch.block[0] * grid.launch.block[1] *
              grid.launch.block[2]) {
  for (uint32_t number = 0; Thread &thread : threads) {
    thread.block = this;
    thread.now.thread = number++;
    thread.registers = grid.kernel.registers;
    thread.local.resize(grid.kernel.localBytes);
    for (const auto &[target, compute] : grid.kernel.specials)
      thread[target] = compute(thread);
  }
}

void Block::blame(const Thread &thread, std::string_view problem) const {
  const Counts &where = thread.getCounts();
  fail("line ", where.line, " (", where.opcode, "), block (", index[0], ", ",
       index[1], ", ", index[2], "), thread ", thread.now.thread, ": ",
       problem);
}

void Block::advance(Thread &thread) try {
  const std::vector<Instruction> &instructions = grid.kernel.instructions;
  while (thread.state == State::Running) {
    if (thread.next == instructions.size()) {
      thread.state = State::Done;
      return;
    }
    thread.current = thread.next++;
    const Instruction &instruction = instructions[thread.current];
    ++thread.getCounts().executed;
    if (++thread.steps > grid.launch.maxSteps)
      fail("no end after ", grid.launch.maxSteps, " instructions");
    if (instruction.sharedSize)
      thread.sharedOffsets[thread.current].push_back(-1);
    if (instruction.predicate &&
        (thread[*instruction.predicate] & 1) == instruction.isNegated)
      continue;
    if (instruction.action)
      instruction.action(thread);
    else
      thread.state = State::AtWarpOp;
  }
} catch (const Fault &fault) {
  blame(thread, fault.what());
}

/// Runs the instruction that `thread` waits at, if all its lanes are there.
bool Block::releaseLanes(Thread &thread) try {
  const Instruction &instruction = grid.kernel.instructions[thread.current];
  Bits mask = thread[instruction.mask];
  if (!(mask >> thread.getLane() & 1))
    fail("the mask leaves out the thread's own lane");

  Lanes lanes{};
  for (size_t lane = 0, first = thread.now.thread - thread.getLane();
       lane < kWarpSize; ++lane) {
    if (!(mask >> lane & 1) || first + lane >= threads.size() ||
        threads[first + lane].state == State::Done)
      continue;
    Thread &other = threads[first + lane];
    if (other.state != State::AtWarpOp || other.current != thread.current)
      return false;
    lanes[lane] = &other;
  }
  instruction.together(lanes);
  for (Thread *member : lanes)
    if (member)
      member->state = State::Running;
  return true;
} catch (const Fault &fault) {
  blame(thread, fault.what());
}

/// No thread can run. Returns false if that is because all have ended.
bool Block::releaseBarrier() {
  auto isLive = [](const Thread &thread) {
    return thread.state != State::Done;
  };
  auto first = std::ranges::find_if(threads, isLive);
  if (first == threads.end())
    return false;
  for (const Thread &thread : threads) {
    if (thread.state == State::AtWarpOp)
      blame(thread, "deadlock: some lanes of its warp never come here");
    if (isLive(thread) && first->state == State::AtBarrier &&
        (thread.barrier != first->barrier || thread.current != first->current))
      blame(thread, "deadlock: thread " + std::to_string(first->now.thread) +
                        " waits at the barrier on line " +
                        std::to_string(first->getCounts().line));
  }
  for (Thread &thread : threads) {
    ++thread.now.blockBarriers;
    if (isLive(thread))
      thread.state = State::Running;
  }
  return true;
}

/// Takes the nth run of an instruction by each lane to be one access.
void Block::countBankConflicts() {
  for (size_t first = 0; first < threads.size(); first += kWarpSize) {
    std::map<std::pair<size_t, size_t>, std::vector<int64_t>> accesses;
    for (Thread &thread : std::span(threads).subspan(
             first, std::min<size_t>(kWarpSize, threads.size() - first))) {
      for (const auto &[instruction, offsets] : thread.sharedOffsets)
        for (size_t run = 0; run < offsets.size(); ++run)
          accesses.try_emplace({instruction, run}, kWarpSize, -1)
              .first->second[thread.getLane()] = offsets[run];
      thread.sharedOffsets.clear();
    }
    for (const auto &[key, offsets] : accesses)
      grid.counts[key.first].bankConflicts += simulator::countBankConflicts(
          offsets, grid.kernel.instructions[key.first].sharedSize);
  }
}

void Block::run() {
  std::vector<Thread *> order;
  order.reserve(threads.size());
  for (Thread &thread : threads)
    order.push_back(&thread);
  do {
    std::ranges::shuffle(order, grid.random);
    for (bool hasMoved = true; hasMoved;) {
      hasMoved = false;
      for (Thread *thread : order)
        advance(*thread);
      for (Thread *thread : order)
        hasMoved |= thread->state == State::AtWarpOp && releaseLanes(*thread);
    }
    countBankConflicts();
  } while (releaseBarrier());
  for (const Thread &thread : threads)
    if (std::ranges::any_of(thread.products,
                            [](const auto &group) { return !group.empty(); }))
      blame(thread, "missing wait: it ends while a wgmma is in flight");
}

} // namespace husk::simulator
