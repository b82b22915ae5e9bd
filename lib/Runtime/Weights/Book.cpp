// Finds out whether a weight's codes form few vectors, and numbers those.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Levels.h"
#include "Weights/Measure.h"

#include <ATen/ops/_unique.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

namespace husk::runtime {

static constexpr int64_t kStepColumns = PackedLayout::kStepColumns;

/// The stored codes of some rows, by rows, steps and columns.
static at::Tensor getSteps(const MeasuredWeight &weight, int64_t first,
                           int64_t end) {
  int64_t columns = weight.codes.size(1);
  at::Tensor shifts =
      weight.shifts.slice(0, first, end)
          .repeat_interleave(
              weight.layout.getGroupColumns(columns) / kStepColumns, 1)
          .slice(1, 0, columns / kStepColumns);
  return weight.codes.slice(0, first, end)
      .view(at::kByte)
      .unflatten(1, {-1, kStepColumns})
      .sub(shifts.unsqueeze(2));
}

/// One word for the last dimension of `parts`, with each at its own bit.
static at::Tensor join(const at::Tensor &parts,
                       c10::function_ref<int64_t(int64_t)> getBit) {
  at::Tensor words = parts.select(-1, 0).to(at::kInt);
  for (int64_t part = 1; part < parts.size(-1); ++part)
    words = words.bitwise_or(
        parts.select(-1, part).to(at::kInt).bitwise_left_shift_(getBit(part)));
  return words;
}

namespace {

/// The steps of some rows, as a book would have them.
struct Vectors {
  Vectors(at::Tensor steps, const Book &book) {
    if (book.signs) {
      signs = steps.gt(book.mirror / 2);
      steps = steps.minimum(steps.neg().add_(book.mirror));
    }
    entries = join(steps.unflatten(2, {-1, book.columns}),
                   [](int64_t column) { return 4 * Book::getNibble(column); });
  }

  /// By rows and steps, and then by vectors and by columns.
  at::Tensor entries, signs;
};

} // namespace

/// Sets the bits and the signs of `book`, and gives its entries in ascending
/// order. Gives nothing as soon as a field would not have fewer than `limit`
/// bits.
static at::Tensor collect(const MeasuredWeight &weight, Book &book,
                          int64_t limit) {
  at::Tensor entries = weight.codes.new_empty({0}, at::kInt);
  int64_t rows = 4 * getPieceRows(weight.codes);
  for (int64_t row = 0; row < weight.codes.size(0); row += rows) {
    Vectors own(getSteps(weight, row, row + rows), book);
    entries =
        std::get<0>(at::_unique(at::cat({entries, own.entries.flatten()})));
    book.bits = countBits(entries.numel() - 1);
    if (book.signs == 7 && own.signs.sum(2).bitwise_and(1).any().item<bool>())
      book.signs = 8;
    if (book.bits > Book::kMaxBits || book.getFieldBits() >= limit)
      return {};
  }
  return entries;
}

void findBook(MeasuredWeight &weight) {
  PackedLayout &layout = weight.layout;
  int64_t rows = weight.codes.size(0), columns = weight.codes.size(1);
  if (!layout.isNarrow() || weight.isBare() || layout.group % kStepColumns ||
      columns % kStepColumns)
    return;

  int64_t mirror = 0, pieceRows = 4 * getPieceRows(weight.codes);
  for (int64_t row = 0; row < rows; row += pieceRows)
    mirror = std::max(
        mirror, getSteps(weight, row, row + pieceRows).max().item<int64_t>());
  at::Tensor entries;
  for (Book book :
       {Book{8, 0, 7, mirror}, Book{4, 0, 7, mirror}, Book{8}, Book{4}}) {
    at::Tensor own = collect(
        weight, book, std::min(layout.getStepBits(), Book::kMaxFieldBits + 1));
    // In a small weight any vectors are few.
    if (own.defined() &&
        (layout.getStepBits() - book.getFieldBits()) * rows * columns /
                kStepColumns >
            32 * (book.getEntries() - layout.book.getEntries())) {
      layout.book = book;
      entries = own;
    }
  }
  const Book &book = layout.book;
  if (!book)
    return;

  weight.book =
      at::constant_pad_nd(entries, {0, book.getEntries() - entries.numel()})
          .cpu();
  weight.fields = entries.new_empty({rows, columns / kStepColumns});
  for (int64_t row = 0; row < rows; row += pieceRows) {
    Vectors own(getSteps(weight, row, row + pieceRows), book);
    at::Tensor fields = join(
        at::bucketize(own.entries.contiguous(), entries, /*out_int32=*/true),
        [&](int64_t vector) { return vector * book.bits; });
    if (book.signs)
      fields |= join(own.signs.slice(2, 0, book.signs), [](int64_t column) {
                  return column;
                }).bitwise_left_shift_(book.getSignsBit());
    weight.fields.slice(0, row, row + pieceRows).copy_(fields);
  }
}

} // namespace husk::runtime
