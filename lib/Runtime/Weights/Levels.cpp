// Finds and numbers the distinct values of a weight's codes.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Levels.h"
#include "Devices/Parallel.h"
#include "husk/Support/PackedLayout.h"

#include <ATen/ops/_unique.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <atomic>
#include <bit>
#include <mutex>
#include <set>
#include <span>

namespace husk::runtime {

int64_t getPieceRows(const at::Tensor &codes) {
  return ceilDiv(codes.is_cpu() ? 1 << 16 : 1 << 24, codes.size(1));
}

/// Applies `encode` to each code, and writes the results to `bytes` unless that
/// is null. It is called about once for each distinct code in each thread, so
/// it may be slow.
static void mapInLoops(const at::Tensor &codes,
                       c10::function_ref<uint8_t(float)> encode,
                       uint8_t *bytes) {
  constexpr int kCacheBits = 12;
  int64_t columns = codes.size(1), pieceRows = getPieceRows(codes);
  at::Tensor source = codes.detach();
  parallelFor(codes.size(0), pieceRows, [&](int64_t begin, int64_t end) {
    // An entry has the bits of a float, and above them its byte and a flag.
    std::vector<uint64_t> cache(1 << kCacheBits);
    for (int64_t row = begin; row < end; row += pieceRows) {
      at::Tensor piece = source.slice(0, row, std::min(row + pieceRows, end))
                             .to(at::kFloat)
                             .contiguous();
      uint8_t *next = bytes ? bytes + row * columns : nullptr;
      for (float value :
           std::span(piece.const_data_ptr<float>(), piece.numel())) {
        auto bits = std::bit_cast<uint32_t>(value);
        uint64_t key = uint64_t{bits} << 1 | 1;
        uint64_t &entry = cache[bits * 0x9E3779B1U >> (32 - kCacheBits)];
        if (entry >> 8 != key)
          entry = key << 8 | encode(value + 0.0F);
        if (next)
          *next++ = static_cast<uint8_t>(entry);
      }
    }
  });
}

/// For contiguous codes of one byte.
static Levels findByteLevels(const at::Tensor &codes) {
  std::array<std::atomic<bool>, 256> isUsed{};
  const auto *bytes = static_cast<const uint8_t *>(codes.const_data_ptr());
  parallelFor(codes.numel(), 1 << 16, [&](int64_t begin, int64_t end) {
    std::array<bool, 256> own{};
    for (uint8_t byte : std::span(bytes + begin, bytes + end))
      own[byte] = true;
    for (size_t byte = 0; byte < own.size(); ++byte)
      if (own[byte])
        isUsed[byte] = true;
  });
  Levels levels;
  int first = codes.scalar_type() == at::kChar ? INT8_MIN : 0;
  for (int code = first; code < first + 256; ++code)
    if (isUsed[code & 0xFF])
      levels.push_back(static_cast<float>(code));
  return levels;
}

namespace {

class LoopReader final : public CodeReader {
  std::optional<Levels> findLevels(const at::Tensor &codes,
                                   size_t limit) const override {
    if (codes.element_size() == 1 && codes.is_contiguous())
      return findByteLevels(codes);
    std::mutex mutex;
    std::set<float> levels;
    std::atomic<bool> isFinite = true, hasRoom = true;
    auto note = [&](float value) {
      if (!std::isfinite(value)) {
        isFinite = false;
      } else if (hasRoom) {
        std::scoped_lock lock(mutex);
        levels.insert(value);
        hasRoom = levels.size() <= limit;
      }
      return uint8_t{0};
    };
    mapInLoops(codes, note, nullptr);
    if (!isFinite)
      return std::nullopt;
    return Levels(levels.begin(), levels.end());
  }

  at::Tensor map(const at::Tensor &codes, const Levels &,
                 c10::function_ref<uint8_t(float)> encode) const override {
    at::Tensor result = at::empty(codes.sizes(), at::kByte);
    mapInLoops(codes, encode, result.mutable_data_ptr<uint8_t>());
    return result;
  }
};

class OperatorReader final : public CodeReader {
  std::optional<Levels> findLevels(const at::Tensor &codes,
                                   size_t limit) const override {
    std::set<float> levels;
    for (const at::Tensor &piece : codes.split(getPieceRows(codes))) {
      // This sorts, which takes a pass for each byte of the type.
      at::Tensor distinct = std::get<0>(at::_unique(piece.element_size() == 1
                                                        ? piece
                                                        : piece.to(at::kFloat)))
                                .to(at::kFloat);
      if (!distinct.isfinite().all().item<bool>())
        return std::nullopt;
      // The two zeros may both be there.
      distinct = distinct.slice(0, 0, static_cast<int64_t>(limit) + 2).cpu();
      for (float value :
           std::span(distinct.const_data_ptr<float>(), distinct.numel()))
        levels.insert(value + 0.0F);
    }
    return Levels(levels.begin(), levels.end());
  }

  at::Tensor map(const at::Tensor &codes, const Levels &levels,
                 c10::function_ref<uint8_t(float)> encode) const override {
    std::vector<uint8_t> encoded(levels.size());
    std::ranges::transform(levels, encoded.begin(), encode);
    at::Tensor sorted = at::tensor(levels).to(codes.device()),
               bytes = at::tensor(encoded).to(codes.device()),
               result = at::empty(codes.sizes(), bytes.options());
    int64_t rows = getPieceRows(codes);
    for (int64_t row = 0; row < codes.size(0); row += rows) {
      at::Tensor piece =
          codes.slice(0, row, row + rows).to(at::kFloat).contiguous();
      at::Tensor places = at::bucketize(piece, sorted, /*out_int32=*/true);
      result.slice(0, row, row + rows)
          .copy_(bytes.index_select(0, places.view(-1)).view_as(piece));
    }
    return result;
  }
};

} // namespace

const CodeReader &CodeReader::getWithLoops() {
  static const LoopReader reader;
  return reader;
}

const CodeReader &CodeReader::getWithOperators() {
  static const OperatorReader reader;
  return reader;
}

} // namespace husk::runtime
