"""Puts into words what keeps a product from being fused, or a program from being captured."""

from typing import NamedTuple

from husk._base.schema import CaptureObstacle, Cause, Obstacle, Term


class Explanation(NamedTuple):
    problem: str
    advice: str = ""


_WRITTEN = "the program writes to the weight", "do that outside the compiled function"
_EXPLANATIONS: dict[Cause, tuple[str, ...]] = {
    Cause.TOO_MANY_VALUES: (
        "its codes take more than 256 values",
        "after unpacking or a lookup in one table, only multiply by scales and add offsets",
    ),
    Cause.NOT_FINITE: ("its {term} {is_} not finite", "keep infinity and NaN out of {it}"),
    Cause.COMPLEX: ("its codes are complex", "keep real and imaginary parts apart"),
    Cause.SMALL_GROUPS: (
        "its {term} is not constant over groups of at least 4 input features",
        "use larger groups, or apply this step in a product of its own",
    ),
    Cause.CANNOT_PACK: (
        "the weight can't be computed on the CPU, where it is packed ({detail})",
        "decode it with PyTorch's own operators",
    ),
    Cause.RESTLESS: (
        "the weight changes from call to call",
        "it will be packed again once it stays the same",
    ),
    Cause.OVERWRITTEN: _WRITTEN,
    Cause.WRITTEN: _WRITTEN,
    Cause.TRAINED_WEIGHT: (
        "the weight needs a gradient",
        "freeze it, or run under torch.no_grad()",
    ),
    Cause.TRAINED_PRODUCT: ("the product needs a gradient, and the backward pass is not compiled",),
    Cause.WEIGHT_ELSEWHERE: (
        "a part of the weight is neither on the CPU nor on a CUDA GPU",
        "move it there",
    ),
    Cause.INDICES_ELSEWHERE: (
        "the indices are on another device than the weight",
        "move them to {detail}",
    ),
    Cause.NO_KERNELS_FOR_DEVICE: ("there are kernels for the CPU and for CUDA only",),
    Cause.FROM_ANOTHER_PRODUCT: (
        "the weight is computed from another quantized product",
        "compute it ahead",
    ),
    Cause.CONJ_OR_NEG: ("an operand has a conj or neg bit", "resolve it first"),
    Cause.ACTIVATION_TYPE: ("the activations are not float32, bfloat16 or float16", "convert them"),
    Cause.EMPTY: ("the weight is empty",),
    Cause.ROWS_WITH_GAPS: ("the rows are not contiguous", "use torch.embedding"),
    Cause.LARGE_BATCH: (
        "the weight is a large batch of matrices, or one that is an argument of the call",
        "multiply by one matrix at a time",
    ),
    Cause.SYMBOLIC_FACTOR: ("alpha or beta is symbolic", "multiply by it afterwards"),
    Cause.UNUSUAL_OPERATOR: (
        "the operator has scales or a result of an unusual type",
        "call dequantize and linear in its place",
    ),
    Cause.UNKNOWN_OPERATOR: (
        "it goes into an operator that Husk does not know",
        "dequantize it in plain PyTorch, and call linear",
    ),
    Cause.UNKNOWN_USE: (
        "it reaches no product that Husk knows, or only through the call's own values",
    ),
    Cause.NOT_FIXED: (
        "the weight is an input or is written to, and a saved program packs its weights once",
    ),
    Cause.NO_VALUES: ("fake tensors have no values to pack",),
    Cause.OLD_GPU: ("the CUDA kernels need sm_80 or later, and {detail}",),
    Cause.FOREIGN_GPU: ("there are no kernels for AMD's GPUs",),
}
CAPTURE_OBSTACLES = {
    CaptureObstacle.READS_VALUES: "it reads the value of a tensor into Python",
    CaptureObstacle.RESIZES: "it resizes a tensor",
    CaptureObstacle.RECORDS_GRADIENTS: "it records gradients",
    CaptureObstacle.UNKNOWN_EFFECTS: "it calls an operator whose effects are unknown",
    CaptureObstacle.RETURNS_ARGUMENT: "it returns an argument, or a view of one",
    CaptureObstacle.LEAVES_GPU: "it computes with a tensor that is not on a GPU",
    CaptureObstacle.SEVERAL_GPUS: "it computes on more than one GPU",
}


def explain(obstacle: Obstacle) -> Explanation:
    is_, it = ("are", "them") if obstacle.term is Term.CODES else ("is", "it")
    words = {"term": obstacle.term.name.lower(), "is_": is_, "it": it, "detail": obstacle.detail}
    return Explanation(*(part.format_map(words) for part in _EXPLANATIONS[obstacle.cause]))
