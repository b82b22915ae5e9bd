"""Finds out whether the trace for general sizes also serves the sizes 0 and 1."""

from collections.abc import Iterator
from typing import Any

import torch

from husk._calling.signature import Range
from husk._exported.plain import PlainProgram, Tensors
from husk._files.encoding import make_plain
from husk._files.variants import Examples, Variant

#: An input, a dimension of it, and a size.
Size = tuple[str, int, int]
_SCALES = (1, 3, 10, 100)


def find_refused_sizes(
    general: Variant, others: Iterator[Variant], examples: Examples
) -> list[Size]:
    refused: list[Size] = []
    program, seen = None, _list_small(general, examples)
    for variant in others:
        small = [size for size in _list_small(variant, examples) if size not in seen]
        if small and not set(small) & set(refused):
            program = program or PlainProgram(general)
            if not _agree(program, PlainProgram(variant), variant):
                refused += small
    return refused


def _list_small(variant: Variant, examples: Examples) -> list[Size]:
    return [
        (name, dim, actual)
        for name, tensor in variant.inputs.items()
        for dim, actual in enumerate(make_plain(tensor).shape)
        if isinstance(examples.sizes[name][dim], Range) and actual < 2
    ]


def _agree(general: PlainProgram, own: PlainProgram, variant: Variant) -> bool:
    """On the example, and on random values of several magnitudes."""
    example = {name: make_plain(tensor) for name, tensor in variant.inputs.items()}
    generator = torch.Generator().manual_seed(0)

    def draw(like: torch.Tensor, scale: int) -> torch.Tensor:
        if like.is_floating_point() or like.is_complex():
            return torch.randn(like.shape, generator=generator).mul(scale).to(like)
        return torch.randint(scale + 1, like.shape, generator=generator).to(like)

    drawn = [{name: draw(t, scale) for name, t in example.items()} for scale in _SCALES]
    # Where integers are indices, few draws are valid, and the floats must not go untried.
    floats = (
        {n: own[n] if t.is_floating_point() else t for n, t in example.items()} for own in drawn
    )
    is_mixed = len({t.is_floating_point() for t in example.values()}) > 1
    for inputs in (example, *drawn, *(floats if is_mixed else ())):
        try:
            expected = _observe(own, inputs)
        except (RuntimeError, IndexError):
            continue  # The model does not take these values.
        try:
            actual = _observe(general, inputs)
        except (RuntimeError, IndexError, ZeroDivisionError):
            continue  # It refuses them by itself.
        shared = actual.keys() & expected.keys()
        if not all(_is_close(actual[key], expected[key]) for key in shared):
            return False
        if _list_constants(general.returns, actual) != _list_constants(own.returns, expected):
            return False
    return True


def _observe(program: PlainProgram, inputs: Tensors) -> dict[Any, Any]:
    """The outputs, and the inputs and the state afterwards."""
    given, stored = {name: t.clone() for name, t in inputs.items()}, program.store()
    with torch.random.fork_rng({t.device for t in inputs.values() if t.is_cuda}):
        torch.manual_seed(0)
        outputs = program.run(given, stored, checks=False)
    return (
        outputs
        | {("input", n): t for n, t in given.items()}
        | {k: stored[k] for k in program.state}
    )


def _list_constants(tree: Any, outputs: dict[Any, Any]) -> Any:
    """A number that the general trace computes is a constant in the other."""
    if type(tree) is list:
        return [_list_constants(part, outputs) for part in tree]
    if type(tree) is not dict:
        return tree
    if "number" in tree:
        return outputs[tree["number"]].item()
    if tree.get("object") == "torch.Size":
        return {"size": _list_constants(tree.get("items", []), outputs)}
    return {key: _list_constants(part, outputs) for key, part in tree.items()}


def _is_close(actual: Any, expected: Any) -> bool:
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        return True  # They are compared as constants.
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if actual.is_meta or not actual.numel():
        return True
    if not (actual.is_floating_point() or actual.is_complex()):
        return bool(actual.equal(expected))
    slack = max(2 * torch.finfo(actual.dtype).eps, 1e-4)
    actual, expected = (
        t.to(torch.complex128 if t.is_complex() else torch.float64) for t in (actual, expected)
    )
    scale = float(expected.abs().nan_to_num(0, 0).max())
    return bool(actual.isclose(expected, 0, slack * scale, equal_nan=True).all())
