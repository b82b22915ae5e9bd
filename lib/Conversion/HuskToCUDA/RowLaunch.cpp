// Plans and launches the kernel for a group of maps and of writes of rows.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

#include "Lowering.h"
#include "MapKernel.h"
#include "husk/Dialect/Husk/Analysis/RowOps.h"
#include "llvm/ADT/IntEqClasses.h"

using namespace mlir;

namespace husk::cuda {

namespace {

class RowsLaunch {
public:
  RowsLaunch(Callee &callee, IRMapping &values)
      : callee(callee), b(callee.b), values(values) {}
  void add(MapOp op);
  void add(PutRowsOp op);
  void launch();

private:
  size_t addBuffer(Value tensor);
  Access read(Value input, int64_t offset, husk::TensorType view);
  SmallVector<Strand, 1> findStrands() const;
  Value countBlocks(const Strand &strand);

  Callee &callee;
  TorchBuilder &b;
  IRMapping &values;
  /// All are contiguous.
  SetVector<Value> buffers;
  DenseSet<size_t> written;
  /// That of each result so far.
  DenseMap<Value, Value> storages;
  SmallVector<Stage, 1> stages;
  /// All that the kernel depends on.
  std::string description;
};

} // namespace

size_t RowsLaunch::addBuffer(Value tensor) {
  buffers.insert(tensor);
  size_t number = llvm::find(buffers, tensor) - buffers.begin();
  llvm::raw_string_ostream(description) << number << tensor.getType();
  return number;
}

Access RowsLaunch::read(Value input, int64_t offset, husk::TensorType view) {
  Value tensor = values.lookup(input);
  if (offset >= 0)
    return {addBuffer(tensor), view, offset};
  std::optional<SmallVector<int64_t>> order = findDimOrder(view);
  if (!order) {
    husk::TensorType dense =
        view.getDense(view.getShape(), view.getElementType());
    // The number is that of `torch.contiguous_format`.
    tensor = b.call(aten::Clone, {tensor, b.getI64IntegerAttr(0)}, dense);
    return {addBuffer(tensor), dense, -1,
            llvm::to_vector(llvm::seq(view.getRank()))};
  }
  if (Value storage = storages.lookup(input)) {
    tensor = storage;
  } else if (!view.isContiguous()) {
    auto shape = llvm::map_to_vector(
        *order, [&](int64_t dim) { return view.getShape()[dim]; });
    tensor =
        b.call(aten::Permute, {tensor, b.getI64ArrayAttr(*order)},
               view.getDense(shape, view.getElementType()), /*isView=*/true);
  }
  return {addBuffer(tensor), view, -1, *order};
}

void RowsLaunch::add(MapOp op) {
  description += describe(op);
  SmallVector<Access> inputs;
  SmallVector<Value> tensors;
  for (auto [number, input] : llvm::enumerate(op.getInputs())) {
    inputs.push_back(read(input, op.getOffsets()[number], op.getView(number)));
    tensors.push_back(values.lookup(input));
  }
  Allocation result = allocateResult(b, op, tensors);
  values.map(op.getResult(), result.view);
  storages[op] = result.storage;
  stages.push_back({op, inputs, read(op, -1, op.getType())});
  written.insert(stages.back().output.buffer);
}

void RowsLaunch::add(PutRowsOp op) {
  llvm::raw_string_ostream(description)
      << "put " << op.getOffset() << op.getView() << op.getDim();
  stages.push_back({{},
                    {read(op.getSource(), op.getOffset(), op.getView())},
                    read(op.getTarget(), -1, op.getTarget().getType()),
                    op.getDimAttr().getInt(),
                    addBuffer(values.lookup(Value(op.getIndices())))});
  written.insert(stages.back().output.buffer);
}

SmallVector<Strand, 1> RowsLaunch::findStrands() const {
  llvm::IntEqClasses classes(stages.size());
  for (auto [later, stage] : llvm::enumerate(stages))
    for (auto [earlier, other] :
         llvm::enumerate(ArrayRef(stages).take_front(later)))
      for (const Access &input : stage.inputs)
        if (input.buffer == other.output.buffer)
          classes.join(earlier, later);
  classes.compress();
  SmallVector<Strand, 1> strands(classes.getNumClasses());
  for (auto [number, stage] : llvm::enumerate(stages))
    strands[classes[number]].stages.push_back(stage);
  for (Strand &strand : strands)
    strand.team = planTeam(strand.stages);
  return strands;
}

Value RowsLaunch::countBlocks(const Strand &strand) {
  Value most = callee.constant(0);
  for (const Stage &stage : strand.stages) {
    const Access &domain = stage.getDomain();
    Value rows = callee.constant(1);
    for (int64_t dim = 0; dim + 1 < domain.view.getRank(); ++dim)
      rows = callee.compute<arith::MulIOp>(
          rows, materializeSize(
                    b, domain.view.getShape()[dim], buffers[domain.buffer],
                    llvm::find(domain.order, dim) - domain.order.begin()));
    most = callee.compute<arith::MaxSIOp>(most, rows);
  }
  return callee.divideUp(
      callee.compute<arith::MulIOp>(most, callee.size(strand.team)),
      DeviceBuilder::kThreads);
}

void RowsLaunch::launch() {
  RowsSpec spec{{}, findStrands(), callee.target.capability};
  Value blocks = callee.constant(0);
  for (const Strand &strand : spec.strands)
    blocks = callee.compute<arith::MaxSIOp>(blocks, countBlocks(strand));

  // A launch takes what it writes to last.
  SmallVector<size_t> places(buffers.size());
  std::array<SmallVector<Value>, 2> tensors;
  SmallVector<OpFoldResult> sizes;
  for (bool isOutput : {false, true}) {
    for (auto [number, tensor] : llvm::enumerate(buffers)) {
      if (written.contains(number) != isOutput)
        continue;
      places[number] = spec.buffers.size();
      spec.buffers.push_back(cast<husk::TensorType>(tensor.getType()));
      tensors[isOutput].push_back(tensor);
      for (auto [dim, size] : llvm::enumerate(getShape(tensor)))
        if (ShapedType::isDynamic(size))
          sizes.push_back(
              materializeSize(b, size, tensor, static_cast<int64_t>(dim)));
    }
  }
  for (Strand &strand : spec.strands) {
    for (Stage &stage : strand.stages) {
      stage.indices = places[stage.indices];
      stage.output.buffer = places[stage.output.buffer];
      for (Access &input : stage.inputs)
        input.buffer = places[input.buffer];
    }
  }
  callee.launch(callee.target.nameKernel("map_", description),
                [&](StringRef name) {
                  generateMapKernel(callee.target.kernels, name, spec);
                },
                {{blocks, callee.size(std::ssize(spec.strands))},
                 sizes,
                 tensors[0],
                 tensors[1]});
}

void launchRows(Callee &callee, GroupOp group, IRMapping &values) {
  RowsLaunch launch(callee, values);
  for (Operation &op : group.getBody().front().without_terminator())
    isa<MapOp>(op) ? launch.add(cast<MapOp>(op))
                   : launch.add(cast<PutRowsOp>(op));
  launch.launch();
}

} // namespace husk::cuda
