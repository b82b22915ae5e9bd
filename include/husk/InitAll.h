// Registers what Husk's tools have in common.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_INITALL_H
#define HUSK_INITALL_H

namespace mlir {
class DialectRegistry;
} // namespace mlir

namespace husk {

/// The husk dialect, and the upstream ones that its stages contain.
void registerDialects(mlir::DialectRegistry &registry);

/// Husk's own passes and pipelines.
void registerPasses();

} // namespace husk

#endif // HUSK_INITALL_H
