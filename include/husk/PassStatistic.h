// Declares llvm::Statistic as the installed MLIR has it.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception
//
// Its fields depend on NDEBUG, and the library constructs those of a pass. Husk
// keeps its own assertions whether or not MLIR was built with them.

#ifndef HUSK_PASSSTATISTIC_H
#define HUSK_PASSSTATISTIC_H

#include "llvm/Config/abi-breaking.h"

#pragma push_macro("NDEBUG")
#undef NDEBUG
#if !LLVM_ENABLE_ABI_BREAKING_CHECKS
#define NDEBUG
#endif
#include "llvm/ADT/Statistic.h"
#pragma pop_macro("NDEBUG")

#if LLVM_ENABLE_STATS !=                                                       \
    (LLVM_ENABLE_ABI_BREAKING_CHECKS || LLVM_FORCE_ENABLE_STATS)
#error "Include the Passes.h of Husk before the Pass.h of MLIR"
#endif

#endif // HUSK_PASSSTATISTIC_H
