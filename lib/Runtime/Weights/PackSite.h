// Turns the tensors of a weight into its packed copy.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_RUNTIME_WEIGHTS_PACKSITE_H
#define HUSK_LIB_RUNTIME_WEIGHTS_PACKSITE_H

#include "Machine/Function.h"
#include "Weights/WeightCache.h"
#include "husk/Support/PackedLayout.h"

namespace husk::runtime {

/// A `husk.pack`.
struct PackSite {
  /// Its function has `numRegisters`.
  PackSite(const schema::PackSiteT &own, size_t numRegisters, Library &library);

  /// A weight for a GPU is computed, measured and packed there.
  PackedWeight evaluate(c10::ArrayRef<at::Tensor> tensors) const;

  int64_t index = 0, rows = 0, columns = 0;
  const Function *recipe = nullptr;
  int64_t recipeId = 0;
  /// For each result after the codes: the plane that it is a term of, or
  /// `Term::Whole`, and which term it is.
  std::vector<std::pair<Term, Term>> terms;
  bool isSparse = false;
  /// Where the kernel runs.
  c10::Device device = c10::kCPU;
  /// What the program was compiled for.
  Measurement expected;
  Registers sources;
  uint32_t result = 0;
};

/// Keeps the memory of `weight` from being used again, once it is dropped,
/// until the current stream has done what it has been given by then.
void shareWithCurrentStream(const PackedWeight &weight);

} // namespace husk::runtime

#endif // HUSK_LIB_RUNTIME_WEIGHTS_PACKSITE_H
