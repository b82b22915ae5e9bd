// Makes a program that was traced on the CPU compute on a GPU.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "husk/Dialect/Husk/Analysis/Aliasing.h"
#include "husk/Dialect/Husk/Analysis/Entry.h"
#include "husk/Dialect/Husk/IR/TorchBuilder.h"
#include "husk/Dialect/Husk/Transforms/Passes.h"
#include "mlir/IR/AttrTypeSubElements.h"

namespace husk {
#define GEN_PASS_DEF_MOVETOGPUPASS
#include "husk/Dialect/Husk/Transforms/Passes.h.inc"
} // namespace husk

using namespace mlir;
using namespace husk;

/// The CPU's operator lays its result out like the query, and the views after
/// it rely on that. The portable one promises no strides, so its result is
/// copied.
static LogicalResult restoreAttention(TorchOp op) {
  using namespace attention;
  if (!isPlainAttention(op))
    return op.emitError("a GPU has no attention that gives the logarithms of "
                        "its sums as the CPU's does");
  TorchBuilder builder(op.getLoc(), op);
  auto getOr = [&](unsigned position, Attribute absent) -> OpFoldResult {
    return op.getArgument(position) ? op.getArgument(position) : absent;
  };
  auto getHeads = [&](unsigned position) {
    return getShape(op.getTensor(position)).drop_front().take_front();
  };
  Places places = getPlaces(op);
  auto type = cast<husk::TensorType>(op.getResult(0).getType());
  TensorValue attended =
      builder.call(aten::Attention,
                   {op.getArgument(Query), op.getArgument(Keys),
                    op.getArgument(Values), op.getArgument(places.mask),
                    getOr(places.dropout, builder.getF64FloatAttr(0)),
                    getOr(places.isCausal, builder.getBoolAttr(false)),
                    op.getArgument(places.factor),
                    builder.getBoolAttr(getHeads(Query) != getHeads(Keys))},
                   type.getView(type.getShape()));
  TensorValue result =
      builder.call(aten::EmptyLike, {op.getArgument(Query)}, type);
  builder.write(aten::CopyTo, {result, attended});
  op.getResult(0).replaceAllUsesWith(result);
  op.erase();
  return success();
}

namespace {
struct MoveToGPUPass final : husk::impl::MoveToGPUPassBase<MoveToGPUPass> {
  void runOnOperation() override {
    func::FuncOp entry = getEntryFunction(getOperation());
    if (!entry)
      return signalPassFailure();

    AttrTypeReplacer types, arguments;
    types.addReplacement([](husk::TensorType type) {
      return husk::TensorType::get(type.getContext(), type.getShape(),
                                   type.getElementType(), type.getStrides(),
                                   type.getDevice() == "cpu" ? "cuda"
                                                             : type.getDevice(),
                                   type.getConj(), type.getNeg());
    });
    arguments.addReplacement([](DeviceAttr device) {
      MLIRContext *context = device.getContext();
      return device.getText() == "cpu"
                 ? DeviceAttr::get(context, StringAttr::get(context, "cuda"))
                 : device;
    });
    types.recursivelyReplaceElementsIn(entry, /*replaceAttrs=*/true,
                                       /*replaceLocs=*/false,
                                       /*replaceTypes=*/true);
    for (TorchOp op : listCalls(entry.front())) {
      op.setArgumentsAttr(
          cast<ArrayAttr>(arguments.replace(op.getArguments())));
      if (op.getSchema() == aten::CPUAttention && failed(restoreAttention(op)))
        return signalPassFailure();
    }
  }
};
} // namespace
