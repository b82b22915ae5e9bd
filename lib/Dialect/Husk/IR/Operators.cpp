// The table of PyTorch's operators.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/IR/Operators.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/StringMap.h"

using namespace husk;

const Operator &Operator::find(llvm::StringRef schema) {
  struct Rows {
    void add(const Operator &row) {
      bySchema[row.schema] = &row;
      if (row.has(AnyOverload))
        byName[row.getName()] = &row;
    }
    llvm::StringMap<const Operator *> bySchema, byName;
  };
  static const Rows rows = [] {
    Rows all;
#define ATEN(Name, ...) all.add(aten::Name);
#include "husk/Dialect/Husk/IR/Operators.def"
    return all;
  }();
  static constexpr Operator kUnknown;
  const Operator *row = rows.bySchema.lookup(schema);
  row = row ? row : rows.byName.lookup(schema.split('.').first);
  return row ? *row : kUnknown;
}

bool husk::mayRefuseValues(llvm::StringRef name) {
  // By parts of names, so that whole families count, and those yet to come.
  return llvm::any_of(
      std::array{"index", "embedding", "gather", "scatter", "take", "put",
                 "loss", "entropy", "unpool", "bincount", "histc",
                 "repeat_interleave", "linalg", "cholesky"},
      [&](llvm::StringRef part) { return name.contains(part); });
}
