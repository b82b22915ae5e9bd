// The schedules that were measured to be fastest on a GPU.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_TUNING_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_TUNING_H

#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/Error.h"

#include <limits>
#include <map>

namespace husk::cuda {

inline constexpr int64_t kAnyRows = std::numeric_limits<int64_t>::max();

/// How to multiply an input of up to `maxRows` rows.
struct Tier {
  int64_t maxRows = kAnyRows;
  /// 0 to decode the weight, and leave the product to cuBLAS.
  int64_t tileRows = 0;
  /// The tiles that a block has in shared memory, and the parts of K.
  int64_t stages = 0, splits = 1;
};

/// A table of tiers for 16-bit activations. docs/cuda.md has its format.
class Tuning {
public:
  /// The table that comes with the compiler. It may be empty.
  static llvm::Expected<Tuning> getBuiltIn(int capability);
  static llvm::Expected<Tuning> read(llvm::StringRef path);

  /// In ascending order, and empty for a weight that is not listed.
  llvm::ArrayRef<Tier> find(llvm::StringRef codes, int64_t outputs,
                            int64_t inputs) const;

private:
  static llvm::Expected<Tuning> parse(llvm::StringRef text);

  std::map<std::tuple<std::string, int64_t, int64_t>, std::vector<Tier>> tiers;
};

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_TUNING_H
