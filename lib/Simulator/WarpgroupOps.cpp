// `wgmma`: the matrix product of four warps, which reads shared memory by
// itself.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Decoder.h"

#include <algorithm>
#include <cstring>

namespace husk::simulator {

static constexpr size_t kDepth = 16, kWarpRows = 16, kGroupWarps = 4,
                        kVectorBytes = 16;
using Row = std::array<double, kDepth>;

/// The `count` rows from `first` on of an operand in shared memory, each along
/// K. In memory it is made of cores: eight vectors, which run along K unless it
/// is transposed.
static std::vector<Row> readOperand(Thread &thread, Bits descriptor, Type type,
                                    bool isTransposed, size_t first,
                                    size_t count) {
  auto getField = [&](int bit) {
    return lowBits(descriptor >> bit, 14) * kVectorBytes;
  };
  if (lowBits(descriptor >> 49, 3))
    fail("the simulator does not know a base offset");
  Bits start = getField(0), leading = getField(16), stride = getField(32),
       mode = descriptor >> 62;
  // The bytes from one vector of a core to the next.
  Bits pitch = mode ? 256 >> mode : kVectorBytes,
       perPitch = pitch / kVectorBytes;

  std::vector<Row> rows(count);
  for (size_t vector = 0; vector < count * kDepth / 8; ++vector) {
    size_t row = isTransposed ? vector / kDepth * 8 : vector / 2,
           k = isTransposed ? vector % kDepth : vector % 2 * 8;
    size_t across = (first + row) / 8;
    Bits address = start + (isTransposed ? k % 8 : (first + row) % 8) * pitch;
    if (!mode)
      address += across * stride + k / 8 * leading;
    else if (!isTransposed)
      address += across * stride + k / 8 * kVectorBytes;
    else
      address += across % perPitch * kVectorBytes +
                 across / perPitch * leading + k / 8 * stride;
    address ^= (address >> 7 & (perPitch - 1)) << 4;

    std::array<uint16_t, 8> elements{};
    std::memcpy(
        elements.data(),
        thread.block->shared.startLongRead(address, kVectorBytes, thread.now),
        kVectorBytes);
    thread.products.back().emplace_back(address, kVectorBytes);
    for (size_t next = 0; next < elements.size(); ++next)
      (isTransposed ? rows[row + next][k] : rows[row][k + next]) =
          type.decode(elements[next]);
  }
  return rows;
}

/// Element `number` of a lane, in A as in the sums, is at this row and column.
static std::pair<size_t, size_t> findPlace(size_t lane, size_t number) {
  return {lane / 4 + number / 2 % 2 * 8,
          number / 4 * 8 + lane % 4 * 2 + number % 2};
}

/// Each warp has 16 rows of A and of the sums, and so can go alone.
static void decodeProduct(Decoder &decoder) {
  Registers sums = decoder.getList(0), a = decoder.getList(1);
  size_t columns = 2 * sums.size();
  bool hasShape = decoder.take("m64n" + std::to_string(columns) + "k16");
  Type sum = decoder.takeType(), type = decoder.takeType();
  decoder.takeType();
  bool isShared = a.size() == 1;
  if (!hasShape || sum.bits != 32 || type.bits != 16 ||
      (!isShared && a.size() != 4))
    fail("only .m64nNk16 of 16-bit floats, with sums in .f32, is supported");
  auto isSet = [&](size_t position) {
    return parseNumber(decoder.getOperand(position).parts[0]) != 0;
  };
  auto getSign = [&](size_t position) {
    return decoder.getOperand(position).parts[0] == "-1" ? -1 : 1;
  };
  decoder.instruction.together = [=, b = decoder.get(2), adds = decoder.get(3),
                                  sign = getSign(4) * getSign(5),
                                  transposesA = isShared && isSet(6),
                                  transposesB =
                                      isSet(6 + isShared)](const Lanes &lanes) {
    if (std::ranges::count(lanes, nullptr))
      fail("it needs the whole warpgroup");
    Thread &first = *lanes[0];
    std::vector<Row> left(kWarpRows),
        right = readOperand(first, first[b], type, transposesB, 0, columns);
    if (isShared)
      left = readOperand(first, first[a[0]], type, transposesA,
                         first.now.thread / kWarpSize % kGroupWarps * kWarpRows,
                         kWarpRows);
    for (size_t lane = 0; !isShared && lane < kWarpSize; ++lane) {
      for (size_t number = 0; number < 2 * a.size(); ++number) {
        auto [row, k] = findPlace(lane, number);
        left[row][k] =
            type.decode((*lanes[lane])[a[number / 2]] >> number % 2 * 16);
      }
    }
    for (size_t lane = 0; lane < kWarpSize; ++lane) {
      for (size_t number = 0; number < sums.size(); ++number) {
        auto [row, column] = findPlace(lane, number);
        Bits &own = (*lanes[lane])[sums[number]];
        double total = first[adds] & 1 ? sum.decode(own) : 0;
        for (size_t k = 0; k < kDepth; ++k)
          total += sign * left[row][k] * right[column][k];
        own = sum.encode(total);
      }
    }
  };
}

/// A product may read its operands until its thread has waited for it.
static void finishProducts(Thread &thread, size_t pending) {
  for (; thread.products.size() - 1 > pending; thread.products.pop_front())
    for (auto [address, size] : thread.products.front())
      thread.block->shared.endLongRead(address, size, thread.now);
}

bool decodeWarpgroupOp(Decoder &decoder) {
  if (decoder.getName() != "wgmma" || !decoder.take("sync") ||
      !decoder.take("aligned"))
    return false;
  decoder.instruction.mask = decoder.getConstant(lowBits(~Bits{0}, kWarpSize));
  Action &action = decoder.instruction.action;
  if (decoder.take("mma_async"))
    decodeProduct(decoder);
  else if (decoder.take("commit_group"))
    action = [](Thread &thread) { thread.products.emplace_back(); };
  else if (decoder.take("wait_group"))
    action = [pending = decoder.get(0)](Thread &thread) {
      finishProducts(thread, thread[pending]);
    };
  else if (decoder.take("fence"))
    action = [](Thread &) {};
  else
    return false;
  return true;
}

} // namespace husk::simulator
