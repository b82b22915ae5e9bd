// Writes a weight in the byte order of husk/Support/FragmentLayout.h. It uses
// only PyTorch's operators, and so runs on the device that has the weight.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Levels.h"
#include "Weights/Packing.h"
#include "husk/Support/FragmentLayout.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/tensor.h>

namespace husk::runtime {
namespace {

class StripWriter {
public:
  using Layout = FragmentLayout;
  explicit StripWriter(const MeasuredWeight &weight);

  at::Tensor makeHeader() const;
  /// The strips of the rows from `first`, where one starts, up to `end`.
  at::Tensor makeStrips(int64_t first, int64_t end) const;

  const MeasuredWeight &weight;
  Layout layout;
  int64_t columns, numTiles;

private:
  at::Tensor spread(const at::Tensor &matrix, int64_t filler = 0) const;
  at::Tensor toSpans(at::Tensor plane, int64_t first, int64_t end) const;
  at::Tensor makePlanes(int64_t first, int64_t end) const;
  at::Tensor makeCodedPlanes(int64_t first, int64_t end) const;
  at::Tensor makeFields(int64_t first, int64_t end) const;
  at::Tensor makeSlices(int64_t first, int64_t end) const;

  struct Slice {
    int64_t width;
    /// For each code in a byte, and each byte: its place among a tile's codes.
    at::Tensor places;
  };
  std::vector<Slice> slices;
};

} // namespace

/// `matrix`, filled up to whole multiples of `rows` and of `columns`.
static at::Tensor pad(const at::Tensor &matrix, int64_t rows, int64_t columns,
                      int64_t filler = 0) {
  auto getMissing = [&](int64_t dim, int64_t unit) {
    return ceilDiv(matrix.size(dim), unit) * unit - matrix.size(dim);
  };
  int64_t below = getMissing(0, rows), right = getMissing(1, columns);
  return below || right
             ? at::constant_pad_nd(matrix, {0, right, 0, below}, filler)
             : matrix;
}

static at::Tensor toBytes(const at::Tensor &tensor) {
  return tensor.contiguous().flatten().view(at::kByte);
}

/// The last dimension of `fields`, which have `bits` bits, as a stream of
/// bytes.
static at::Tensor packBits(const at::Tensor &fields, int64_t bits) {
  at::Tensor each = fields.unsqueeze(-1)
                        .bitwise_right_shift(at::arange(bits, fields.options()))
                        .bitwise_and_(1)
                        .to(at::kByte)
                        .flatten(-2)
                        .unflatten(-1, {-1, 8});
  return each.bitwise_left_shift(at::arange(8, each.options()))
      .sum(-1, /*keepdim=*/false, at::kByte);
}

StripWriter::StripWriter(const MeasuredWeight &weight)
    : weight(weight), layout{weight.layout}, columns(weight.codes.size(1)),
      numTiles(layout.getNumTiles(columns)) {
  constexpr int64_t kVectorBits = 8 * Layout::kVectorBytes;
  constexpr int64_t kLaneCodes = Layout::kSteps * Layout::kStepValues;
  for (int64_t width : Layout::kSliceBits) {
    if (!(layout.bits & width))
      continue;
    std::vector<int64_t> places(Layout::kLanes * kLaneCodes);
    for (int64_t code = 0; code < std::ssize(places); ++code) {
      int64_t lane = code / kLaneCodes, value = code % Layout::kStepValues;
      int64_t step = code % kLaneCodes / Layout::kStepValues;
      int64_t row = lane / 4 * 4 + Layout::getRow(step, value);
      int64_t column = lane % 4 * 2 + Layout::getColumn(step, value);
      int64_t bit = layout.getBit(width, step, value);
      bit = (bit / kVectorBits * Layout::kLanes + lane) * kVectorBits +
            bit % kVectorBits;
      places[bit / width] = row * Layout::kTileColumns + column;
    }
    slices.push_back({width, at::tensor(places)
                                 .view({-1, 8 / width})
                                 .t()
                                 .contiguous()
                                 .to(weight.codes.device())});
  }
}

/// Moves the columns of `matrix` to where they are stored.
at::Tensor StripWriter::spread(const at::Tensor &matrix, int64_t filler) const {
  at::Tensor stored = matrix;
  if (int64_t padded = layout.getPaddedGroup(); padded != layout.group)
    stored =
        pad(pad(matrix, 1, layout.group, filler).reshape({-1, layout.group}), 1,
            padded, filler)
            .view({matrix.size(0), -1})
            .slice(1, 0, numTiles * Layout::kTileColumns);
  return pad(stored, 1, Layout::kTileColumns, filler);
}

at::Tensor StripWriter::makeHeader() const {
  at::TensorOptions device = weight.codes.device();
  std::vector<at::Tensor> parts = {packTables(weight).to(device.device())};
  if (layout.hasSources()) {
    at::Tensor sources = layout.hasOrder
                             ? weight.order
                             : at::arange(columns, device.dtype(at::kInt));
    parts.push_back(toBytes(spread(sources.unsqueeze(0), -1)));
  }
  if (layout.hasFactors)
    parts.push_back(toBytes(spread(weight.factors.unsqueeze(0))));
  return at::cat(parts);
}

/// Some rows of `plane`, which has a column for each group, by strips, spans
/// and rows. Without groups a strip is one span.
at::Tensor StripWriter::toSpans(at::Tensor plane, int64_t first,
                                int64_t end) const {
  int64_t span = layout.getSpan();
  plane = plane.slice(0, first, end);
  if (layout.group)
    plane = plane.repeat_interleave(layout.getPaddedGroup() / span, 1)
                .slice(1, 0, layout.getStoredColumn(columns - 1) / span + 1);
  return pad(plane, Layout::kStripRows,
             layout.group ? numTiles * Layout::kTileColumns / span : 1)
      .unflatten(0, {-1, Layout::kStripRows})
      .transpose(1, 2);
}

/// Bytes, by tiles, or without groups by strips.
at::Tensor StripWriter::makePlanes(int64_t first, int64_t end) const {
  int64_t count =
      ceilDiv(end - first, Layout::kStripRows) * (layout.group ? numTiles : 1);
  int64_t spans = layout.group ? Layout::kTileColumns / layout.getSpan() : 1;
  std::vector<at::Tensor> parts = {
      weight.codes.new_empty({count, spans, 0}, at::kByte)};
  for (const at::Tensor &plane : weight.planes)
    if (plane.defined())
      parts.push_back(
          toBytes(toSpans(plane, first, end)).view({count, spans, -1}));
  return at::cat(parts, 2).flatten(1);
}

// These give bytes, by tiles.

at::Tensor StripWriter::makeCodedPlanes(int64_t first, int64_t end) const {
  int64_t count = ceilDiv(end - first, Layout::kStripRows) * numTiles;
  int64_t groups = layout.getNumGroups(columns),
          stretches = Layout::kTileColumns / layout.getStretch();
  std::vector<at::Tensor> fields,
      coarse = {weight.codes.new_empty({count, stretches, 0}, at::kByte)};
  for (Plane plane : kPlanes) {
    const MeasuredPlane &own = weight.coded[plane];
    if (!layout.coded[plane])
      continue;
    fields.push_back(
        packBits(toSpans(own.codes, first, end), layout.coded[plane].bits));
    for (const at::Tensor &runs : {own.scale, own.offset}) {
      if (!runs.defined())
        continue;
      at::Tensor spans =
          toSpans(runs.slice(0, first, end)
                      .repeat_interleave(layout.run ? layout.run : groups, 1)
                      .slice(1, 0, groups),
                  0, end - first);
      coarse.push_back(
          toBytes(spans.slice(1, 0, {}, layout.getStretch() / layout.getSpan()))
              .view({count, stretches, -1}));
    }
  }
  return pad(at::cat({at::cat(coarse, 2).flatten(1),
                      at::cat(fields, 2).reshape({count, -1})},
                     1),
             1, Layout::kVectorBytes);
}

at::Tensor StripWriter::makeFields(int64_t first, int64_t end) const {
  constexpr int64_t kStep = Layout::kStepColumns, kRows = Layout::kLaneRows;
  at::Tensor fields =
      spread(weight.fields.slice(0, first, end).repeat_interleave(kStep, 1))
          .slice(1, 0, {}, kStep);
  fields = pad(fields, Layout::kStripRows, 1)
               .reshape({-1, Layout::kStripRows / kRows, kRows, numTiles,
                         Layout::kTileColumns / kStep})
               .permute({0, 3, 1, 4, 2});
  return packBits(fields.flatten(0, 1).flatten(1), layout.getStepBits());
}

at::Tensor StripWriter::makeSlices(int64_t first, int64_t end) const {
  int64_t strips = ceilDiv(end - first, Layout::kStripRows);
  int64_t width = layout.getGroupColumns(columns);
  at::Tensor codes =
      pad(weight.codes.slice(0, first, end).view(at::kByte), 1, width)
          .unflatten(1, {-1, width})
          .sub(weight.shifts.slice(0, first, end).unsqueeze(2))
          .flatten(1)
          .slice(1, 0, columns);
  at::Tensor tiles =
      pad(spread(codes), Layout::kStripRows, 1)
          .reshape({strips, Layout::kStripRows, numTiles, Layout::kTileColumns})
          .transpose(1, 2)
          .reshape({strips * numTiles, -1});
  std::vector<at::Tensor> parts;
  for (const auto &[bits, places] : slices) {
    at::Tensor own = bits == layout.bits
                         ? tiles
                         : tiles.bitwise_right_shift(layout.getLowerBits(bits))
                               .bitwise_and_((1 << bits) - 1);
    auto gather = [&](int64_t part) {
      return own.gather(1, places[part].expand({own.size(0), -1}));
    };
    at::Tensor &bytes = parts.emplace_back(gather(0));
    for (int64_t part = 1; part < places.size(0); ++part)
      bytes.add_(gather(part), 1 << part * bits);
  }
  return at::cat(parts, 1);
}

at::Tensor StripWriter::makeStrips(int64_t first, int64_t end) const {
  at::Tensor planes = makePlanes(first, end);
  std::vector<at::Tensor> parts;
  if (layout.group)
    parts.push_back(planes);
  if (layout.hasCodedPlane())
    parts.push_back(makeCodedPlanes(first, end));
  parts.push_back(layout.book ? makeFields(first, end)
                              : makeSlices(first, end));
  at::Tensor body =
      at::cat(parts, 1).view({ceilDiv(end - first, Layout::kStripRows), -1});
  return layout.group ? body : at::cat({planes, body}, 1);
}

at::Tensor packFragments(const MeasuredWeight &weight) {
  constexpr int64_t kStripRows = FragmentLayout::kStripRows;
  StripWriter writer(weight);
  at::Tensor header = writer.makeHeader();
  int64_t rows = weight.codes.size(0), numStrips = ceilDiv(rows, kStripRows);
  at::Tensor packed = header.new_empty(
      {header.numel() +
       numStrips * writer.layout.getStripBytes(writer.numTiles)});
  packed.slice(0, 0, header.numel()).copy_(header);

  // These temporaries are bytes, so a piece can have more rows than usual.
  at::Tensor strips = packed.slice(0, header.numel()).view({numStrips, -1});
  int64_t count = ceilDiv(4 * getPieceRows(weight.codes), kStripRows);
  for (int64_t strip = 0; strip < numStrips; strip += count)
    strips.slice(0, strip, strip + count)
        .copy_(writer.makeStrips(strip * kStripRows,
                                 std::min(rows, (strip + count) * kStripRows)));
  return packed;
}

} // namespace husk::runtime
