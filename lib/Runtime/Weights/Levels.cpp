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

/// Applies `encode` to each code. It is called about once for each distinct one
/// in each thread, so it may be slow.
static at::Tensor mapInLoops(const at::Tensor &codes,
                             c10::function_ref<uint8_t(float)> encode) {
  constexpr int kCacheBits = 12;
  int64_t columns = codes.size(1), pieceRows = getPieceRows(codes);
  at::Tensor result = at::empty(codes.sizes(), at::kByte);
  auto *bytes = result.mutable_data_ptr<uint8_t>();
  at::Tensor source = codes.detach();
  parallelFor(codes.size(0), pieceRows, [&](int64_t begin, int64_t end) {
    // An entry has the bits of a float, and above them its byte and a flag.
    std::vector<uint64_t> cache(1 << kCacheBits);
    for (int64_t row = begin; row < end; row += pieceRows) {
      at::Tensor piece = source.slice(0, row, std::min(row + pieceRows, end))
                             .to(at::kFloat)
                             .contiguous();
      uint8_t *next = bytes + row * columns;
      for (float value :
           std::span(piece.const_data_ptr<float>(), piece.numel())) {
        auto bits = std::bit_cast<uint32_t>(value);
        uint64_t key = uint64_t{bits} << 1 | 1;
        uint64_t &entry = cache[bits * 0x9E3779B1U >> (32 - kCacheBits)];
        if (entry >> 8 != key)
          entry = key << 8 | encode(value + 0.0F);
        *next++ = static_cast<uint8_t>(entry);
      }
    }
  });
  return result;
}

namespace {

class LoopReader final : public CodeReader {
  std::optional<Levels> findLevels(const at::Tensor &codes,
                                   size_t limit) const override {
    std::mutex mutex;
    std::set<float> levels;
    std::atomic<bool> isFinite = true, hasRoom = true;
    mapInLoops(codes, [&](float value) {
      if (!std::isfinite(value)) {
        isFinite = false;
      } else if (hasRoom) {
        std::scoped_lock lock(mutex);
        levels.insert(value);
        hasRoom = levels.size() <= limit;
      }
      return uint8_t{0};
    });
    if (!isFinite)
      return std::nullopt;
    return Levels(levels.begin(), levels.end());
  }

  at::Tensor map(const at::Tensor &codes, const Levels &,
                 c10::function_ref<uint8_t(float)> encode) const override {
    return mapInLoops(codes, encode);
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
