// Copies and hashes the memory that a tensor spans.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Contents.h"
#include "Machine/Journal.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace husk::runtime {

/// All from the first element of `source` to its last.
static at::Tensor getSpan(const at::Tensor &source) {
  auto span = static_cast<int64_t>(
      at::detail::computeStorageNbytes(source.sizes(), source.strides(), 1));
  return source.detach().as_strided({span}, {1});
}

at::Tensor moveTo(const at::Tensor &source, c10::Device device) {
  if (source.device() == device)
    return source;
  return getSpan(source).to(device).as_strided(source.sizes(),
                                               source.strides());
}

/// The sum of a mixing function over the words, each with its position. Every
/// step of that function can be undone, so a change of one word always shows.
size_t hashWithOperators(const at::Tensor &bytes) {
  constexpr int64_t kWord = 8, kPiece = kWord << 22;
  constexpr std::array<int64_t, 3> kOdd = {
      0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB};
  at::Tensor sum = bytes.new_zeros({}, at::kLong);
  for (int64_t first = 0; first < bytes.numel(); first += kPiece) {
    at::Tensor piece = bytes.slice(0, first, first + kPiece);
    if (piece.numel() % kWord || piece.storage_offset() % kWord)
      piece = at::constant_pad_nd(piece, {0, kWord - piece.numel() % kWord});
    at::Tensor words = piece.view(at::kLong);
    at::Tensor mixed =
        words.add(at::arange(first / kWord, first / kWord + words.numel(),
                             words.options()),
                  kOdd[0]);
    for (int64_t factor : kOdd)
      mixed.bitwise_xor_(mixed.bitwise_right_shift(32).bitwise_and_(0xFFFFFFFF))
          .mul_(factor);
    sum.add_(mixed.sum());
  }
  return sum.item<int64_t>();
}

size_t hashContents(const at::Tensor &source) {
  auto plain = belowAutograd();
  at::Tensor span = getSpan(source);
  if (span.is_cpu())
    return XXH3_64bits(span.const_data_ptr(), span.nbytes());
  span._set_conj(false);
  span._set_neg(false);
  return hashWithOperators(span.view(at::kByte));
}

} // namespace husk::runtime
