// The instructions that the lanes of a warp run together.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Address.h"

#include <algorithm>
#include <cstring>

namespace husk::simulator {

static void checkWhole(const Lanes &lanes) {
  if (const auto *gap = std::ranges::find(lanes, nullptr); gap != lanes.end())
    fail("it needs the whole warp, but lane ", gap - lanes.begin(),
         " has ended or does not exist");
}

/// The lane that `lane` reads, or nothing if that is outside its segment.
static std::optional<int> findSource(std::string_view mode, int lane, Bits b,
                                     Bits c) {
  int step = static_cast<int>(lowBits(b, 5)),
      segment = static_cast<int>(lowBits(c >> 8, 5));
  int first = lane & segment,
      bound = first | (static_cast<int>(lowBits(c, 5)) & ~segment);
  int source = mode == "up"     ? lane - step
               : mode == "down" ? lane + step
               : mode == "bfly" ? lane ^ step
                                : first | (step & ~segment);
  return (mode == "up" ? source >= bound : source <= bound)
             ? std::optional(source)
             : std::nullopt;
}

static void decodeShuffle(Decoder &decoder) {
  std::string_view mode = decoder.takeAny({"up", "down", "bfly", "idx"});
  decoder.takeType();
  decoder.instruction.mask = decoder.get(4);
  decoder.instruction.together = [mode, out = decoder.getList(0),
                                  a = decoder.get(1), b = decoder.get(2),
                                  c = decoder.get(3)](const Lanes &lanes) {
    std::array<Bits, kWarpSize> values{};
    std::ranges::transform(lanes, values.begin(), [&](Thread *thread) {
      return thread ? (*thread)[a] : 0;
    });
    for (int lane = 0; Thread *thread : lanes) {
      int own = lane++;
      if (!thread)
        continue;
      std::optional<int> source =
          findSource(mode, own, (*thread)[b], (*thread)[c]);
      if (!lanes[source.value_or(own)])
        fail("lane ", own, " reads lane ", source.value_or(own),
             ", which takes no part");
      (*thread)[out[0]] = values[source.value_or(own)];
      if (out.size() > 1)
        (*thread)[out[1]] = source.has_value();
    }
  };
}

static void decodeVote(Decoder &decoder) {
  std::string_view mode = decoder.takeAny({"all", "any", "ballot"});
  decoder.takeType();
  decoder.instruction.mask = decoder.get(2);
  decoder.instruction.together =
      [mode, out = decoder.get(0), in = decoder.get(1),
       isNegated = decoder.getOperand(1).isNegated](const Lanes &lanes) {
        Bits voters = 0, ballot = 0;
        for (size_t lane = 0; lane < kWarpSize; ++lane) {
          voters |= Bits{lanes[lane] != nullptr} << lane;
          ballot |= Bits{lanes[lane] && ((*lanes[lane])[in] & 1) != isNegated}
                    << lane;
        }
        for (Thread *thread : lanes)
          if (thread)
            (*thread)[out] = mode == "all"   ? ballot == voters
                             : mode == "any" ? ballot != 0
                                             : ballot;
      };
}

/// Lanes 8j to 8j + 7 give the rows of matrix j, which goes to register j.
static void decodeLoadMatrix(Decoder &decoder) {
  constexpr size_t kRows = 8;
  using Row = std::array<uint16_t, kRows>;
  size_t count = decoder.take("x4")   ? 4
                 : decoder.take("x2") ? 2
                                      : decoder.take("x1");
  if (!decoder.take("m8n8") || !decoder.take("b16"))
    fail("only .m8n8 of .b16 is supported");
  decoder.instruction.together =
      [out = decoder.getList(0, count),
       address = Address(decoder, 1, sizeof(Row)),
       isTransposed = decoder.take("trans")](const Lanes &lanes) {
        checkWhole(lanes);
        std::array<Row, kWarpSize> rows{};
        for (size_t lane = 0; lane < kRows * out.size(); ++lane)
          std::memcpy(rows[lane].data(),
                      address.access(*lanes[lane], Address::Use::Read),
                      sizeof(Row));
        for (size_t matrix = 0; matrix < out.size(); ++matrix) {
          for (size_t lane = 0; lane < kWarpSize; ++lane) {
            auto get = [&](size_t row, size_t column) -> Bits {
              return isTransposed ? rows[kRows * matrix + column][row]
                                  : rows[kRows * matrix + row][column];
            };
            (*lanes[lane])[out[matrix]] = get(lane / 4, lane % 4 * 2) |
                                          get(lane / 4, lane % 4 * 2 + 1) << 16;
          }
        }
      };
}

namespace {

/// One operand of an `mma`: a matrix, spread over the registers of a warp in
/// tiles of eight rows. Four adjacent lanes hold a row of a tile, and tiles go
/// down before they go across. B is held transposed, and so fits that too.
struct Fragment {
  using Matrix = std::array<std::array<double, 32>, 16>;

  Fragment(Decoder &decoder, size_t position, Type type, size_t rows,
           size_t columns)
      : type(type), rows(rows), run(std::max(32 / type.bits, 2U)),
        registers(decoder.getList(position, rows * columns * type.bits / 32 /
                                                kWarpSize)) {}

  /// Calls `visit(element, register, shift)` for each element of `matrix`.
  void forEach(const Lanes &lanes, Matrix &matrix, auto visit) const {
    size_t perRegister = 32 / type.bits, tilesDown = rows / 8;
    for (size_t lane = 0; lane < kWarpSize; ++lane) {
      for (size_t value = 0; value < registers.size() * perRegister; ++value) {
        size_t tile = value / run;
        visit(matrix[tile % tilesDown * 8 + lane / 4]
                    [(tile / tilesDown * 4 + lane % 4) * run + value % run],
              (*lanes[lane])[registers[value / perRegister]],
              value % perRegister * type.bits);
      }
    }
  }

  Matrix read(const Lanes &lanes) const {
    Matrix matrix{};
    forEach(lanes, matrix, [&](double &element, Bits bits, size_t shift) {
      element = type.isFloat() ? type.decode(bits >> shift)
                               : static_cast<double>(static_cast<int64_t>(
                                     type.extend(bits >> shift)));
    });
    return matrix;
  }

  void write(const Lanes &lanes, Matrix &matrix) const {
    forEach(lanes, matrix, [&](double element, Bits &bits, size_t shift) {
      Bits encoded =
          type.isFloat() ? type.encode(element) : static_cast<int64_t>(element);
      bits = lowBits(bits, shift) | encoded << shift;
    });
  }

  Type type;
  /// `run` is how many adjacent elements of a row one lane has.
  size_t rows, run;
  Registers registers;
};

} // namespace

/// Each sum is rounded once. Tensor cores round more often, in an order that is
/// not specified, so only exact sums match a GPU's bit for bit.
static void decodeMatrixProduct(Decoder &decoder) {
  constexpr size_t kM = 16, kN = 8;
  size_t depth = decoder.take("m16n8k8")    ? 8
                 : decoder.take("m16n8k16") ? 16
                 : decoder.take("m16n8k32") ? 32
                                            : 0;
  if (!depth || !decoder.take("row") || !decoder.take("col"))
    fail("only .m16n8k8, .m16n8k16 and .m16n8k32 with .row.col are supported");
  Fragment d(decoder, 0, decoder.takeType(), kM, kN),
      a(decoder, 1, decoder.takeType(), kM, depth),
      b(decoder, 2, decoder.takeType(), kN, depth),
      c(decoder, 3, decoder.takeType(), kM, kN);
  bool saturates = decoder.take("satfinite");
  decoder.instruction.together = [=](const Lanes &lanes) {
    checkWhole(lanes);
    Fragment::Matrix left = a.read(lanes), right = b.read(lanes),
                     sums = c.read(lanes);
    for (size_t m = 0; m < kM; ++m)
      for (size_t n = 0; n < kN; ++n)
        for (size_t k = 0; k < depth; ++k)
          sums[m][n] += left[m][k] * right[n][k];
    for (size_t m = 0; saturates && m < kM; ++m)
      for (double &sum : sums[m])
        sum = std::clamp<double>(sum, INT32_MIN, INT32_MAX);
    d.write(lanes, sums);
  };
}

static void decodeWarpBarrier(Decoder &decoder) {
  decoder.instruction.mask = decoder.get(0);
  decoder.instruction.together = [](const Lanes &lanes) {
    uint32_t passed = 0;
    for (Thread *thread : lanes)
      passed = thread ? std::max(passed, thread->now.warpBarriers + 1) : passed;
    for (Thread *thread : lanes)
      if (thread)
        thread->now.warpBarriers = passed;
  };
}

bool decodeWarpOp(Decoder &decoder) {
  static const std::map<std::string, void (*)(Decoder &)> decoders = {
      {"shfl", decodeShuffle},
      {"vote", decodeVote},
      {"ldmatrix", decodeLoadMatrix},
      {"mma", decodeMatrixProduct},
      {"bar", decodeWarpBarrier}};
  auto found = decoders.find(decoder.getName());
  if (found == decoders.end() || !decoder.take("sync"))
    return false;
  decoder.takeAny({"aligned", "warp"});
  decoder.instruction.mask = decoder.getConstant(lowBits(~Bits{0}, kWarpSize));
  found->second(decoder);
  return true;
}

} // namespace husk::simulator
