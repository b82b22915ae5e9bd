// Takes the sums of a multiplying block to the outputs.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "ProductResults.h"
#include "Common/MapGenerator.h"

using namespace mlir;
using gpu::Dimension;

namespace husk::cuda {

static constexpr int64_t kQuad = 4, kSumBytes = 4;

static std::string name(StringRef stem, size_t number) {
  return (stem + Twine(number)).str();
}

SmallVector<std::string> ProductResults::listScalars(const KernelSpec &spec) {
  SmallVector<std::string> names = {"rows", "width", "tiles"};
  for (int64_t number : llvm::seq(spec.weights))
    names.append({name("outputs", number), name("has_bias", number)});
  return names;
}

SmallVector<std::string> ProductResults::listBuffers(const KernelSpec &spec) {
  SmallVector<std::string> names = {"input"};
  for (int64_t number : llvm::seq(spec.weights))
    names.append({name("weight", number), name("bias", number)});
  if (spec.epilogue)
    for (auto [number, product] : llvm::enumerate(spec.epilogue->products))
      if (product < 0)
        names.push_back(name("other", number));
  names.push_back("partial_sums");
  for (int64_t number : llvm::seq(spec.epilogue ? 1 : spec.weights))
    names.push_back(name("output", number));
  names.push_back("counters");
  return names;
}

void ProductResults::enter(const RowGroup &group) {
  if (!group.matrix)
    return;
  DeviceBuilder &b = group.b;
  Expr blocks = b.getNumBlocks(Dimension::y);
  group.enterRows("partial_sums", b.getNumBlocks(Dimension::z) * blocks *
                                      (kBlockRows * kSumBytes));
  b.rebind("counters",
           b.at(b.argument("counters"), group.firstTile, blocks * 4));
}

ProductResults::ProductResults(DeviceBuilder &b, const KernelSpec &spec)
    : b(b), spec(spec), rows(b.argument("rows")),
      splits(b.getNumBlocks(Dimension::z)),
      isDirect(splits < (spec.epilogue ? 0 : 2)) {
  Expr position = b.getBlock(Dimension::y);
  for (int64_t number : llvm::seq(spec.weights)) {
    auto get = [&](StringRef stem) { return b.argument(name(stem, number)); };
    auto choose = [&](Expr &chosen, Expr value) {
      chosen = chosen ? b.select(position < 0, chosen, value) : value;
    };
    parts.push_back({get("has_bias"), get("bias"),
                     spec.epilogue ? b.argument("output0") : get("output")});
    choose(weight, get("weight"));
    choose(outputs, get("outputs"));
    choose(block, position);
    choose(own.hasBias, parts.back().hasBias);
    choose(own.bias, parts.back().bias);
    choose(own.output, parts.back().output);
    position = position - get("outputs").ceilDiv(kBlockRows);
  }
}

Expr ProductResults::at(Expr matrix, Expr row, Expr column, Type element) {
  return b.at(b.at(matrix, row, outputs * getBytes(element)),
              column * getBytes(element));
}

Expr ProductResults::complete(Expr sum, Expr column, const Part &part) {
  Type type = spec.getResult();
  auto addBias = [&] {
    return Exprs{sum + b.load(b.at(part.bias, column * getBytes(type)), type)
                           .convert(spec.getSum())};
  };
  return b
      .branch(b.integer(0) < part.hasBias, addBias,
              [&] { return Exprs{sum}; })[0]
      .convert(type);
}

Expr ProductResults::getPartial(Expr split, Expr row, Expr gridBlock,
                                Expr column) {
  Expr start = b.at(b.argument("partial_sums"), split * rows + row,
                    b.getNumBlocks(Dimension::y) * (kBlockRows * kSumBytes));
  return b.at(start, (gridBlock * kBlockRows + column) * kSumBytes);
}

void ProductResults::add(Expr row, Expr column, const Exprs &sums) {
  auto storePartial = [&] {
    b.store(b.join(sums), getPartial(b.getBlock(Dimension::z), row,
                                     b.getBlock(Dimension::y), column));
    return Exprs();
  };
  auto storeWhole = [&] {
    for (auto [next, sum] : llvm::enumerate(sums)) {
      Expr place = block * kBlockRows + column + static_cast<int64_t>(next);
      b.when(place < outputs, [&] {
        b.store(complete(sum, place, own),
                at(own.output, row, place, spec.getResult()));
      });
    }
    return Exprs();
  };
  b.when(row < rows, [&] {
    spec.epilogue ? storePartial()
                  : b.branch(isDirect, storeWhole, storePartial);
  });
}

namespace {
/// One element of a map without reductions.
struct ElementTarget final : MapTarget {
  ElementTarget(DeviceBuilder &b, Exprs inputs)
      : b(b), inputs(std::move(inputs)) {}

  int64_t getLanes() const override { return 1; }
  Piece getFirstElement() override { return {0, b.integer(0), 1}; }
  Exprs forPieces(int64_t, int64_t, Exprs carried, Visitor visit) override {
    return visit(getFirstElement(), std::move(carried));
  }
  Expr load(unsigned input, Piece) override {
    return b.splat(inputs[input], 1);
  }
  void store(Expr values, Piece) override { result = values[0]; }
  Expr reduceLanes(Reduction, Expr) override {
    llvm_unreachable("an epilogue has no reduction");
  }
  Expr widen(Expr stored, Type) override {
    return stored.convert(b.getF32Type());
  }
  Expr narrow(Expr floats, Type type) override { return floats.convert(type); }

  DeviceBuilder &b;
  Exprs inputs;
  Expr result;
};
} // namespace

void ProductResults::applyEpilogue(const Epilogue &epilogue, Expr row,
                                   Expr column, const Exprs &products) {
  MapOp map = epilogue.map;
  Exprs inputs;
  for (auto [number, product] : llvm::enumerate(epilogue.products)) {
    if (product >= 0) {
      inputs.push_back(products[product]);
      continue;
    }
    husk::TensorType view = map.getView(number);
    int64_t bytes = getBytes(view.getElementType()), width = getWidth(view);
    Expr pointer =
        b.at(b.argument(name("other", number)),
             b.constant(
                 b.getI64Type(),
                 static_cast<double>(
                     std::max<int64_t>(map.getOffsets()[number], 0) * bytes)));
    if (view.getRank() > 0 &&
        view.getShape().drop_back() == map.getType().getShape().drop_back())
      pointer = b.at(pointer, row, b.integer(width * bytes));
    inputs.push_back(b.load(width > 1 ? b.at(pointer, column * bytes) : pointer,
                            view.getElementType()));
  }
  ElementTarget target(b, std::move(inputs));
  generateMapRow(b, map, target);
  b.store(target.result, at(own.output, row, column, target.result.getType()));
}

/// The thread has four columns of each of the `chosen` rows. It loads from all
/// at once, since each load waits for the memory.
void ProductResults::finishRows(const Exprs &chosen) {
  Expr column = (b.getThread() & (kBlockRows / kQuad - 1)) * kQuad;
  ArrayRef<Part> added = spec.epilogue ? ArrayRef(parts) : ArrayRef(own);
  auto getGridBlock = [&](int64_t part) {
    return spec.epilogue ? block + outputs.ceilDiv(kBlockRows) * part
                         : b.getBlock(Dimension::y);
  };
  b.when(block * kBlockRows + column < outputs, [&] {
    Exprs zeros(chosen.size() * added.size(),
                b.constant(VectorType::get(kQuad, spec.getSum()), 0));
    Exprs sums =
        b.loop(b.integer(0), splits, 1, zeros, [&](Expr split, Exprs sums) {
          for (int64_t number = 0; Expr &sum : sums) {
            auto [row, part] = std::div(number++, std::ssize(added));
            sum = sum + b.load(getPartial(split, chosen[row].min(rows + -1),
                                          getGridBlock(part), column),
                               spec.getSum(), kQuad);
          }
          return sums;
        });
    for (size_t number = 0; number < chosen.size() * kQuad; ++number) {
      Expr row = chosen[number / kQuad];
      auto lane = static_cast<int64_t>(number % kQuad);
      Expr place = block * kBlockRows + column + lane;
      b.when((row < rows) & (place < outputs), [&] {
        Exprs products;
        for (const Part &part : added)
          products.push_back(complete(
              sums[number / kQuad * added.size() + products.size()][lane],
              place, part));
        if (spec.epilogue)
          return applyEpilogue(*spec.epilogue, row, place, products);
        b.store(products[0], at(own.output, row, place, spec.getResult()));
      });
    }
  });
}

void ProductResults::finish(Expr flag) {
  constexpr int64_t kRowsAtOnce =
      DeviceBuilder::kThreads / (kBlockRows / kQuad);
  auto addParts = [&] {
    Expr number = b.getBlock(Dimension::x) * b.getNumBlocks(Dimension::y) +
                  (spec.epilogue ? block : b.getBlock(Dimension::y));
    Expr blocks = splits * (spec.epilogue ? spec.weights : 1);
    b.when(b.isLastToArrive(b.at(b.argument("counters"), number * 4), blocks,
                            flag),
           [&] {
             // An epilogue's code is repeated for each row that a thread takes
             // at once.
             int64_t count = std::min<int64_t>(
                 ceilDiv(spec.tileRows, kRowsAtOnce), spec.epilogue ? 1 : 4);
             Expr first = b.getBlock(Dimension::x) * spec.tileRows;
             Expr end = (first + spec.tileRows).min(rows);
             b.loop(first + b.getThread() / (kBlockRows / kQuad), end,
                    count * kRowsAtOnce, [&](Expr row) {
                      finishRows(llvm::map_to_vector(
                          llvm::seq(count), [&](int64_t next) {
                            return row + next * kRowsAtOnce;
                          }));
                    });
           });
    return Exprs();
  };
  b.branch(isDirect, [] { return Exprs(); }, addParts);
}

} // namespace husk::cuda
