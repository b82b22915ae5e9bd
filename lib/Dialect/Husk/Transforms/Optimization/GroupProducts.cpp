// Groups the products of one input, and the map that follows them.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Groups.h"
#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Support/FragmentLayout.h"
#include "husk/Support/Launches.h"

using namespace mlir;
using namespace husk;

using Products = SmallVector<DequantMatmulOp>;

static LayoutAttr getLayout(DequantMatmulOp product) {
  auto pack = product.getWeight().getDefiningOp<PackOp>();
  return pack && !pack.getSparse() ? pack.getLayoutAttr() : LayoutAttr();
}

/// With more rows a launch costs little beside the work.
static bool mayBeGrouped(DequantMatmulOp product) {
  husk::TensorType type = product.getType();
  int64_t rows = 1;
  for (int64_t size : type.getShape().drop_back())
    rows *= std::max<int64_t>(size, 1);
  return isGPU(type.getDevice()) && getLayout(product) &&
         !product.getTransposed() && type.getElementType().isFloat() &&
         rows <= launches::kMaxGroupedRows &&
         getWidth(type) <= launches::kMaxGroupedOutputs;
}

/// Whether `later` could run with `first`. They must read the input as it is.
static bool mayJoin(DequantMatmulOp first, DequantMatmulOp later) {
  Operation *bias = later.getBias() ? later.getBias().getDefiningOp() : nullptr;
  husk::TensorType input = first.getInput().getType();
  return getLayout(first) == getLayout(later) &&
         FragmentLayout{getLayout(first).getValue()}.takesInputAsItIs(
             getWidth(input),
             input.getElementType().getIntOrFloatBitWidth() / 8) &&
         (!bias || comesBefore(bias, first)) && !isWrittenBetween(first, later);
}

/// The map that is the only use of all `products`, if their kernel can do its
/// work: each other input has their rows, or one row.
static MapOp findEpilogue(const Products &products) {
  DequantMatmulOp first = products.front();
  auto map =
      first->use_empty() ? MapOp() : dyn_cast<MapOp>(*first->user_begin());
  ArrayRef<int64_t> shape = first.getType().getShape();
  if (!map || !map.isElementwise() || !map.getType().isContiguous() ||
      map.getType().getShape() != shape || isWrittenBetween(first, map))
    return {};
  for (DequantMatmulOp product : products)
    if (product->use_empty() || product.getType() != first.getType() ||
        llvm::any_of(product->getUsers(),
                     [&](Operation *user) { return user != map; }))
      return {};
  for (auto [number, input] : llvm::enumerate(map.getInputs())) {
    husk::TensorType view = map.getView(number);
    ArrayRef<int64_t> leading = view.getShape().drop_back(view.getRank() > 0);
    bool isProduct =
        llvm::is_contained(products, input.getDefiningOp<DequantMatmulOp>());
    bool fits = isProduct
                    ? view == input.getType()
                    : view.isContiguous() &&
                          (leading == shape.drop_back() ||
                           llvm::count(leading, 1) == std::ssize(leading));
    if (!fits)
      return {};
  }
  return map;
}

size_t husk::groupProducts(Block &block) {
  constexpr size_t kMaxProducts = 4;
  SmallVector<Products> all;
  DenseMap<Value, SmallVector<size_t>> byInput;
  for (DequantMatmulOp product :
       llvm::make_filter_range(block.getOps<DequantMatmulOp>(), mayBeGrouped)) {
    SmallVector<size_t> &siblings = byInput[product.getInput()];
    const size_t *found = llvm::find_if(siblings, [&](size_t number) {
      return all[number].size() < kMaxProducts &&
             mayJoin(all[number].front(), product);
    });
    if (found != siblings.end()) {
      all[*found].push_back(product);
    } else {
      siblings.push_back(all.size());
      all.push_back({product});
    }
  }

  size_t saved = 0;
  for (Products &products : all) {
    SmallVector<Operation *> ops(products.begin(), products.end());
    if (MapOp epilogue = findEpilogue(products)) {
      ops.push_back(epilogue);
    } else {
      for (auto [earlier, later] :
           llvm::zip(products, llvm::drop_begin(products))) {
        if (Operation *pack = later.getWeight().getDefiningOp();
            !comesBefore(pack, ops.front()))
          pack->moveBefore(ops.front());
        later->moveAfter(earlier);
      }
    }
    if (ops.size() > 1)
      GroupOp::enclose(ops);
    saved += ops.size() - 1;
  }
  return saved;
}
