// Writes a weight in the byte order of husk/Support/FragmentLayout.h.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Packing.h"
#include "Parallel.h"
#include "husk/Support/FragmentLayout.h"

#include <ATen/ops/zeros.h>

#include <cstring>

namespace husk::runtime {
namespace {

class StripWriter {
public:
  using Layout = FragmentLayout;
  explicit StripWriter(const MeasuredWeight &weight);

  /// Each writes to zeroed `bytes`.
  void writeHeader(uint8_t *bytes) const;
  void writeStrip(int64_t strip, uint8_t *bytes) const;

  const MeasuredWeight &weight;
  Layout layout;
  int64_t rows, columns, numGroups, numTiles;

private:
  void writePlanes(int64_t row, int64_t group, uint8_t *planes) const;
  void writeRow(int64_t row, uint8_t *tiles) const;

  struct Slice {
    int64_t lowerBits, mask;
    /// For each row and column of a tile, where in the tile its bits start.
    std::vector<uint32_t> places;
  };
  std::vector<Slice> slices;
};

} // namespace

StripWriter::StripWriter(const MeasuredWeight &weight)
    : weight(weight), layout{weight.layout}, rows(weight.codes.size(0)),
      columns(weight.codes.size(1)), numGroups(layout.getNumGroups(columns)),
      numTiles(layout.getNumTiles(columns)) {
  constexpr int64_t kVectorBits = 8 * Layout::kVectorBytes;
  constexpr int64_t kLaneCodes = Layout::kSteps * Layout::kStepValues;
  for (int64_t width : Layout::kSliceBits) {
    if (!(layout.bits & width))
      continue;
    std::vector<uint32_t> places(Layout::kLanes * kLaneCodes);
    for (int64_t code = 0; code < std::ssize(places); ++code) {
      int64_t lane = code / kLaneCodes, value = code % Layout::kStepValues;
      int64_t step = code % kLaneCodes / Layout::kStepValues;
      int64_t row = lane / 4 * 4 + Layout::getRow(step, value);
      int64_t column = lane % 4 * 2 + Layout::getColumn(step, value);
      int64_t bit = layout.getBit(width, step, value);
      places[row * Layout::kTileColumns + column] =
          8 * layout.getSliceOffset(width) +
          (bit / kVectorBits * Layout::kLanes + lane) * kVectorBits +
          bit % kVectorBits;
    }
    slices.push_back(
        {layout.getLowerBits(width), (1 << width) - 1, std::move(places)});
  }
}

void StripWriter::writeHeader(uint8_t *bytes) const {
  if (weight.table.defined())
    std::memcpy(bytes, getData(weight.table), layout.getTableBytes());
  uint8_t *sources = bytes + layout.getTableBytes();
  uint8_t *factors = sources + numTiles * layout.getSourceBytes();
  std::memset(sources, -1, factors - sources);
  for (int32_t column = 0; column < columns; ++column) {
    int64_t from = 4 * int64_t{column}, to = 4 * layout.getStoredColumn(column);
    if (layout.hasOrder)
      std::memcpy(sources + to, getData(weight.order) + from, 4);
    else if (layout.hasSources())
      std::memcpy(sources + to, &column, 4);
    if (layout.hasFactors)
      std::memcpy(factors + to, getData(weight.factors) + from, 4);
  }
}

void StripWriter::writePlanes(int64_t row, int64_t group,
                              uint8_t *planes) const {
  for (Plane plane : kPlanes)
    if (int64_t size = getBytes(layout.planes[plane]))
      std::memcpy(planes + layout.getPlaneOffset(plane) +
                      row % Layout::kStripRows * size,
                  getData(weight.planes[plane]) +
                      (row * numGroups + group) * size,
                  size);
}

/// Goes a span at a time. A span lies within one group and within one tile.
void StripWriter::writeRow(int64_t row, uint8_t *tiles) const {
  int64_t span = layout.getSpan(), width = layout.getGroupColumns(columns);
  const uint8_t *codes = getData(weight.codes) + row * columns;
  const uint8_t *shifts = getData(weight.shifts) + row * numGroups;
  for (int64_t first = 0, count = 0; first < columns; first += count) {
    int64_t group = first / width, stored = layout.getStoredColumn(first);
    count = std::min({span, width - first % width, columns - first});
    uint8_t *tile =
        tiles + stored / Layout::kTileColumns * layout.getTileBytes();
    stored %= Layout::kTileColumns;
    if (layout.group)
      writePlanes(row, group, tile + stored / span * layout.getPlanesBytes());
    for (const Slice &slice : slices) {
      const uint32_t *place =
          &slice.places[row % Layout::kStripRows * Layout::kTileColumns +
                        stored];
      for (int64_t column = first; column < first + count; ++column, ++place) {
        uint8_t code = codes[column] - shifts[group];
        tile[*place / 8] |= (code >> slice.lowerBits & slice.mask)
                            << *place % 8;
      }
    }
  }
}

void StripWriter::writeStrip(int64_t strip, uint8_t *bytes) const {
  int64_t first = strip * Layout::kStripRows;
  for (int64_t row = first; row < std::min(rows, first + Layout::kStripRows);
       ++row) {
    if (!layout.group)
      writePlanes(row, 0, bytes);
    writeRow(row, bytes + layout.getTilesOffset());
  }
}

at::Tensor packFragments(const MeasuredWeight &weight) {
  StripWriter writer(weight);
  const FragmentLayout &layout = writer.layout;
  int64_t numStrips = ceilDiv(writer.rows, FragmentLayout::kStripRows);
  int64_t headerBytes =
      layout.getTableBytes() +
      writer.numTiles * (layout.getSourceBytes() + layout.getFactorBytes());
  int64_t stripBytes = layout.getStripBytes(writer.numTiles);
  at::Tensor packed =
      at::zeros({headerBytes + numStrips * stripBytes}, at::kByte);
  auto *bytes = packed.mutable_data_ptr<uint8_t>();
  writer.writeHeader(bytes);
  parallelFor(numStrips, /*grain=*/2, [&](int64_t begin, int64_t end) {
    for (int64_t strip = begin; strip < end; ++strip)
      writer.writeStrip(strip, bytes + headerBytes + strip * stripBytes);
  });
  return packed;
}

} // namespace husk::runtime
