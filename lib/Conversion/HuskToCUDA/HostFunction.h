// The callees that launch the kernels of quantized weights.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCUDA_HOSTFUNCTION_H
#define HUSK_LIB_CONVERSION_HUSKTOCUDA_HOSTFUNCTION_H

#include "Callee.h"
#include "Plan.h"

namespace husk::cuda {

/// One of the weights that an input is multiplied by. It may have no bias.
struct Factor {
  mlir::Value weight, bias;
};

class HostFunction : public Callee {
public:
  /// `arguments` are the types of the input, the weights and the rest.
  HostFunction(Target &target, mlir::Location location, const KernelSpec &spec,
               mlir::TypeRange arguments);

  /// Call one of these, once. For these the input is a matrix, or a list of
  /// indices, and after the weight comes any bias, or the ends of a routed
  /// product.
  mlir::FlatSymbolRefAttr lookUp();
  mlir::FlatSymbolRefAttr multiply(Tier tier);
  mlir::FlatSymbolRefAttr multiplySparse();
  mlir::FlatSymbolRefAttr decodeAndMultiply();
  mlir::FlatSymbolRefAttr multiplyTransposed(Tier tier);

  /// Gives the results of a group, for an input of any rank. `others` are the
  /// tensors of the epilogue.
  llvm::SmallVector<mlir::Value> multiplyAll(Tier tier,
                                             llvm::ArrayRef<Factor> factors,
                                             mlir::ValueRange others);

private:
  /// A matrix with a row for each of the input's.
  TensorValue allocate(int64_t width, mlir::Type element);
  void launch(const llvm::Twine &name, Generator *generate,
              const Launch &launch);
  TensorValue prepare(mlir::Type element);
  /// The weight's rows, in its first `width` stored columns.
  TensorValue decode(int64_t width);

  KernelSpec spec;
  /// The end of the names of kernels that depend on the layout.
  std::string suffix;
  TensorValue input;
  mlir::Value weight, rows;
  int64_t outputs, columns, tiles;
};

} // namespace husk::cuda

#endif // HUSK_LIB_CONVERSION_HUSKTOCUDA_HOSTFUNCTION_H
