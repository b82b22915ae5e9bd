// Turns products with quantized weights into husk.pack and husk.dequant_matmul.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Decoding.h"
#include "Product.h"
#include "RoutedProduct.h"
#include "RowLookup.h"
#include "UnknownUses.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/OutlinedFunctions.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"

namespace husk {
#define GEN_PASS_DEF_FUSEDEQUANTMATMULPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

namespace {

/// The makings of a `#husk.use`.
struct Report {
  Attribute toAttribute(func::FuncOp entry) const;

  Weight weight;
  FlatSymbolRefAttr source;
  Obstacle obstacle;
  Culprit culprit, undecoded = {};
  /// For the whole weight, if no layout tells.
  int64_t bits = 0;
};

/// Fuses the uses of quantized weights in one function.
class Fusion {
public:
  Fusion(ModuleOp module, func::FuncOp entry)
      : entry(entry), layouts(module->getAttrOfType<ArrayAttr>(kLayoutsAttr)),
        aliasing(entry.front()), provenance(entry, aliasing), outlined(module) {
  }

  void run();

  /// An entry of `husk.products` for each use.
  SmallVector<Report, 0> reports;
  unsigned numFused = 0;

private:
  DenseSet<Operation *> findDecoders(ArrayRef<TorchOp> ops) const;
  Recipe plan(Product &product);
  PackOp pack(const Weight &weight, Type element,
              function_ref<Recipe()> outline);
  template <typename Use>
  void decode(const Use &use, Type element);
  template <typename Use>
  void fuse(const Use &use, Type element);

  func::FuncOp entry;
  ArrayAttr layouts;
  Aliasing aliasing;
  Provenance provenance;
  OutlinedFunctions outlined;
  /// The ops that compute a weight.
  DenseSet<Operation *> inRecipes;
  /// The users of the weights that have been reported, and all that those
  /// depend on.
  DenseSet<Operation *> reported;
};

struct FuseDequantMatmulPass final
    : husk::impl::FuseDequantMatmulPassBase<FuseDequantMatmulPass> {
  void runOnOperation() override;
};

} // namespace

/// The recipe for `product`, which takes in what follows it.
Recipe Fusion::plan(Product &product) {
  Recipe recipe = Recipe::outline(product.weight, aliasing);
  if (recipe.obstacle)
    return recipe;
  // A second scale stays outside: the product of two packs wider than either.
  bool hasScale =
      llvm::is_contained(recipe.planes, StringRef(kPlaneNames[Scale]));
  product.absorbScaleAndBias(provenance, /*absorbScale=*/!hasScale);
  if (!hasScale && product.weight.scale)
    return Recipe::outline(product.weight, aliasing);
  return recipe;
}

/// "file:line" of the outermost call in `loc`, which is the model's own, or of
/// the innermost.
static std::string getSourceLine(Location loc, bool isOutermost) {
  while (auto call = dyn_cast<CallSiteLoc>(loc))
    loc = isOutermost ? call.getCaller() : call.getCallee();
  auto file = loc->findInstanceOf<FileLineColLoc>();
  if (!file)
    return {};
  return (file.getFilename().getValue() + ":" + Twine(file.getLine())).str();
}

Attribute Report::toAttribute(func::FuncOp entry) const {
  Builder builder(entry);
  auto getLine = [&](const Culprit &own, bool isOutermost = false) {
    return own.schema
               ? builder.getStringAttr(getSourceLine(own.location, isOutermost))
               : nullptr;
  };
  Culprit blamed = obstacle ? culprit : Culprit();
  int64_t rows = weight.getNumMatrices() * weight.rows;
  return builder.getAttr<UseAttr>(
      rows, weight.columns, weight.isLookup,
      getLine(Culprit::of(weight.user), /*isOutermost=*/true), source,
      obstacle ? builder.getAttr<ObstacleAttr>(obstacle) : nullptr,
      blamed.schema, getLine(blamed),
      bits ? builder.getF64FloatAttr(static_cast<double>(bits) /
                                     static_cast<double>(rows * weight.columns))
           : nullptr,
      /*kernel=*/nullptr, weight.user->hasAttr(kCorrectedAttr),
      weight.user->hasAttr(kRotatedAttr), undecoded.schema, getLine(undecoded));
}

/// Reports on `weight`, and gives its packed copy unless it must stay as it is.
/// `element` is the type of the input or of the indices.
PackOp Fusion::pack(const Weight &weight, Type element,
                    function_ref<Recipe()> outline) {
  TorchOp user = weight.user;
  reported.insert(user);
  reported.insert_range(Slice::of(weight, aliasing).ops);
  size_t index = reports.size();
  Attribute measured =
      layouts && index < layouts.size() ? layouts[index] : Attribute();
  Obstacle obstacle = weight.obstacle;
  Culprit culprit = Culprit::of(user);
  OpBuilder builder(entry.front().findAncestorOpInBlock(*user));
  PackOp pack;
  if (!obstacle) {
    Recipe recipe = outline();
    inRecipes.insert_range(recipe.ops);
    auto given = dyn_cast_if_present<ObstacleAttr>(measured);
    obstacle = given && !recipe.obstacle ? given.getValue() : recipe.obstacle;
    if (!recipe.obstacle && isMeasured(obstacle.cause))
      pack = PackOp::create(
          builder, user.getLoc(),
          builder.getType<PackedType>(weight.getNumMatrices() *
                                          weight.getPaddedRows(),
                                      weight.columns, weight.device),
          index, outlined.add(std::move(recipe.function)).getValue(),
          recipe.sources,
          builder.getStrArrayAttr(llvm::to_vector_of<StringRef>(recipe.planes)),
          dyn_cast_if_present<LayoutAttr>(measured), given,
          isGPU(weight.device) && !obstacle
              ? outlined.add(recipe.outlineUnfused(weight, element))
              : nullptr,
          weight.isSparse);
    if (Culprit found = recipe.blame(obstacle.term); found.schema)
      culprit = found;
  }

  unsigned codes = provenance.get(weight.value).codes.getArgNumber();
  reports.push_back(
      {weight, entry.getArgAttrOfType<FlatSymbolRefAttr>(codes, kSourceAttr),
       obstacle, culprit});
  // An entry is a column and a float.
  if (auto entries = user->getAttrOfType<IntegerAttr>(kSparseAttr))
    reports.back().bits = 64 * entries.getInt();
  numFused += !obstacle;
  return obstacle ? PackOp() : pack;
}

/// Decodes the weight that has just been reported in its kernel, if it has an
/// obstacle that only packing minds.
template <typename Use>
void Fusion::decode(const Use &use, Type element) {
  using enum Cause;
  Report &report = reports.back();
  const Weight &weight = use.weight;
  if (!llvm::is_contained(
          {TooManyValues, NotFinite, SmallGroups, Restless, NotFixed},
          report.obstacle.cause))
    return;
  Slice slice = Slice::of(weight, aliasing);
  Recipe recipe;
  recipe.sources = llvm::to_vector(slice.arguments);
  recipe.ops = slice.ops;
  Decoding decoding = Decoding::find(weight, recipe, aliasing);
  report.undecoded = decoding.culprit;
  if (!decoding.body)
    return;

  ++numFused;
  report.bits = 0;
  for (Value source : recipe.sources)
    if (Type type = cast<TensorValue>(source).getType().getElementType();
        type.isIntOrFloat())
      report.bits +=
          getNumElements(source) * std::max(8U, type.getIntOrFloatBitWidth());
  FlatSymbolRefAttr unfused =
      isGPU(weight.device)
          ? outlined.add(recipe.outlineUnfused(weight, element))
          : nullptr;
  use.replace(
      [&](TorchBuilder &builder, TensorValue input, husk::TensorType type) {
        DecodeOp op = decoding.create(builder, input, type);
        op.setUse(reports.size() - 1);
        if (unfused) {
          op.setUnfusedAttr(unfused);
          op.getSourcesMutable().assign(recipe.sources);
        }
        return op.getResult();
      });
}

/// For a use that takes in no other op.
template <typename Use>
void Fusion::fuse(const Use &use, Type element) {
  if (PackOp packed = pack(use.weight, element, [&] {
        return Recipe::outline(use.weight, aliasing);
      }))
    use.replace(packed.getResult());
  else
    decode(use, element);
}

/// The products with a constant, such as the identity, that only serve to
/// decode the weight of a later one.
DenseSet<Operation *> Fusion::findDecoders(ArrayRef<TorchOp> ops) const {
  DenseSet<Operation *> candidates, decoders;
  for (TorchOp op : ops) {
    std::optional<Product> product = Product::match(op, provenance);
    if (!product)
      continue;
    if (!candidates.empty())
      for (Operation *part : Slice::of(product->weight, aliasing).ops)
        if (candidates.contains(part))
          decoders.insert(part);
    Origin input = provenance.get(product->input);
    if (!input.varies && !input.usesFloats && !input.codes &&
        !input.usesCallArgument)
      candidates.insert(op);
  }
  return decoders;
}

void Fusion::run() {
  SmallVector<TorchOp> ops = listCalls(entry.front());
  DenseSet<Operation *> decoders = findDecoders(ops);
  for (TorchOp op : ops) {
    if (auto routed = RoutedProduct::match(op, provenance))
      fuse(*routed, routed->input.getType().getElementType());
    std::optional<Product> product = Product::match(op, provenance);
    if (!product || decoders.contains(op))
      continue;
    Product absorbing = *product;
    Type element = product->input.getType().getElementType();
    if (PackOp packed =
            pack(absorbing.weight, element, [&] { return plan(absorbing); }))
      absorbing.replace(packed.getResult());
    else
      decode(*product, element);
  }

  // Indexing within a weight's own computation is no lookup by the model. Going
  // backwards finds the weights first.
  for (TorchOp op : llvm::reverse(ops)) {
    std::optional<RowLookup> lookup = RowLookup::match(op, provenance);
    if (!lookup || inRecipes.contains(op))
      continue;
    if (op->use_empty() && !op.getGrad()) {
      reported.insert_range(Slice::of(lookup->weight, aliasing).ops);
      keepOnlyCheck(op);
    } else {
      fuse(*lookup, IntegerType::get(op.getContext(), 64));
    }
  }

  for (const Weight &weight : findUnknownUses(entry, provenance, reported))
    pack(weight, Type(), nullptr);
}

void FuseDequantMatmulPass::runOnOperation() {
  ModuleOp module = getOperation();
  func::FuncOp entry = getEntryFunction(module);
  if (!entry)
    return signalPassFailure();
  if (entry->hasAttr(kProductsAttr))
    return markAllAnalysesPreserved();

  Fusion fusion(module, entry);
  fusion.run();
  numFused += fusion.numFused;
  numUnfused += fusion.reports.size() - fusion.numFused;
  auto uses = llvm::map_to_vector(fusion.reports, [&](const Report &report) {
    return report.toAttribute(entry);
  });
  entry->setAttr(kProductsAttr, ArrayAttr::get(&getContext(), uses));
  module->removeAttr(kLayoutsAttr);
}
