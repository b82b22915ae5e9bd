// The CRC-32s of a program's tensors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Files/Checksums.h"
#include "Devices/Parallel.h"
#include "Files/Disk.h"

#include <zlib.h>

namespace husk::runtime {

/// What a thread takes at a time.
static constexpr size_t kPiece = 2 << 20;

static uint32_t computeChecksum(std::string_view bytes) {
  return crc32_z(0, reinterpret_cast<const Bytef *>(bytes.data()),
                 bytes.size());
}

uint32_t computeChecksum(const at::Tensor &tensor) {
  return computeChecksum(getBytes(getValues(tensor)));
}

Checksums computeChecksums(const NamedTensors &tensors) {
  struct Piece {
    std::string_view bytes;
    uint32_t *whole;
    uint32_t own;
  };
  Checksums checksums;
  std::vector<Piece> pieces;
  for (const auto &[name, tensor] : tensors) {
    uint32_t &whole = checksums[name];
    // Only one copy is alive at a time.
    if (at::Tensor values = getValues(tensor); !values.is_same(tensor))
      whole = computeChecksum(values);
    else
      for (size_t begin = 0; begin < tensor.nbytes(); begin += kPiece)
        pieces.push_back({getBytes(tensor).substr(begin, kPiece), &whole, 0});
  }
  parallelFor(std::ssize(pieces), 1, [&](int64_t first, int64_t last) {
    for (int64_t number = first; number < last; ++number)
      pieces[number].own = computeChecksum(pieces[number].bytes);
  });
  for (const auto &[bytes, whole, own] : pieces)
    *whole = crc32_combine(*whole, own, std::ssize(bytes));
  return checksums;
}

} // namespace husk::runtime
