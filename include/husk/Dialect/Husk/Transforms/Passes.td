// The passes that stay within the husk dialect.
// SPDX-License-Identifier: Apache-2.0 WITH LLVM-exception

include "mlir/Pass/PassBase.td"

def CheckLevelPass : Pass<"husk-check-level", "::mlir::ModuleOp"> {
  let summary = "Check that a program has reached a level of the dialect";
  let description = [{
    It is an error if an op belongs to an earlier level, or to none. Each pipeline
    ends with this check.

    | Level | No longer has | Has of other dialects |
    |---|---|---|
    | `objects` | | `func`, `scf.if`, `scf.for`, `ub.poison`, and `arith` on scalars |
    | `tensors` | Classes, instances, lookups, dispatch, calls, and Python values | The same |
    | `fused` | The marks of a backward pass | Also the bodies of maps |
    | `executable` | Products, maps and attention, unless a weight has yet to be measured | Also modules of kernels |

    Examples: [check-level.mlir](../../test/Dialect/Husk/Transforms/check-level.mlir).
  }];
  let options = [
    Option<"level", "level", "::husk::Level", "::husk::Level::Objects",
           "The level", "::husk::getLevelValues()">];
}

def ResolveDispatchPass : Pass<"husk-resolve-dispatch", "::mlir::ModuleOp"> {
  let summary = "Turn each husk.dispatch into a call of the handler it reaches";
  let description = [{
    The classes of the operands decide, by PyTorch's order of priority and each
    class's method order. It is an error if that handler has no traced case of
    the right type for the operator.

    A dispatch is left to `--husk-resolve-attributes` if the class of an operand
    is not in its type, or if the handler may return `NotImplemented`.

    Examples: [resolve-dispatch.mlir](../../test/Dialect/Husk/Transforms/resolve-dispatch.mlir).
  }];
  let dependentDialects = ["::mlir::func::FuncDialect"];
}

def ResolveAttributesPass : Pass<"husk-resolve-attributes", "::mlir::ModuleOp"> {
  let summary = "Replace attribute dictionaries by SSA values";
  let description = [{
    Walks the entry function in order with a model of every object's entries.
    Each lookup becomes the value that it finds, or the body of the method,
    descriptor or hook that it reaches. Calls are inlined on the way, because
    what a lookup finds depends on the stores before it.

    An entry that an `scf.if` or an `scf.for` changes becomes one of its results.
    That takes a tensor, a number or a literal of one type on every path; any
    other such entry is an error once it is used or outlives the call.

    Of the object ops there remain `husk.input`, `husk.new`, `husk.data` and,
    just before the return, the net changes to the objects that outlive the call.
    An exception that is certain and not caught is an error, as is a result other
    than the trace's. One that depends on a run-time condition stays in its
    region as a `husk.raise`.

    Examples: [resolve-attributes.mlir](../../test/Dialect/Husk/Transforms/resolve-attributes.mlir).
  }];
  let options = [
    Option<"maxSteps", "max-steps", "uint64_t", "4000000",
           "Give up after evaluating this many ops">];
  let dependentDialects = ["::mlir::arith::ArithDialect", "::mlir::ub::UBDialect"];
}

def FlattenSignaturePass : Pass<"husk-flatten-signature", "::mlir::ModuleOp"> {
  let summary = "Make the entry function take and return plain tensors";
  let description = [{
    Runs after `--husk-resolve-attributes`. The tensors that ops use become
    arguments. Classes and reachable instances become `husk.guard`, objects that
    escape become `husk.rebuild`, and the remaining stores `husk.writeback`.

    Examples: [flatten-signature.mlir](../../test/Dialect/Husk/Transforms/flatten-signature.mlir).
  }];
}

def MoveToGPUPass : Pass<"husk-move-to-gpu", "::mlir::ModuleOp"> {
  let summary = "Make a program that was traced on the CPU compute on a GPU";
  let description = [{
    Runs on desugared IR. Each tensor of the entry function that is on the CPU,
    and each such `#husk.device` that an operator is given, goes to `"cuda"`. The attention
    that PyTorch has chosen for the CPU becomes the portable operator again. The
    guards stay as they were traced.

    Examples: [move-to-gpu.mlir](../../test/Dialect/Husk/Transforms/move-to-gpu.mlir).
  }];
}

def SplitBackwardPass : Pass<"husk-split-backward", "::mlir::ModuleOp"> {
  let summary = "Make a program of the forward or of the backward pass";
  let description = [{
    Takes a desugared function with `husk.tangents`. Without `tangents` it keeps
    the forward pass, which then also returns what the backward pass needs. With
    them it keeps the backward pass, which takes those values and then a tangent
    for each output. Those of the outputs that are not listed must be zeros, and
    an input that only they lead to gets no gradient.

    The backward pass computes again, and so the forward pass does not save:
    quantized weights, views, element-wise results of what is saved anyway, and
    what lies within a `husk.checkpoint`.

    Examples: [split-backward.mlir](../../test/Dialect/Husk/Transforms/split-backward.mlir).
  }];
  let options = [
    ListOption<"tangents", "tangents", "unsigned",
               "The numbers of the outputs that have got a gradient">];
  let statistics = [Statistic<"numSaved", "saved", "Values saved for backward">];
}

def RemoveMutationPass : Pass<"husk-remove-mutation", "::mlir::func::FuncOp"> {
  let summary = "Rewrite in-place arithmetic on temporaries as plain arithmetic";
  let description = [{
    `y.add_(b)` becomes `y + b` where `y` belongs to the function and no other
    view of it is used afterwards. Recognition then needs to know one spelling.

    Examples: [remove-mutation.mlir](../../test/Dialect/Husk/Transforms/remove-mutation.mlir).
  }];
  let statistics = [Statistic<"numRewritten", "rewritten", "In-place ops rewritten">];
}

def SplitBatchesPass : Pass<"husk-split-batches", "::mlir::func::FuncOp"> {
  let summary = "Give each matrix in a batch of quantized weights its own product";
  let description = [{
    A `bmm` or `baddbmm` whose weight is a stack of different matrices, such as
    experts, becomes a `stack` of `mm` ops, which fusion then treats one by one.

    Examples: [split-batches.mlir](../../test/Dialect/Husk/Transforms/split-batches.mlir).
  }];
  let options = [Option<"maxBatch", "max-batch", "int64_t", "64",
                        "The most matrices that a batch is split into">];
}

def RouteProductsPass : Pass<"husk-route-products", "::mlir::func::FuncOp"> {
  let summary = "Make a grouped product of each product with experts that a router picks";
  let description = [{
    A `bmm` or `baddbmm` with `weights[indices]` copies a matrix for each index. If the weights are
    quantized, it becomes a sort of the rows by their indices, and a `husk::grouped_mm` with
    all the weights, which fusion knows. The indexing may also come before the weights are
    decoded, as in `codes[indices] * scales[indices]`, and an `einsum` may give each row
    several matrices, and sum their products.

    The operators that transformers puts in the place of `aten::_grouped_mm` become
    `husk::grouped_mm` too, for any weight, so that a program does not need that library.

    Examples: [route-products.mlir](../../test/Dialect/Husk/Transforms/route-products.mlir).
  }];
}

def DistributeProductsPass : Pass<"husk-distribute-products", "::mlir::func::FuncOp"> {
  let summary = "Give each term and each factor of a quantized weight its own product";
  let description = [{
    Where a weight is a sum with a low-rank term, has been rotated by a product with a
    matrix, or has had a few elements patched, the activations go through the same steps
    instead. What is left of the weight is then one that fusion knows.

    | Weight | Product |
    |---|---|
    | `q + a @ b` | `x @ q + (x @ a) @ b` |
    | `h @ q`, also block by block | `(x @ h) @ q` |
    | `p = index_put(q, ...)` | `x @ q + x @ (p - q)`, where the second weight is `husk.sparse` |

    `_scaled_mm` becomes an `mm` of its operands as floats, times its scales, and the
    operators of bitsandbytes become the ops that they stand for.

    Examples: [distribute-products.mlir](../../test/Dialect/Husk/Transforms/distribute-products.mlir).
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect"];
}

def ExpandProductsPass : Pass<"husk-expand-products", "::mlir::func::FuncOp"> {
  let summary = "Spell out the operators that hide a product with a quantized weight";
  let description = [{
    An operator such as `_weight_int4pack_mm` becomes the ops that decode its weight,
    and an `mm`. `_int_mm` on the CPU becomes an `mm` of `i32`. This is for tools that
    know only PyTorch's common operators, as ONNX's exporter does.

    Examples: [expand-products.mlir](../../test/Dialect/Husk/Transforms/expand-products.mlir).
  }];
}

def NormalizeIntegerProductsPass
    : Pass<"husk-normalize-integer-products", "::mlir::func::FuncOp"> {
  let summary = "Leave an integer weight no use but products with signed activations";
  let description = [{
    An `_int_mm` with unsigned activations takes them less 128, and adds 128 times
    the sums of the weight's columns. Where the program subtracts just that, as
    code for VNNI does, the two cancel.

    Other such sums on the CPU, which correct for a zero point of the activations,
    become the product with a row of ones. Once fused, it reads the same packed
    copy, and the program no longer needs the weight as it was.

    Examples: [normalize-integer-products.mlir](../../test/Dialect/Husk/Transforms/normalize-integer-products.mlir).
  }];
}

def FuseDequantMatmulPass : Pass<"husk-fuse-dequant-matmul", "::mlir::ModuleOp"> {
  let summary = "Turn products with quantized weights into husk.dequant_matmul";
  let description = [{
    An operand of a matrix product is a quantized weight if it is computed from
    integer or 8-bit inputs whose shapes are static, and from no activation. The
    pass follows it back through casts, arithmetic, selection, data movement and
    writes to the form `(codes - zero) * scale + offset`, and outlines what
    computes those four as the recipe of a `husk.pack`. A scale or a bias after
    the product is taken in. Operators that hide such a product, and whose meaning
    is known, become the same op. An embedding becomes `husk.dequant_rows`, and a grouped
    product `husk.routed_matmul`. A product with a gradient is `transposed`, so that it
    shares the packed copy of the forward pass.

    The module's `husk.layouts` gives each product its layout or its obstacle. The entry
    function's `husk.products` reports what was done. A weight whose values have no layout
    becomes the body of a `husk.decode`, if each of its elements has a formula.

    Examples: [fuse-dequant-matmul.mlir](../../test/Dialect/Husk/Transforms/fuse-dequant-matmul.mlir).
  }];
  let dependentDialects = ["::mlir::math::MathDialect", "::mlir::tensor::TensorDialect"];
  let statistics = [
    Statistic<"numFused", "fused", "Products fused">,
    Statistic<"numUnfused", "unfused", "Quantized products left unfused">];
}

def DropDeadOpsPass : Pass<"husk-drop-dead-ops", "::mlir::func::FuncOp"> {
  let summary = "Erase unused ops, and writes that nothing reads";
  let description = [{
    Unlike ordinary dead-code elimination, this also removes a temporary that is
    only ever filled, which is what fusion leaves of unpacking by slice assignment.

    Examples: [drop-dead-ops.mlir](../../test/Dialect/Husk/Transforms/drop-dead-ops.mlir).
  }];
  let options = [
    Option<"keepChecks", "keep-checks", "bool", "false",
           "Keep an unused op that may raise, and mark it as ordered">];
}

def ShareValuesPass : Pass<"husk-share-values", "::mlir::ModuleOp"> {
  let summary = "Compute once what is the same within a call, or in every call";
  let description = [{
    Erases a `husk.op` that repeats an earlier one, such as the mask of each layer.
    Marks as `constant` those that depend on no argument. Both apply only to small
    results that nothing writes to or keeps.

    Examples: [share-values.mlir](../../test/Dialect/Husk/Transforms/share-values.mlir).
  }];
  let statistics = [
    Statistic<"numShared", "shared", "Repeated ops erased">,
    Statistic<"numConstant", "constant", "Ops found to be constant">];
}

def OverwriteGradientsPass : Pass<"husk-overwrite-gradients", "::mlir::ModuleOp"> {
  let summary = "Let the backward op of a softmax write over its gradient";
  let description = [{
    It applies on the CPU, where nothing else uses that gradient. A language
    model's memory is at its peak in this op, with three tensors of logits.

    Examples: [overwrite-gradients.mlir](../../test/Dialect/Husk/Transforms/overwrite-gradients.mlir).
  }];
}

def CollapseViewsPass : Pass<"husk-collapse-views", "::mlir::ModuleOp"> {
  let summary = "Replace a chain of views by one view, or by none";
  let description = [{
    Applies where sizes are static, and the chain ends in all the elements of a
    contiguous temporary in their own order.

    Examples: [collapse-views.mlir](../../test/Dialect/Husk/Transforms/collapse-views.mlir).
  }];
}

def BoundAttentionPass : Pass<"husk-bound-attention", "::mlir::ModuleOp"> {
  let summary = "Make the cost of attention follow the filled length of its cache";
  let description = [{
    Attention that is not causal becomes `husk.attention`, which need not read the
    keys at the end that the mask hides from every query. On a GPU that is done
    only for the portable operator, and only with groups of heads. Keys and values
    whose heads were repeated for a group of queries are read in place, also by
    the operators that stay and that take such groups themselves.

    On the CPU, causal attention in `f32` becomes the op too. There the op also takes in what
    would copy a whole cache or mask first: a choice among the sequences of a cache, the scales of one
    in `i8`, and the floats that a mask of truths was turned into.

    Examples: [bound-attention.mlir](../../test/Dialect/Husk/Transforms/bound-attention.mlir).
  }];
}

def FuseEpiloguesPass : Pass<"husk-fuse-epilogues", "::mlir::ModuleOp"> {
  let summary = "Move a residual or an activation into the product before it";
  let description = [{
    A `husk.dequant_matmul` on the CPU takes over its only user, if that is an
    activation, or adds a tensor of the result's type to a product without a bias.
    An op that starts a longer chain is left to `--husk-fuse-elementwise`.

    Examples: [fuse-epilogues.mlir](../../test/Dialect/Husk/Transforms/fuse-epilogues.mlir).
  }];
}

def FuseElementwisePass : Pass<"husk-fuse-elementwise", "::mlir::ModuleOp"> {
  let summary = "Turn each chain of element-wise ops into a husk.map";
  let description = [{
    A chain has float arithmetic, activations, `softmax`, `layer_norm`, and sums,
    means, maxima and concatenations along the last dimension. That also covers
    norms that are written out, gated activations and rotary embeddings. Only its
    last op may have other users. Static views in front of the chain become
    offsets and strides.

    Examples: [fuse-elementwise.mlir](../../test/Dialect/Husk/Transforms/fuse-elementwise.mlir).
  }];
  let dependentDialects = ["::mlir::math::MathDialect", "::mlir::vector::VectorDialect"];
  let statistics = [Statistic<"numFused", "fused", "Ops fused">];
}

def GroupKernelsPass : Pass<"husk-group-kernels", "::mlir::ModuleOp"> {
  let summary = "Find the ops that a GPU can run in one launch";
  let description = [{
    Runs before `--husk-to-cuda`, once the weights are measured, and makes each of
    these a `husk.group`:

    - Up to four products of one input, if that may have 16 rows or fewer. A map that
      is their only use, such as a gate or a residual, joins them.
    - Up to eight maps and `aten::index_copy_`s that follow each other. They are
      independent, or each row reads the same row of an earlier result.

    Examples: [group-kernels.mlir](../../test/Dialect/Husk/Transforms/group-kernels.mlir).
  }];
  let statistics = [Statistic<"numSaved", "saved", "Launches saved">];
}

def MergeLaunchesPass : Pass<"husk-merge-launches", "::mlir::ModuleOp"> {
  let summary = "Run the products that share an input in one launch";
  let description = [{
    Runs after `--husk-to-cpu`. Launches with the same first input, such as those
    for queries, keys and values, move next to each other and get `with_next`. The
    threads then share out all their tasks, and wait for each other once.

    Examples: [merge-launches.mlir](../../test/Dialect/Husk/Transforms/merge-launches.mlir).
  }];
  let statistics = [Statistic<"numMerged", "merged", "Launches merged">];
}

def PlanMemoryPass : Pass<"husk-plan-memory", "::mlir::ModuleOp"> {
  let summary = "Give the temporaries of kernels buffers that outlast a call";
  let description = [{
    Runs after `--husk-to-cpu`. Each small `husk.alloc` of constant size that does
    not leave the program gets a `buffer`, which it shares with others of its type
    whose lifetimes do not overlap.

    Examples: [plan-memory.mlir](../../test/Dialect/Husk/Transforms/plan-memory.mlir).
  }];
  let statistics = [Statistic<"numBuffers", "buffers", "Buffers">];
}

def FreezeWeightsPass : Pass<"husk-freeze-weights", "::mlir::ModuleOp"> {
  let summary = "Make a program take its packed weights, and no longer their sources";
  let description = [{
    Runs last, for a program that is to be saved. Each `husk.pack` becomes an
    argument, and the arguments that nothing uses any more are dropped.

    Examples: [freeze-weights.mlir](../../test/Dialect/Husk/Transforms/freeze-weights.mlir).
  }];
}
