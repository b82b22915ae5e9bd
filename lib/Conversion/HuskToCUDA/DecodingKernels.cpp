// The kernels that compute a weight's elements as they multiply.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Common/ElementGenerator.h"
#include "Routing.h"
#include "SquareProduct.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <numeric>

using namespace mlir;
using gpu::Dimension;

namespace husk::cuda {

static constexpr int64_t kWarpSize = DeviceBuilder::kWarpSize,
                         kThreads = DeviceBuilder::kThreads;

static std::string nameTensor(size_t number) {
  return "tensor" + std::to_string(number);
}

static SmallVector<std::string> listBuffers(DecodeOp op) {
  SmallVector<std::string> buffers = {"input"};
  llvm::append_range(
      buffers, llvm::map_range(llvm::seq(op.getTensors().size()), nameTensor));
  buffers.emplace_back("output");
  return buffers;
}

namespace {

/// A thread computes a few adjacent elements of a row, which share their codes.
class ThreadReader final : public ElementTarget {
public:
  ThreadReader(gpu::GPUModuleOp module, StringRef name, DecodeOp op,
               ArrayRef<std::string> scalars = {})
      : b(module, name, scalars, listBuffers(op), bool(op.getEnds())), op(op) {}

  Expr read(Expr row, Expr first) {
    return generateChunk(b, op, *this, {1, lanes, 1, lanes}, first,
                         matrix ? matrix * rows + row : row)[0];
  }

  Expr load(unsigned tensor, Type element, Expr start, int64_t count,
            int64_t multiple) override {
    int64_t size = getBytes(element);
    return b.loadAligned(
        b.at(b.argument(nameTensor(tensor)), start, b.integer(size)),
        VectorType::get(count, element),
        std::gcd(multiple * size,
                 std::gcd(count * size, DeviceBuilder::kVectorBytes)));
  }
  Expr gather(unsigned tensor, Type element, Expr start, Expr offsets,
              int64_t) override {
    return b.join(llvm::map_to_vector(llvm::seq(lanes), [&](int64_t lane) {
      return load(tensor, element, start + offsets[lane], 1, 1)[0];
    }));
  }
  Expr widen(Expr stored, Type type) override {
    return stored.bitcast(type).convert(b.getF32Type());
  }
  Expr narrow(Expr floats, Type type) override {
    return floats.convert(type).bitcast(b.getI16Type());
  }
  /// As PyTorch's own kernels do.
  void refuseIf(Expr truths) override {
    Expr any = truths[0];
    for (int64_t lane = 1; lane < lanes; ++lane)
      any = any | truths[lane];
    b.trapUnless(any ^ any.like(-1.0));
  }

  DeviceBuilder b;
  DecodeOp op;
  /// Null, or the one whose rows are read.
  Expr matrix;
  Type activation = op.getType().getElementType();
  int64_t bytes = getBytes(activation), rows = op.getSize(0),
          columns = op.getSize(1), lanes = std::gcd<int64_t>(columns, 8);
  /// Of the input of a tile, which is whole vectors.
  int64_t width = static_cast<int64_t>(
      llvm::alignTo(columns, DeviceBuilder::kVectorBytes / bytes));
  int64_t alignment = std::min(lanes * bytes, DeviceBuilder::kVectorBytes);
};

class TileKernel final : public SquareProduct {
public:
  explicit TileKernel(ThreadReader &reader)
      : SquareProduct(
            reader.b, reader.activation, getDecodingTileRows(reader.activation),
            reader.b.integer(reader.columns), reader.b.integer(reader.width)),
        reader(reader) {}

private:
  void decode(Expr first) override;
  void store(Expr column, ArrayRef<std::pair<Expr, Expr>> sums) override {
    Expr output = firstOutput + column;
    b.when(output < reader.rows,
           [&] { storeColumn(sums, output, b.integer(reader.rows), {}); });
  }

  ThreadReader &reader;
  Expr firstOutput = b.getBlock(Dimension::y) * kSide;
};

} // namespace

/// Adjacent threads read along a row of the weight.
void TileKernel::decode(Expr first) {
  int64_t lanes = reader.lanes, team = kSide / lanes;
  Expr input = (thread & (team - 1)) * lanes;
  b.loop(thread / team, b.integer(kSide), lanes, [&](Expr output) {
    Expr floats = b.branch(
        (firstOutput + output < reader.rows) & (first + input < reader.columns),
        [&] { return Exprs{reader.read(firstOutput + output, first + input)}; },
        [&] { return Exprs{b.splat(b.real(0), lanes)}; })[0];
    for (int64_t next = 0; next < lanes; ++next)
      b.store(floats[next].convert(activation),
              locate(square, input + next, output));
  });
}

void generateDecodingTileKernel(gpu::GPUModuleOp module, StringRef name,
                                DecodeOp op) {
  ThreadReader reader(module, name, op, {"rows"});
  DeviceBuilder &b = reader.b;
  enterGroup(b,
             {"output", reader.activation, b.integer(reader.rows),
              getDecodingTileRows(reader.activation)},
             [&](const RowGroup &group) {
               group.enterRows("input", b.integer(reader.width * reader.bytes));
               reader.matrix = group.matrix;
               TileKernel(reader).generate();
             });
}

void generateDecodingRowKernel(gpu::GPUModuleOp module, StringRef name,
                               DecodeOp op) {
  ThreadReader reader(module, name, op);
  DeviceBuilder &b = reader.b;
  int64_t lanes = reader.lanes, bytes = reader.bytes;
  Expr row = b.getBlock(Dimension::y), lane = b.getThread() & (kWarpSize - 1);
  Expr output = b.getBlock(Dimension::x) * kWarps + b.getThread() / kWarpSize;
  Expr inputs =
      b.at(b.argument("input"), row, b.integer(reader.columns * bytes));
  auto addChunk = [&](Expr first, Exprs sums) {
    Expr weights = reader.read(output, first);
    Expr floats = b.loadAligned(b.at(inputs, first * bytes),
                                VectorType::get(lanes, reader.activation),
                                reader.alignment)
                      .convert(b.getF32Type());
    for (int64_t next = 0; next < lanes; ++next)
      sums[0] = b.fma(weights[next], floats[next], sums[0]);
    return sums;
  };
  b.when(output < reader.rows, [&] {
    Expr sum = b.sumLanes(b.loop(lane * lanes, b.integer(reader.columns),
                                 kWarpSize * lanes, {b.real(0)}, addChunk)[0]);
    b.when(lane < 1, [&] {
      b.store(sum.convert(reader.activation),
              b.at(b.argument("output"), row * reader.rows + output,
                   b.integer(bytes)));
    });
  });
}

void generateDecodingLookupKernel(gpu::GPUModuleOp module, StringRef name,
                                  DecodeOp op) {
  ThreadReader reader(module, name, op);
  DeviceBuilder &b = reader.b;
  Expr position = b.getBlock(Dimension::x);
  Expr index =
      b.load(b.at(b.argument("input"), position, b.integer(8)), b.getI64Type())
          .convert(b.getI32Type());
  Expr row = b.select(index < 0, index + reader.rows, index)
                 .max(b.integer(0))
                 .min(b.integer(reader.rows - 1));
  Expr to = b.at(b.argument("output"), position,
                 b.integer(reader.columns * reader.bytes));
  b.loop(b.getThread() * reader.lanes, b.integer(reader.columns),
         kThreads * reader.lanes, [&](Expr first) {
           b.storeAligned(reader.read(row, first).convert(reader.activation),
                          b.at(to, first * reader.bytes), reader.alignment);
         });
}

} // namespace husk::cuda
