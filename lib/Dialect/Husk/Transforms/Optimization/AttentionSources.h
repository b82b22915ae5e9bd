// Lets attention on the CPU read a cache and a mask as they are stored.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ATTENTIONSOURCES_H
#define HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ATTENTIONSOURCES_H

#include "husk/Dialect/Husk/Analysis/Aliasing.h"

namespace husk {

/// Takes into `op` the copies in front of it that its kernels need not make.
void readInPlace(AttentionOp op, const Aliasing &aliasing);

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_TRANSFORMS_ATTENTIONSOURCES_H
