// Gives the generator of a weight's elements the CPU's vectors.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCPU_ELEMENTREADER_H
#define HUSK_LIB_CONVERSION_HUSKTOCPU_ELEMENTREADER_H

#include "Common/ElementGenerator.h"
#include "Routing.h"

namespace husk {

/// All that the kernels of a `husk.decode` are specialized on.
struct DecodingSpec {
  /// Tries the sweeps that suit `op`, and takes the one with the least work.
  static DecodingSpec choose(DecodeOp op, const VectorUnit &unit);

  mlir::Type getActivation() const {
    return DecodeOp(op).getType().getElementType();
  }
  int64_t getSize(unsigned axis) const { return DecodeOp(op).getSize(axis); }

  DecodeOp op;
  VectorUnit unit;
  Sweep sweep;
};

/// Builds a kernel whose buffers are `inputs`, the op's tensors, "output" and
/// "fault". The last is an i64, which the kernel sets if a position is out of
/// range.
class ElementReader final : public ElementTarget {
public:
  ElementReader(mlir::ModuleOp module, llvm::StringRef name,
                const DecodingSpec &spec,
                llvm::ArrayRef<llvm::StringRef> scalars,
                llvm::ArrayRef<KernelBuilder::Buffer> inputs);

  /// As `generateChunk`, for values of `index`.
  Exprs readChunk(Expr first, Expr other);
  /// From here on, rows are those of the matrix of `group`.
  void enter(const RowGroup &group) { matrix = group.matrix; }

  Expr load(unsigned tensor, mlir::Type element, Expr start, int64_t count,
            int64_t) override;
  Expr gather(unsigned tensor, mlir::Type element, Expr start, Expr offsets,
              int64_t end) override;
  Expr widen(Expr stored, mlir::Type type) override {
    return b.widen(stored, type);
  }
  Expr narrow(Expr floats, mlir::Type type) override {
    return b.narrow(floats, type);
  }
  void refuseIf(Expr truths) override;

private:
  Expr view(unsigned tensor, mlir::Type element);
  Expr lookUp(Expr table, Expr positions);

  const DecodingSpec &spec;
  Expr matrix;
  llvm::SmallVector<std::string> names;
  /// The tensors that the current chunk has asked for.
  llvm::SmallDenseSet<unsigned> prefetched;

public:
  KernelBuilder b;
};

// These add the kernels of a `husk.decode`, whose weight is N by K.

/// `(first row, end row, input, floats)`. A row of `floats` is whole chunks,
/// each in the order of the sweep if that is along the inputs.
void generateSweptInputKernel(mlir::ModuleOp module, llvm::StringRef name,
                              const DecodingSpec &spec);

/// `(first task, end task, M, floats, ...)` for few rows, each of which decodes
/// the weight anew. A task is an output, or a chunk of them.
void generateDecodingRowKernel(mlir::ModuleOp module, llvm::StringRef name,
                               const DecodingSpec &spec);

/// `(first task, end task, M, tiles, ...)`, with tasks as for a transposed
/// product.
void generateDecodingTileKernel(mlir::ModuleOp module, llvm::StringRef name,
                                const DecodingSpec &spec);

/// `(first index, end index, indices, ...)`, which writes rows of the weight.
void generateDecodingLookupKernel(mlir::ModuleOp module, llvm::StringRef name,
                                  const DecodingSpec &spec);

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOCPU_ELEMENTREADER_H
