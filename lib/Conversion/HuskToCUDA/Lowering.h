// Replaces the fused ops on a GPU by checked calls of kernels.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_LOWERING_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_LOWERING_H

#include "Callee.h"
#include "Plan.h"
#include "mlir/IR/IRMapping.h"

namespace husk::cuda {

class Lowering {
public:
  Lowering(mlir::ModuleOp module, Target &target, const Tuning &tuning,
           bool isFrozen)
      : module(module), target(target), tuning(tuning), isFrozen(isFrozen) {}

  void lower(WeightUse use);
  void lower(DecodeOp op);
  void lower(GroupOp group);

private:
  /// The callees of a group, and the limits of their rows.
  struct Callees {
    llvm::SmallVector<mlir::Attribute> functions;
    llvm::SmallVector<int64_t> limits;
    mlir::StringAttr kernel;
    /// Whether more rows than the last limit may come.
    bool isOpen = false;
  };

  mlir::FlatSymbolRefAttr getUnfused(PackOp pack, mlir::Type bias);
  llvm::SmallVector<Tier> findTiers(WeightUse use, const KernelSpec &spec,
                                    mlir::Value rows) const;
  mlir::FlatSymbolRefAttr guardWarpgroups(WeightUse use, const KernelSpec &spec,
                                          mlir::TypeRange types, Tier tier,
                                          mlir::FlatSymbolRefAttr callee,
                                          mlir::StringAttr kernel);
  Callees launchProducts(GroupOp group, mlir::ValueRange operands);
  Callees launchGroup(GroupOp group, mlir::ValueRange operands);
  void lowerRouted(WeightUse use);
  void lowerEach(GroupOp group);

  mlir::ModuleOp module;
  Target &target;
  const Tuning &tuning;
  bool isFrozen;
  mlir::SymbolTableCollection symbols;
  /// By the text of a group. Every layer of a model has the same few.
  llvm::StringMap<Callees> known;
};

/// The callees of a use of a weight take a matrix, or a list of indices.
struct FlatUse {
  /// `width` is that of the input, or 0 for indices.
  FlatUse(TorchBuilder &b, WeightUse use, int64_t width);

  /// The type that the callees give.
  TensorType getResultType() const;
  /// Replaces the op by what they have given.
  void replace(TorchBuilder &b, mlir::Value result);

  WeightUse use;
  llvm::SmallVector<mlir::Value> sizes;
  mlir::Value rows;
  TensorValue input;
  /// As the callees take the input.
  TensorType type;
};

// These launch the kernel for a group, and map its results in `values`, which
// has the callee's argument for each of its operands.
void launchRows(Callee &callee, GroupOp group, mlir::IRMapping &values);
void launchAttention(Callee &callee, AttentionOp op, mlir::IRMapping &values);

// These replace an op by PyTorch's operators.
void expand(MapOp op);
void expand(PutRowsOp op);
void expand(AttentionOp op);

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_LOWERING_H
