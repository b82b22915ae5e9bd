// Generates the kernels that compute a weight's elements as they multiply.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "ElementReader.h"
#include "FloatProduct.h"
#include "Math.h"

using namespace mlir;
using namespace husk;

/// Where `count` adjacent elements are, once each chunk is in the order of
/// `sweep`.
static SmallVector<int64_t> getSweptPlaces(const Sweep &sweep, int64_t count) {
  return llvm::map_to_vector(llvm::seq(count), [&](int64_t element) {
    int64_t within = element % sweep.getChunk();
    return element - within + within % sweep.stride * sweep.lanes +
           within / sweep.stride;
  });
}

void husk::generateSweptInputKernel(ModuleOp module, StringRef name,
                                    const DecodingSpec &spec) {
  KernelBuilder b(
      module, name, spec.unit, {},
      {{"input", KernelBuilder::getStorageType(spec.getActivation())},
       {"floats", Float32Type::get(module.getContext())}});
  int64_t chunk = spec.sweep.getChunk(), width = spec.getSize(1);
  SmallVector<int64_t> order(chunk);
  for (auto [element, place] :
       llvm::enumerate(getSweptPlaces(spec.sweep, chunk)))
    order[spec.sweep.axis ? place : element] = static_cast<int64_t>(element);
  b.loop(b.argument("first"), b.argument("end"), 1, [&](Expr row) {
    b.loop(b.index(0), b.index(width), chunk, [&](Expr first) {
      Expr floats = b.widen(b.load(b.argument("input"), row * width + first,
                                   chunk, b.index(width) - first),
                            spec.getActivation());
      b.store(floats.shuffle(floats, order), b.argument("floats"),
              row * (ceilDiv(width, chunk) * chunk) + first);
    });
  });
}

/// Sums along a row of the weight, and then across the lanes.
static void multiplyAlongInputs(ElementReader &reader, const DecodingSpec &spec,
                                Expr output, Expr inputs, Expr outputs) {
  KernelBuilder &b = reader.b;
  int64_t lanes = spec.sweep.lanes;
  // Turning four sums round keeps each from waiting for the one before.
  Exprs sums(4, b.constant(VectorType::get(lanes, b.getF32Type()), 0));
  sums = b.loop(b.index(0), b.index(spec.getSize(1)), spec.sweep.getChunk(),
                sums, [&](Expr first, Exprs own) {
                  for (int64_t offset = 0;
                       Expr weights : reader.readChunk(first, output)) {
                    Expr floats = b.load(b.argument("floats"),
                                         inputs + first + offset, lanes);
                    own.push_back(b.fma(weights, floats, own.front()));
                    own.erase(own.begin());
                    offset += lanes;
                  }
                  return own;
                });
  Expr sum = sumLanes(b, (sums[0] + sums[1]) + (sums[2] + sums[3]));
  b.store(b.narrow(b.splat(sum, 1), spec.getActivation()), b.argument("output"),
          outputs + output);
}

/// Each lane has an output of its own.
static void multiplyAcrossOutputs(ElementReader &reader,
                                  const DecodingSpec &spec, Expr first,
                                  Expr inputs, Expr outputs) {
  KernelBuilder &b = reader.b;
  const Sweep &sweep = spec.sweep;
  Exprs sums(sweep.stride,
             b.constant(VectorType::get(sweep.lanes, b.getF32Type()), 0));
  sums = b.loop(b.index(0), b.index(spec.getSize(1)), 1, sums,
                [&](Expr column, Exprs own) {
                  Expr factor =
                      b.splat(b.load(b.argument("floats"), inputs + column),
                              sweep.lanes);
                  for (auto [sum, weights] :
                       llvm::zip(own, reader.readChunk(first, column)))
                    sum = b.fma(weights, factor, sum);
                  return own;
                });
  Expr words = b.allocate(sweep.getChunk());
  for (int64_t number = 0; Expr sum : sums)
    b.store(sum.bitcast(b.getI32Type()), words,
            b.index(number++ * sweep.lanes));
  Expr all =
      b.load(words, b.index(0), sweep.getChunk()).bitcast(b.getF32Type());
  b.store(b.narrow(all.shuffle(all, getSweptPlaces(sweep, sweep.getChunk())),
                   spec.getActivation()),
          b.argument("output"), outputs + first);
}

void husk::generateDecodingRowKernel(ModuleOp module, StringRef name,
                                     const DecodingSpec &spec) {
  ElementReader reader(module, name, spec, {"rows"},
                       {{"floats", Float32Type::get(module.getContext())}});
  KernelBuilder &b = reader.b;
  int64_t chunk = spec.sweep.getChunk(),
          width = ceilDiv(spec.getSize(1), chunk) * chunk;
  auto multiply = [&](Expr task) {
    b.loop(b.index(0), b.argument("rows"), 1, [&](Expr row) {
      Expr inputs = row * width, outputs = row * spec.getSize(0);
      spec.sweep.axis
          ? multiplyAlongInputs(reader, spec, task, inputs, outputs)
          : multiplyAcrossOutputs(reader, spec, task * chunk, inputs, outputs);
    });
  };
  Expr outputs = b.index(spec.getSize(0));
  forEachGroup(
      b, [&](Expr) { return spec.sweep.axis ? outputs : outputs / chunk; },
      outputs,
      [&](const RowGroup &group) {
        group.enterRows("floats", b.index(width));
        group.enterRows("output", outputs);
        reader.enter(group);
        b.loop(b.argument("first"), b.argument("end"), 1, multiply);
      });
}

namespace {

class TileKernel final : public FloatProduct {
public:
  TileKernel(ElementReader &reader, const DecodingSpec &spec)
      : FloatProduct(reader.b, spec.unit, reader.b.index(spec.getSize(1))),
        reader(reader), spec(spec), sweep(spec.sweep), chunk(sweep.getChunk()) {
  }

private:
  static constexpr int64_t kStageRows = kStagePanels * kPanelRows;

  void readInto(Expr words, Expr place, Expr output, Expr input);
  void decode(Expr task, Expr firstPanel, Expr panels) override;
  void finish(Expr task, Expr firstRow, Expr rows) override;

  ElementReader &reader;
  const DecodingSpec &spec;
  const Sweep &sweep;
  int64_t chunk;
};

} // namespace

/// Stores the chunk that starts at `output` and `input`. Past the weight it has
/// zeros.
void TileKernel::readInto(Expr words, Expr place, Expr output, Expr input) {
  Expr zeros = b.constant(VectorType::get(lanes, b.getF32Type()), 0);
  Exprs vectors =
      b.branch((output < spec.getSize(0)) & (input < spec.getSize(1)),
               [&] {
                 return sweep.axis ? reader.readChunk(input, output)
                                   : reader.readChunk(output, input);
               },
               [&] { return Exprs(sweep.stride, zeros); });
  for (int64_t number = 0; Expr floats : vectors)
    storeFloats(floats, words, place + number++ * lanes);
}

void TileKernel::decode(Expr task, Expr firstPanel, Expr panels) {
  constexpr int64_t kTurned = 4;
  Expr zero = b.index(0), depth = panels * kPanelRows,
       firstInput = firstPanel * kPanelRows, firstOutput = task * kTaskColumns;
  if (sweep.axis == 0)
    return b.loop(zero, depth, 1, [&](Expr input) {
      b.loop(zero, b.index(kTaskColumns), chunk, [&](Expr output) {
        readInto(stage, input * kTaskColumns + output, firstOutput + output,
                 firstInput + input);
      });
    });

  Expr rows = b.allocate(kTurned * kStageRows);
  b.loop(zero, b.index(kTaskColumns), kTurned, [&](Expr output) {
    b.loop(zero, b.index(kTurned), 1, [&](Expr row) {
      b.loop(zero, depth, chunk, [&](Expr input) {
        readInto(rows, row * kStageRows + input, firstOutput + output + row,
                 firstInput + input);
      });
    });
    b.loop(zero, depth, chunk, [&](Expr input) {
      b.loop(zero, b.index(sweep.stride), 1, [&](Expr vector) {
        Exprs columns;
        for (int64_t row = 0; row < kTurned; ++row)
          columns.push_back(loadFloats(
              rows, input + vector * lanes + row * kStageRows, lanes));
        storeTurned(columns, (input + vector) * kTaskColumns + output,
                    sweep.stride);
      });
    });
  });
}

void TileKernel::finish(Expr task, Expr firstRow, Expr rows) {
  Expr first = task * kTaskColumns;
  b.loop(b.index(0), rows, 1, [&](Expr row) {
    Expr floats = loadFloats(sums, row * kTaskColumns, kTaskColumns);
    if (sweep.axis == 0)
      floats = floats.shuffle(floats, getSweptPlaces(sweep, kTaskColumns));
    b.store(b.narrow(floats, spec.getActivation()), b.argument("output"),
            (firstRow + row) * spec.getSize(0) + first,
            b.index(spec.getSize(0)) - first);
  });
}

void husk::generateDecodingTileKernel(ModuleOp module, StringRef name,
                                      const DecodingSpec &spec) {
  ElementReader reader(module, name, spec, {"rows"},
                       {{"tiles", Float32Type::get(module.getContext())}});
  KernelBuilder &b = reader.b;
  Expr outputs = b.index(spec.getSize(0)),
       tasks = outputs.ceilDiv(TransposedTiling::kTaskColumns);
  FloatProduct::forEachGroup(b, spec.unit, b.index(spec.getSize(1)), outputs,
                             tasks, [&](const RowGroup &group) {
                               reader.enter(group);
                               TileKernel(reader, spec).generate(tasks);
                             });
}

void husk::generateDecodingLookupKernel(ModuleOp module, StringRef name,
                                        const DecodingSpec &spec) {
  ElementReader reader(
      module, name, spec, {},
      {{"indices", IntegerType::get(module.getContext(), 64)}});
  KernelBuilder &b = reader.b;
  Expr zero = b.index(0), numRows = b.index(spec.getSize(0)),
       width = b.index(spec.getSize(1));
  b.loop(b.argument("first"), b.argument("end"), 1, [&](Expr position) {
    Expr row =
        b.load(b.argument("indices"), position).convert(b.getIndexType());
    row = b.select(row < zero, row + numRows, row).max(zero).min(numRows + -1);
    b.loop(zero, width, spec.sweep.lanes, [&](Expr first) {
      b.store(b.narrow(reader.readChunk(first, row)[0], spec.getActivation()),
              b.argument("output"), position * width + first, width - first);
    });
  });
}
