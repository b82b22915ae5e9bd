// The kernels for the CPU, and what they are specialized on.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#ifndef HUSK_LIB_CONVERSION_HUSKTOCPU_KERNELS_H
#define HUSK_LIB_CONVERSION_HUSKTOCPU_KERNELS_H

#include "Routing.h"
#include "husk/Conversion/Precision.h"
#include "husk/Dialect/Husk/IR/HuskOps.h"

namespace husk {

/// How far ahead of its reads a single row prefetches a weight, in bytes. A
/// core reads only as fast as it has bytes on their way.
inline constexpr int64_t kPrefetchDistance = 4096;

/// The form in which weights and activations meet. Its number is how many
/// columns share a 32-bit lane.
enum class Operand : uint8_t { Floats = 1, Words = 2, Bytes = 4 };

constexpr int64_t getColumnsPerLane(Operand operand) {
  return static_cast<int64_t>(operand);
}

/// All that a kernel is specialized on.
struct KernelSpec {
  PackedLayout layout;
  /// A float type, or i8 for a product that is exact in i32.
  mlir::Type activation;
  VectorUnit unit;
  Precision precision = Precision::Default;
  /// The function that is applied to the product.
  std::optional<Activation> then = std::nullopt;
  /// Whether it has the arguments that `forEachGroup` needs.
  bool isRouted = false;
  /// Whether the input is prepared for one weight alone, by its strengths.
  bool weighsInput = false;

  bool isIntegerProduct() const { return activation.isInteger(); }

  /// The fastest operand that is accurate enough: for a single row, which
  /// decodes as it goes, or for tiles of rows, which share decoded weights.
  Operand getOperand(bool isSingleRow) const {
    if (isIntegerProduct())
      return Operand::Words;
    if (precision == Precision::Exact)
      return Operand::Floats;
    if (layout.coding == Coding::Table)
      return unit.wordDot && !unit.byteLookup.empty() &&
                     (isSingleRow || !needsFineTable())
                 ? Operand::Words
                 : Operand::Floats;
    if (layout.coding != Coding::Integer)
      return Operand::Floats;
    // Two digits take as many multiplications as words, and twice the sums, but
    // half the decoding.
    if (layout.isNarrow() && unit.byteDot &&
        (isSingleRow || precision == Precision::Fast || !unit.wordDot))
      return Operand::Bytes;
    return unit.wordDot ? Operand::Words : Operand::Floats;
  }

  /// The vectors of `operand` that an activation is spread over. As bytes, it
  /// is signed digits in base 256.
  int64_t getDigits(Operand operand) const {
    return operand == Operand::Bytes && precision != Precision::Fast ? 2 : 1;
  }

  /// Whether a single row, at least, is multiplied as rounded integers.
  bool roundsInput() const {
    return !isIntegerProduct() &&
           getOperand(/*isSingleRow=*/true) != Operand::Floats;
  }

  /// What a single row of floats has been divided by. With it, the products of
  /// a block of E4M3 can be summed before they are scaled, and never overflow.
  double getHeadroom() const { return layout.coding == Coding::E4M3 ? 128 : 1; }

  bool hasOneDigit() const {
    Operand operand = getOperand(/*isSingleRow=*/true);
    return operand == Operand::Bytes && getDigits(operand) == 1;
  }

  /// Whether a table must be rounded to 16 bits, so that its products have to
  /// be summed as floats. Otherwise 12 bits do, and a block sums in an i32.
  bool needsFineTable() const {
    return layout.coding == Coding::Table && activation.isF32() &&
           precision != Precision::Fast;
  }

  /// A band is the panels that several rows are multiplied by at once. They
  /// fill at least two registers, so that each load of an activation serves two
  /// products.
  int64_t getBandRows() const {
    return std::max<int64_t>(PackedLayout::kPanelRows, 2 * unit.lanes);
  }

  /// The most rows of the input that are multiplied at once: a power of two
  /// whose sums take half of the registers.
  int64_t getTileRows() const {
    return unit.registers / 2 / (getBandRows() / unit.lanes);
  }
};

/// Adds the kernel `(first row, end row, M, K, input, weight, scratch)`. It
/// reads the weight only for its order, its factors and its strengths.
void generatePrepareKernel(mlir::ModuleOp module, llvm::StringRef name,
                           const KernelSpec &spec);

/// The bits that say what a product adds: a bias, and whether that has rows.
struct Epilogue {
  static constexpr int64_t kBias = 1, kResidual = 2;
};

/// Adds the kernel
/// `(first band, end band, M, N, K, epilogue, scratch, weight, input, bias,
/// output)`.
void generateMultiplyKernel(mlir::ModuleOp module, llvm::StringRef name,
                            const KernelSpec &spec);

/// How a transposed product is cut up. Its input is first copied into tiles:
/// for each panel of the weight, `tileRows` runs of floats, padded with zeros.
struct TransposedTiling {
  /// A task has this many stored columns of the weight, and tiles of the input.
  static constexpr int64_t kTaskColumns = 32, kTaskTiles = 32;

  /// Two registers of sums for each row leave enough for the operands.
  explicit TransposedTiling(const VectorUnit &unit)
      : tileRows(unit.registers * 3 / 8) {}

  int64_t tileRows;
};

/// Adds the kernel `(first tile, end tile, M, N, input, tiles)`.
void generateTileKernel(mlir::ModuleOp module, llvm::StringRef name,
                        const KernelSpec &spec);

/// Adds the kernel `(first task, end task, M, N, K, tiles, weight, output)`,
/// whose output is M by K.
void generateTransposedKernel(mlir::ModuleOp module, llvm::StringRef name,
                              const KernelSpec &spec);

/// Adds the kernel `(first index, end index, N, K, indices, weight, output)`,
/// which writes rows of the weight as `spec.activation`.
void generateRowsKernel(mlir::ModuleOp module, llvm::StringRef name,
                        const KernelSpec &spec);

/// Adds the kernel `(first output, end output, M, N, K, input, weight, output)`
/// for a sparse weight.
void generateSparseKernel(mlir::ModuleOp module, llvm::StringRef name,
                          const KernelSpec &spec);

/// Adds the kernel that `husk.map_launch` calls for `op`.
void generateMapKernel(mlir::ModuleOp module, llvm::StringRef name, MapOp op,
                       const VectorUnit &unit);

/// Whether `op` needs a kernel, or has one that is faster than PyTorch's.
bool hasAttentionKernel(AttentionOp op);
/// Replaces such an op by a launch, and adds its kernel to `kernels`.
void lowerAttention(AttentionOp op, mlir::ModuleOp kernels,
                    const VectorUnit &unit);

/// Replaces each of `ops` by launches, and adds their kernels to `kernels`.
void lowerDecodings(llvm::ArrayRef<DecodeOp> ops, mlir::ModuleOp kernels,
                    const VectorUnit &unit);

/// Copies `rows` rows of `input`, each of `width` elements, into the tiles that
/// `TransposedTiling` describes. Gives them, and the tasks for each of those
/// across the outputs. `ends` is null unless the product is routed.
std::pair<mlir::Value, mlir::Value>
launchTiling(mlir::ImplicitLocOpBuilder &b, mlir::ModuleOp kernels,
             const VectorUnit &unit, TensorValue input, mlir::Value ends,
             mlir::Value rows, int64_t width);

/// The kernel `name`, for which `generate` is called unless it exists.
mlir::SymbolRefAttr
getKernel(mlir::ModuleOp kernels, const llvm::Twine &name,
          llvm::function_ref<void(llvm::StringRef)> generate);

/// Replaces each of `maps` by a launch, and adds their kernels to `kernels`.
mlir::LogicalResult lowerMaps(llvm::ArrayRef<MapOp> maps,
                              mlir::ModuleOp kernels, const VectorUnit &unit);

} // namespace husk

#endif // HUSK_LIB_CONVERSION_HUSKTOCPU_KERNELS_H
