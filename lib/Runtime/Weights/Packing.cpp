// Writes a weight in the byte order of husk/Support/PackedLayout.h.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Weights/Packing.h"
#include "Devices/Parallel.h"
#include "Weights/WeightMemory.h"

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

namespace {

class PanelWriter {
public:
  explicit PanelWriter(const MeasuredWeight &weight)
      : layout(weight.layout), rows(weight.codes.size(0)),
        columns(weight.codes.size(1)), numGroups(layout.getNumGroups(columns)),
        codes(getData(weight.codes)), shifts(getData(weight.shifts)) {
    std::ranges::transform(weight.planes, planes.begin(), getData);
    for (int64_t code = 0; code < kStepCodes; ++code)
      places[code] = layout.getPlace(code / kStepColumns, code % kStepColumns);
  }

  /// Writes a group of the panel that starts at `firstRow` to zeroed `bytes`.
  void writeGroup(int64_t firstRow, int64_t group, uint8_t *bytes) const {
    if (places[3] == 3)
      write<4>(firstRow, group, bytes);
    else if (places[1] == 1)
      write<2>(firstRow, group, bytes);
    else
      write<1>(firstRow, group, bytes);
  }

private:
  template <int64_t Run>
  void write(int64_t firstRow, int64_t group, uint8_t *bytes) const;

  PackedLayout layout;
  int64_t rows, columns, numGroups;
  const uint8_t *codes, *shifts;
  std::array<const uint8_t *, kPlanes.size()> planes{};
  Step places{};
};

} // namespace

template <int64_t Run>
void PanelWriter::write(int64_t firstRow, int64_t group, uint8_t *bytes) const {
  int64_t lanes = std::min(kPanelRows, rows - firstRow);
  auto getPosition = [&](int64_t lane) {
    return (firstRow + lane) * numGroups + group;
  };
  for (Plane plane : kPlanes)
    if (int64_t size = getBytes(layout.planes[plane]))
      for (int64_t lane = 0; lane < lanes; ++lane)
        std::memcpy(bytes + layout.getPlaneStart(plane) + lane * size,
                    planes[plane] + getPosition(lane) * size, size);

  // A group's blocks follow each other, and so do their steps.
  bytes += layout.getCodesStart();
  int64_t width = layout.getGroupColumns(columns);
  int64_t end = std::min(columns, (group + 1) * width);
  for (int64_t first = group * width; first < end; first += kStepColumns) {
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

at::Tensor pack(const MeasuredWeight &weight) {
  const PackedLayout &layout = weight.layout;
  int64_t columns = weight.codes.size(1);
  int64_t numPanels = ceilDiv(weight.codes.size(0), kPanelRows);
  int64_t panelsStart = layout.getPanelsStart(columns),
          panelBytes = layout.getPanelBytes(columns);
  at::Tensor packed = allocateWeight(panelsStart + numPanels * panelBytes);
  auto *bytes = packed.mutable_data_ptr<uint8_t>();

  std::memset(bytes, 0, panelsStart);
  for (const auto &[vector, start] :
       {std::pair(weight.table, int64_t{0}),
        {weight.order, layout.getOrderStart()},
        {weight.factors, layout.getFactorsStart(columns)}})
    if (vector.defined())
      std::memcpy(bytes + start, getData(vector), vector.nbytes());

  PanelWriter writer(weight);
  parallelFor(numPanels, /*grain=*/4, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) {
      uint8_t *start = bytes + panelsStart + panel * panelBytes;
      std::memset(start, 0, panelBytes);
      for (int64_t group = 0; group < layout.getNumGroups(columns); ++group)
        writer.writeGroup(panel * kPanelRows, group,
                          start + group * layout.getGroupBytes(columns));
    }
  });
  return packed;
}

} // namespace husk::runtime
