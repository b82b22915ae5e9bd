// Checks that the verifiers of several ops share.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_DIALECT_HUSK_IR_VERIFICATION_H
#define HUSK_LIB_DIALECT_HUSK_IR_VERIFICATION_H

#include "husk/Dialect/Husk/IR/HuskOps.h"

namespace husk {

/// The op of one of the `Kinds` that `reference` names. If there is none, emits
/// an error at `user` that calls it a `what`, and returns null.
template <typename... Kinds>
mlir::Operation *
lookupOrComplain(mlir::Operation *user, mlir::SymbolTableCollection &symbols,
                 mlir::Attribute reference, llvm::StringRef what) {
  auto name = llvm::dyn_cast<mlir::SymbolRefAttr>(reference);
  mlir::Operation *found =
      name ? symbols.lookupNearestSymbolFrom(user, name) : nullptr;
  if (llvm::isa_and_present<Kinds...>(found))
    return found;
  user->emitOpError() << "refers to " << reference << ", which is not " << what;
  return nullptr;
}

/// Checks that each key has one value and appears once.
inline mlir::LogicalResult verifyKeys(mlir::Operation *op, mlir::ArrayAttr keys,
                                      mlir::ArrayAttr values) {
  if (keys.size() != values.size())
    return op->emitOpError() << "has " << keys.size() << " keys but "
                             << values.size() << " values";
  llvm::SmallDenseSet<mlir::Attribute> seen;
  for (mlir::Attribute key : keys)
    if (!seen.insert(key).second)
      return op->emitOpError() << "has two entries for " << key;
  return mlir::success();
}

/// Checks that the runtime can find each of `views` within its input.
mlir::LogicalResult verifyViews(mlir::Operation *op, mlir::ValueRange inputs,
                                llvm::ArrayRef<int64_t> offsets,
                                mlir::ArrayAttr views);

/// Checks what a routed product takes besides its weight.
mlir::LogicalResult verifyRouting(mlir::Operation *op, TensorType input,
                                  TensorType ends);

} // namespace husk

#endif // HUSK_LIB_DIALECT_HUSK_IR_VERIFICATION_H
