// What each tensor of a desugared function is computed from.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_DIALECT_HUSK_ANALYSIS_PROVENANCE_H
#define HUSK_DIALECT_HUSK_ANALYSIS_PROVENANCE_H

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace husk {

/// A summary of everything that flows into a value.
struct Origin {
  /// The largest argument that could hold codes, and its size.
  mlir::BlockArgument codes;
  int64_t codeBits = 0;
  /// About how many of those bits are left in the value. This tells codes from
  /// scales where one tensor holds both.
  int64_t information = 0;
  /// Some argument is a float.
  bool usesFloats = false;
  /// Some argument is not `husk.state`.
  bool usesCallArgument = false;
  /// Something that no weight given in a call is made from: a matrix product,
  /// or 64-bit indices.
  bool usesActivation = false;
  /// Some argument is a `husk.tangent`.
  bool usesTangent = false;
  /// A symbolic size, a random number, an op that is not `husk.op`, or what a
  /// backward pass is given anew each time.
  bool varies = false;

  /// Whether this is the origin of a quantized weight. One that is an argument
  /// of the call counts only if `allowArgument`.
  bool isQuantizedWeight(bool allowArgument) const {
    return codes && !varies &&
           (!usesCallArgument || (allowArgument && !usesActivation));
  }

  void join(const Origin &other);
};

class Provenance {
public:
  Provenance(mlir::func::FuncOp function, const Aliasing &aliasing);

  /// Includes what is written into the storage of `value`, at any time.
  Origin get(mlir::Value value) const;

  const Aliasing &getAliasing() const { return aliasing; }

private:
  const Aliasing &aliasing;
  llvm::DenseMap<mlir::Value, Origin> computed, written;
};

} // namespace husk

#endif // HUSK_DIALECT_HUSK_ANALYSIS_PROVENANCE_H
