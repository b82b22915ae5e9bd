// Gives the generator of maps the CPU's vectors, a row at a time.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/MapGenerator.h"
#include "Kernels.h"
#include "Math.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/StringSaver.h"

using namespace mlir;
using namespace husk;

// The result comes after the inputs, as one more tensor.
static std::string nameSize(int64_t dim) {
  return llvm::formatv("size{0}", dim);
}
static std::string nameBuffer(size_t tensor) {
  return llvm::formatv("tensor{0}", tensor);
}
static std::string nameStride(size_t tensor, int64_t dim) {
  return llvm::formatv("tensor{0}_stride{1}", tensor, dim);
}

namespace {

class VectorTarget final : public MapTarget {
public:
  VectorTarget(KernelBuilder &b, MapOp op, Expr row, int64_t lanes);

  int64_t getLanes() const override { return lanes; }
  Piece getFirstElement() override { return {0, b.index(0), 1}; }
  Exprs forPieces(int64_t first, int64_t end, Exprs carried,
                  Visitor visit) override;
  Expr load(unsigned input, Piece piece) override {
    return b.load(b.argument(nameBuffer(input)),
                  starts[input] + piece.step + piece.first, piece.lanes);
  }
  void store(Expr values, Piece piece) override {
    b.store(values, b.argument(nameBuffer(starts.size() - 1)),
            starts.back() + piece.step + piece.first);
  }
  Expr reduceLanes(Reduction kind, Expr floats) override {
    return b.splat(kind == Reduction::Sum ? sumLanes(b, floats)
                                          : findGreatestLane(floats),
                   1);
  }
  Expr widen(Expr stored, Type type) override { return b.widen(stored, type); }
  Expr narrow(Expr floats, Type type) override {
    return b.narrow(floats, type);
  }

private:
  KernelBuilder &b;
  int64_t lanes;
  /// Where the row starts in each tensor.
  Exprs starts;
};

} // namespace

VectorTarget::VectorTarget(KernelBuilder &b, MapOp op, Expr row, int64_t lanes)
    : b(b), lanes(lanes), starts(op.getNumOperands() + 1, b.index(0)) {
  ArrayRef<int64_t> leading = op.getType().getShape().drop_back();
  for (int64_t dim : llvm::reverse(llvm::seq(std::ssize(leading)))) {
    if (leading[dim] == 1)
      continue;
    Expr size = b.argument(nameSize(dim)), outer = row / size;
    Expr index = std::exchange(row, outer) - outer * size;
    for (auto [tensor, start] : llvm::enumerate(starts))
      start = start + index * b.argument(nameStride(tensor, dim));
  }
}

Exprs VectorTarget::forPieces(int64_t first, int64_t end, Exprs carried,
                              Visitor visit) {
  int64_t whole = (end - first) / lanes * lanes;
  if (whole)
    carried = b.loop(b.index(0), b.index(whole), lanes, carried,
                     [&](Expr step, Exprs values) {
                       return visit({first, step, lanes}, std::move(values));
                     });
  if (int64_t rest = end - first - whole)
    carried = visit({first + whole, b.index(0), rest}, carried);
  return carried;
}

void husk::generateMapKernel(ModuleOp module, StringRef name, MapOp op,
                             const VectorUnit &unit) {
  llvm::BumpPtrAllocator memory;
  llvm::StringSaver names(memory);
  auto dims = llvm::seq(op.getType().getRank() - 1);
  SmallVector<StringRef> scalars;
  for (int64_t dim : dims)
    scalars.push_back(names.save(nameSize(dim)));
  SmallVector<KernelBuilder::Buffer> buffers;
  for (unsigned tensor : llvm::seq(op.getNumOperands() + 1)) {
    for (int64_t dim : dims)
      scalars.push_back(names.save(nameStride(tensor, dim)));
    husk::TensorType type =
        tensor < op.getNumOperands() ? op.getView(tensor) : op.getType();
    buffers.push_back({names.save(nameBuffer(tensor)),
                       KernelBuilder::getStorageType(type.getElementType())});
  }
  KernelBuilder b(module, name, unit, scalars, buffers);
  b.loop(b.argument("first"), b.argument("end"), 1, [&](Expr row) {
    VectorTarget target(b, op, row, unit.lanes);
    generateMapRow(b, op, target);
  });
}
