// The kernel for a group of maps and of writes of rows.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_MAPKERNEL_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_MAPKERNEL_H

#include "DeviceBuilder.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"

namespace husk::cuda {

/// How a stage sees one of the kernel's contiguous tensors.
struct Access {
  size_t buffer;
  TensorType view;
  /// With an offset the view's strides hold. Otherwise the buffer is the view,
  /// with its dimensions in this order.
  int64_t offset = -1;
  llvm::SmallVector<int64_t> order = {};
};

/// A map, or else a `husk.put_rows` from its one input.
struct Stage {
  MapOp map;
  llvm::SmallVector<Access> inputs;
  Access output;
  /// For a write of rows.
  int64_t dim = 0;
  size_t indices = 0;

  /// The tensor whose rows it goes over.
  const Access &getDomain() const { return map ? output : inputs.front(); }
};

/// Stages with the same rows. A team of threads takes a row through all of
/// them.
struct Strand {
  llvm::SmallVector<Stage, 1> stages;
  /// A power of two up to a warp, or a number of whole blocks.
  int64_t team = 0;
};

struct RowsSpec {
  llvm::SmallVector<TensorType> buffers;
  llvm::SmallVector<Strand, 1> strands;
  int capability;
};

int64_t planTeam(llvm::ArrayRef<Stage> stages);

/// `(each dynamic size of each buffer; the buffers)`, on a grid of blocks of
/// teams by strands.
void generateMapKernel(mlir::gpu::GPUModuleOp module, llvm::StringRef name,
                       const RowsSpec &spec);

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_MAPKERNEL_H
