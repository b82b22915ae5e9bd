// The operand through which an instruction reaches memory.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_SIMULATOR_ADDRESS_H
#define HUSK_LIB_SIMULATOR_ADDRESS_H

#include "Decoder.h"

namespace husk::simulator {

class Address {
public:
  using Use = GlobalMemory::Use;

  /// Operand `position`, for accesses of `size` bytes. Takes the first modifier
  /// that names a space.
  Address(Decoder &decoder, size_t position, size_t size);

  /// Its space and its place there, which must be aligned.
  std::pair<Space, Bits> resolve(Thread &thread) const;
  /// Checks and counts an access.
  std::byte *access(Thread &thread, Use use) const;

private:
  Space space = Space::Generic;
  Register base;
  int64_t offset;
  size_t size;
};

} // namespace husk::simulator

#endif // HUSK_LIB_SIMULATOR_ADDRESS_H
