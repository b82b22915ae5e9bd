// Writes a weight in the byte order of husk/Support/PackedLayout.h.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Packing.h"
#include "Devices/Parallel.h"
#include "Weights/WeightMemory.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <cstring>

namespace husk::runtime {

static constexpr int64_t kPanelRows = PackedLayout::kPanelRows;
static constexpr int64_t kStepColumns = PackedLayout::kStepColumns;
static constexpr int64_t kStepCodes = PackedLayout::kStepCodes;

/// The bytes of a part of a `MeasuredWeight`, or null if it is absent.
static const uint8_t *getData(const at::Tensor &tensor) {
  return tensor.defined()
             ? static_cast<const uint8_t *>(tensor.const_data_ptr())
             : nullptr;
}

/// The codes of a step, each at its place.
using Step = std::array<uint8_t, kStepCodes>;

/// Writes the slice of `Bits` bits, if codes of `bits` bits have one.
template <int64_t Bits>
static void writeSlice(const Step &codes, int64_t bits, uint8_t *step) {
  if (!(bits & Bits))
    return;
  constexpr int64_t kBytes = kPanelRows * Bits;
  int64_t lowerBits = bits & ~(2 * Bits - 1);
  std::array<uint8_t, kBytes> slice = {};
  for (int64_t part = 0; part < 8 / Bits; ++part)
    for (int64_t byte = 0; byte < kBytes; ++byte)
      slice[byte] |=
          (codes[part * kBytes + byte] >> lowerBits & ((1 << Bits) - 1))
          << part * Bits;
  std::ranges::copy(slice, step + kPanelRows * lowerBits);
}

/// Puts the codes of one row of a step at their `places`, which come in runs of
/// `Run` neighbours.
template <int64_t Run>
static void placeRow(const uint8_t *codes, uint8_t shift, const uint8_t *places,
                     Step &step) {
  // All eight are shifted at once, and none borrows from its neighbour.
  constexpr uint64_t kOnes = 0x0101010101010101, kTops = kOnes << 7;
  uint64_t row = 0, shifts = shift * kOnes;
  static_assert(sizeof row == kStepColumns);
  std::memcpy(&row, codes, sizeof row);
  row = ((row | kTops) - (shifts & ~kTops)) ^ ((row ^ ~shifts) & kTops);
  for (int64_t column = 0; column < kStepColumns; column += Run) {
    uint64_t run = row >> 8 * column;
    std::memcpy(&step[places[column]], &run, Run);
  }
}

/// Writes the first `count` of 16 fields of `bits` bits to zeroed `bytes`.
template <typename Field>
static void writeFields(const at::Tensor &matrix, int64_t firstRow,
                        int64_t count, int64_t column, int64_t bits,
                        uint8_t *bytes) {
  const Field *first = matrix.const_data_ptr<Field>() + column;
  for (int64_t lane = 0; lane < count; ++lane) {
    uint8_t *next = bytes + lane * bits / 8;
    auto field =
        static_cast<uint64_t>(first[(firstRow + lane) * matrix.size(1)]);
    for (field <<= lane * bits % 8; field; field >>= 8)
      *next++ |= static_cast<uint8_t>(field);
  }
}

/// Writes a `column` of `plane`, which may be absent, for `count` rows. Gives
/// where the next plane starts.
static uint8_t *writePlane(const at::Tensor &plane, int64_t firstRow,
                           int64_t count, int64_t column, uint8_t *bytes) {
  if (!plane.defined())
    return bytes;
  int64_t size = plane.element_size(), width = plane.size(1);
  const uint8_t *first = getData(plane) + (firstRow * width + column) * size;
  for (int64_t lane = 0; lane < count; ++lane)
    std::memcpy(bytes + lane * size, first + lane * width * size, size);
  return bytes + kPanelRows * size;
}

namespace {

class PanelWriter {
public:
  explicit PanelWriter(const MeasuredWeight &weight)
      : weight(weight), layout(weight.layout), rows(weight.codes.size(0)),
        columns(weight.codes.size(1)), numGroups(layout.getNumGroups(columns)),
        codes(getData(weight.codes)), shifts(getData(weight.shifts)) {
    for (int64_t code = 0; code < kStepCodes; ++code)
      places[code] = layout.getPlace(code / kStepColumns, code % kStepColumns);
  }

  /// Writes the panel that starts at `firstRow` to zeroed `bytes`.
  void writePanel(int64_t firstRow, uint8_t *bytes) const;

private:
  template <int64_t Run>
  void write(int64_t firstRow, int64_t group, uint8_t *bytes) const;

  const MeasuredWeight &weight;
  PackedLayout layout;
  int64_t rows, columns, numGroups;
  const uint8_t *codes, *shifts;
  Step places{};
};

} // namespace

template <int64_t Run>
void PanelWriter::write(int64_t firstRow, int64_t group, uint8_t *bytes) const {
  int64_t lanes = std::min(kPanelRows, rows - firstRow);
  auto getPosition = [&](int64_t lane) {
    return (firstRow + lane) * numGroups + group;
  };
  // A group's blocks follow each other, and so do their steps.
  int64_t width = layout.getGroupColumns(columns);
  int64_t end = std::min(columns, (group + 1) * width);
  for (int64_t first = group * width; first < end; first += kStepColumns) {
    if (layout.book) {
      writeFields<int32_t>(weight.fields, firstRow, lanes, first / kStepColumns,
                           layout.getStepBits(), bytes);
      bytes += layout.getStepBytes();
      continue;
    }
    Step step = {};
    int64_t count = std::min(kStepColumns, end - first);
    for (int64_t lane = 0; lane < lanes; ++lane) {
      const uint8_t *own = codes + (firstRow + lane) * columns + first;
      uint8_t shift = shifts[getPosition(lane)];
      const uint8_t *ownPlaces = &places[lane * kStepColumns];
      if (count == kStepColumns)
        placeRow<Run>(own, shift, ownPlaces, step);
      else
        for (int64_t column = 0; column < count; ++column)
          step[ownPlaces[column]] = own[column] - shift;
    }
    writeSlice<8>(step, layout.bits, bytes);
    writeSlice<4>(step, layout.bits, bytes);
    writeSlice<2>(step, layout.bits, bytes);
    writeSlice<1>(step, layout.bits, bytes);
    bytes += layout.getStepBytes();
  }
}

void PanelWriter::writePanel(int64_t firstRow, uint8_t *bytes) const {
  int64_t lanes = std::min(kPanelRows, rows - firstRow);
  int64_t run = layout.run ? layout.run : numGroups;
  for (int64_t group = 0; group < numGroups; ++group) {
    for (const MeasuredPlane &own : weight.coded) {
      if (group % run == 0) {
        bytes = writePlane(own.scale, firstRow, lanes, group / run, bytes);
        bytes = writePlane(own.offset, firstRow, lanes, group / run, bytes);
      }
    }
    for (Plane plane : kPlanes) {
      writePlane(weight.planes[plane], firstRow, lanes, group,
                 bytes + layout.getPlaneStart(plane));
      if (layout.coded[plane])
        writeFields<uint8_t>(weight.coded[plane].codes, firstRow, lanes, group,
                             layout.coded[plane].bits,
                             bytes + layout.getFieldsStart(plane));
    }
    uint8_t *blocks = bytes + layout.getCodesStart();
    if (places[3] == 3)
      write<4>(firstRow, group, blocks);
    else if (places[1] == 1)
      write<2>(firstRow, group, blocks);
    else
      write<1>(firstRow, group, blocks);
    bytes += layout.getGroupBytes(columns);
  }
  constexpr int64_t kBytes = 2 * PackedLayout::kClasses;
  std::memcpy(bytes, getData(weight.energies) + firstRow / kPanelRows * kBytes,
              kBytes);
}

at::Tensor packTables(const MeasuredWeight &weight) {
  std::vector<at::Tensor> parts = {at::empty({0}, at::kByte)};
  for (const at::Tensor &part :
       {weight.table, weight.book, weight.coded[Scale].key,
        weight.coded[Zero].key, weight.coded[Offset].key})
    if (part.defined())
      parts.push_back(part.view(at::kByte));
  return at::cat(parts);
}

at::Tensor packSparse(const at::Tensor &values) {
  at::Tensor isKept = values.ne(0);
  at::Tensor ends = isKept.sum(1).cumsum(0).to(at::kInt);
  at::Tensor columns = isKept.nonzero().slice(1, 1).to(at::kInt);
  at::Tensor floats =
      values.masked_select(isKept).to(at::kFloat).view(at::kInt);
  return at::cat({ends.new_zeros({1}), ends,
                  at::cat({columns, floats.unsqueeze(1)}, 1).flatten()})
      .view(at::kByte);
}

at::Tensor pack(const MeasuredWeight &weight) {
  const PackedLayout &layout = weight.layout;
  int64_t columns = weight.codes.size(1);
  int64_t numPanels = ceilDiv(weight.codes.size(0), kPanelRows);
  int64_t panelsStart = layout.getPanelsStart(columns),
          panelBytes = layout.getPanelBytes(columns);
  int64_t tailStart = panelsStart + numPanels * panelBytes;
  at::Tensor packed = allocateWeight(tailStart + layout.getTailBytes());
  auto *bytes = packed.mutable_data_ptr<uint8_t>();

  std::memset(bytes, 0, panelsStart);
  std::memset(bytes + tailStart, 0, layout.getTailBytes());
  for (const auto &[vector, start] :
       {std::pair(packTables(weight), int64_t{0}),
        {weight.order, layout.getOrderStart()},
        {weight.factors, layout.getFactorsStart(columns)},
        {weight.strengths, layout.getStrengthsStart(columns)}})
    if (vector.defined() && vector.numel())
      std::memcpy(bytes + start, getData(vector), vector.nbytes());

  PanelWriter writer(weight);
  parallelFor(numPanels, /*grain=*/4, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      uint8_t *start = bytes + panelsStart + panel * panelBytes;
      std::memset(start, 0, panelBytes);
      writer.writePanel(panel * kPanelRows, start);
    }
  });
  return packed;
}

} // namespace husk::runtime
