// The operators that programs need and PyTorch lacks.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Machine/Operators.h"
#include "Devices/Parallel.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/_convert_weight_to_int4pack_for_cpu.h>
#include <ATen/ops/_int_mm.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

namespace husk::runtime {

static int64_t getNibble(const uint8_t *bytes, int64_t position) {
  return bytes[position / 2] >> position % 2 * 4 & 15;
}

/// Where PyTorch's packing of a matrix with two columns puts each element, in
/// nibbles. It is found by packing the digits of the elements' own numbers.
static std::vector<int64_t> findPlaces(int64_t rows) {
  at::Tensor numbers = at::arange(2 * rows, at::kInt).view({rows, 2});
  std::vector<int64_t> elements(2 * rows), places(2 * rows);
  for (int64_t shift = 0; 2 * rows >> shift != 0; shift += 4) {
    at::Tensor packed = at::_convert_weight_to_int4pack_for_cpu(
        numbers.bitwise_right_shift(shift).bitwise_and(15), 1);
    for (int64_t place = 0; place < 2 * rows; ++place)
      elements[place] |= getNibble(packed.const_data_ptr<uint8_t>(), place)
                         << shift;
  }
  for (int64_t place = 0; place < 2 * rows; ++place)
    places.at(elements[place]) = place;
  return places;
}

/// PyTorch packs blocks of rows, one column after the other. The height of a
/// block, and the order within a column, depend on the processor.
static at::Tensor unpackInt4(const at::Tensor &source) {
  TORCH_CHECK(source.dim() == 2 && source.scalar_type() == at::kByte,
              "packed 4-bit codes must be a matrix of uint8");
  at::Tensor packed = source.contiguous();
  int64_t rows = packed.size(0), columns = 2 * packed.size(1);
  std::vector<int64_t> places = findPlaces(rows);
  int64_t blockRows = rows ? places[1] - places[0] : 1;

  at::Tensor codes = at::empty({rows, columns}, at::kByte);
  const auto *bytes = packed.const_data_ptr<uint8_t>();
  auto *result = codes.mutable_data_ptr<uint8_t>();
  parallelFor(rows, blockRows, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      int64_t height = places[2 * row + 1] - places[2 * row];
      int64_t first =
          places[2 * row] + row / blockRows * blockRows * (columns - 2);
      for (int64_t column = 0; column < columns; ++column)
        result[row * columns + column] =
            getNibble(bytes, first + column * height);
    }
  });
  TORCH_CHECK(at::_convert_weight_to_int4pack_for_cpu(codes.to(at::kInt), 1)
                  .equal(packed),
              "this release of PyTorch packs 4-bit codes in an unknown order");
  return codes;
}

/// The keys up to the last for which some row of `mask` is not minus infinity.
template <typename Element>
static int64_t countKeys(const at::Tensor &mask) {
  int64_t width = mask.size(-1), count = 1;
  at::Tensor dense = mask.contiguous();
  const auto *first = dense.const_data_ptr<Element>();
  for (const Element *row = first + dense.numel(); row != first;) {
    row -= width;
    int64_t end = width;
    while (end > count &&
           row[end - 1] == -std::numeric_limits<Element>::infinity())
      --end;
    count = end;
  }
  return count;
}

static at::Tensor attend(const at::Tensor &query, at::Tensor keys,
                         at::Tensor values, std::optional<at::Tensor> mask,
                         std::optional<double> scale) {
  if (mask && mask->dim() > 0 && mask->size(-1) > 1) {
    int64_t count = AT_DISPATCH_FLOATING_TYPES_AND2(
        at::kHalf, at::kBFloat16, mask->scalar_type(), "attend",
        [&] { return countKeys<scalar_t>(*mask); });
    if (count < mask->size(-1)) {
      keys = keys.narrow(-2, 0, count);
      values = values.narrow(-2, 0, count);
      mask = mask->narrow(-1, 0, count);
    }
  }
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
      query, keys, values, /*dropout_p=*/0, /*is_causal=*/false, mask, scale));
}

/// The heads of a group become more rows of one head, which every kernel takes.
static at::Tensor attendInGroups(const at::Tensor &query,
                                 const at::Tensor &keys,
                                 const at::Tensor &values,
                                 std::optional<at::Tensor> mask,
                                 std::optional<double> scale) {
  int64_t group = query.size(1) / keys.size(1), rows = query.size(2);
  auto fold = [&](const at::Tensor &heads) {
    return heads.unflatten(1, {heads.size(1) / group, group}).flatten(2, 3);
  };
  while (mask && mask->dim() < 4)
    mask = mask->unsqueeze(0);
  if (mask && (mask->size(1) > 1 || mask->size(2) > 1))
    mask = fold(mask->expand({-1, std::max(mask->size(1), group), rows, -1}));
  return at::scaled_dot_product_attention(fold(query), keys, values, mask,
                                          /*dropout_p=*/0, /*is_causal=*/false,
                                          scale)
      .unflatten(2, {group, rows})
      .flatten(1, 2);
}

/// cuBLAS wants more than 16 rows, multiples of 8 for the other sizes, and both
/// operands contiguous along the sum.
static at::Tensor multiplyIntegers(const at::Tensor &left,
                                   const at::Tensor &right) {
  TORCH_CHECK(left.dim() == 2 && right.dim() == 2 &&
                  left.size(1) == right.size(0),
              "matrices of the sizes ", left.sizes(), " and ", right.sizes(),
              " can't be multiplied");
  auto roundUp = [](int64_t size) {
    return std::max<int64_t>((size + 7) / 8 * 8, 8);
  };
  auto pad = [&](const at::Tensor &matrix, int64_t rows) {
    int64_t below = rows - matrix.size(0),
            beside = roundUp(matrix.size(1)) - matrix.size(1);
    return (below || beside ? at::constant_pad_nd(matrix, {0, beside, 0, below})
                            : matrix)
        .contiguous();
  };
  int64_t rows = left.size(0), outputs = right.size(1);
  return at::_int_mm(pad(left, std::max<int64_t>(rows, 17)),
                     pad(right.t(), roundUp(outputs)).t())
      .slice(0, 0, rows)
      .slice(1, 0, outputs)
      .contiguous();
}

static at::Tensor multiplyGroups(const at::Tensor &input,
                                 const at::Tensor &weights,
                                 const at::Tensor &ends) {
  TORCH_CHECK(input.dim() == 2 && weights.dim() == 3 && ends.dim() == 1 &&
                  ends.size(0) == weights.size(0),
              "rows of the sizes ", input.sizes(), " can't be routed by ",
              ends.sizes(), " ends to weights of the sizes ", weights.sizes());
  at::Tensor result = input.new_zeros({input.size(0), weights.size(2)}),
             known = ends.to(at::kCPU, at::kLong).contiguous();
  for (int64_t group = 0, start = 0; group < ends.size(0); ++group) {
    int64_t end = std::clamp(known.const_data_ptr<int64_t>()[group], start,
                             input.size(0));
    if (at::Tensor rows = result.slice(0, start, end); start < end)
      at::mm_out(rows, input.slice(0, start, end), weights[group]);
    start = end;
  }
  return result;
}

void registerOperators() {
  // Never destroyed: a program may run while the process exits.
  [[maybe_unused]] static const auto *library = [] {
    auto *own = new torch::Library(torch::Library::FRAGMENT, "husk",
                                   std::nullopt, __FILE__, __LINE__);
    own->def("unpack_int4(Tensor packed) -> Tensor",
             torch::dispatch(c10::DispatchKey::CPU, unpackInt4));
    own->def("attend(Tensor query, Tensor keys, Tensor values, Tensor? mask, "
             "float? scale) -> Tensor",
             torch::dispatch(c10::DispatchKey::CPU, attend));
    constexpr auto kAnyDevice = c10::DispatchKey::CompositeExplicitAutograd;
    own->def("attend_in_groups(Tensor query, Tensor keys, Tensor values, "
             "Tensor? mask, float? scale) -> Tensor",
             torch::dispatch(kAnyDevice, attendInGroups));
    own->def("grouped_mm(Tensor input, Tensor weights, Tensor ends) -> Tensor",
             torch::dispatch(kAnyDevice, multiplyGroups));
    own->def("int_mm(Tensor left, Tensor right) -> Tensor",
             torch::dispatch(kAnyDevice, multiplyIntegers));
    return own;
  }();
}

} // namespace husk::runtime
