"""Runs PyTorch's own samples of operators and modules through husk.jit, forward and backward."""

import argparse
import collections
import copy
import functools
import itertools
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as samples_of_ops
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import husk

Case = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
#: Their results are memory that nothing has written.
_UNDEFINED = ("empty", "resize_")
_CODES = torch.ones(2, 2, dtype=torch.int8)
INFOS = {
    **{f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in samples_of_ops.op_db},
    **{module.name: module for module in module_db},
}


def _list_cases(info: Any) -> Iterator[Case]:
    if hasattr(info, "module_cls"):
        for sample in info.module_inputs_func(info, "cpu", torch.float32, True, True):
            if call := sample.forward_input:
                made = sample.constructor_input
                yield info.module_cls(*made.args, **made.kwargs), call.args, call.kwargs
        return
    supported = info.supported_dtypes("cpu")
    for dtype in [own for own in (torch.float32, torch.int64, *supported) if own in supported][:1]:
        has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        for sample in info.sample_inputs("cpu", dtype, requires_grad=has_gradient):
            yield info.op, (sample.input, *sample.args), sample.kwargs


def _vary(tensor: torch.Tensor, factor: float) -> torch.Tensor:
    """A copy with the same strides, whose floats are scaled."""
    is_float, is_dense = (
        tensor.is_floating_point() or tensor.is_complex(),
        tensor.layout == torch.strided,
    )
    varied = copy.deepcopy(tensor.detach()) if is_dense else tensor.detach().clone()
    if is_float and is_dense and tensor.element_size() > 1:
        varied.new_empty(0).set_(varied.untyped_storage()).mul_(factor)
    return varied.requires_grad_(tensor.requires_grad)


def _use_codes(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """With these, Husk compiles the backward pass. Without them it leaves that to autograd."""
    _CODES.float()
    return function(*args, **kwargs)


def _observe(function: Any, owner: Any, arguments: Any, factor: float) -> list[Any]:
    """The results, the gradients and the state; or the class of the error."""
    args, kwargs = tree_map_only(torch.Tensor, functools.partial(_vary, factor=factor), arguments)
    state = list(owner.state_dict(keep_vars=True).values()) if hasattr(owner, "state_dict") else []
    inputs = [t for t in (*tree_leaves((args, kwargs)), *state) if torch.is_tensor(t)]
    torch.manual_seed(0)
    try:
        results = tree_leaves(function(*args, **kwargs))
        outputs = [t for t in results if torch.is_tensor(t) and t.requires_grad]
        if outputs and (wanted := [t for t in inputs if t.requires_grad]):
            tangents = [torch.randn(t.shape).to(t.dtype) for t in outputs]
            results += torch.autograd.grad(outputs, wanted, tangents, allow_unused=True)
    except Exception as error:
        return [type(error).__name__]
    return [*results, *inputs]


def _compare(actual: list[Any], expected: list[Any]) -> None:
    assert len(actual) == len(expected), f"{actual[:1]} for {expected[:1]}"
    for mine, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, (torch.Tensor, float, complex)):
            if torch.is_tensor(theirs) and theirs.element_size() == 1:
                mine, theirs = mine.float(), theirs.float()
            torch.testing.assert_close(mine, theirs, rtol=1e-3, atol=1e-4, equal_nan=True)
        else:
            assert mine == theirs, f"{mine} for {theirs}"


def judge(samples: int, name: str) -> tuple[str, str, str]:
    """Gives the entry, its verdict, and why."""
    torch.set_num_threads(1)
    # Random operators come in a wrapper that seeds them, which would end the trace.
    vars(samples_of_ops)["wrapper_set_seed"] = lambda op, *args, **kwargs: op(*args, **kwargs)
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        cases = list(itertools.islice(_list_cases(INFOS[name]), 200))
    if not cases or any(word in name for word in _UNDEFINED):
        return name, "left out", ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", husk.HuskWarning)
        chosen = cases[:: -(-len(cases) // samples)]
        for (function, *arguments), has_codes in itertools.product(chosen, (False, True)):
            twin = copy.deepcopy(function) if isinstance(function, torch.nn.Module) else function
            fast = husk.jit(functools.partial(_use_codes, twin) if has_codes else twin)
            for factor in (1, 0.9, 0.7):  # The trace, and two replays.
                expected = _observe(function, function, arguments, factor)
                try:
                    _compare(_observe(fast, twin, arguments, factor), expected)
                except (AssertionError, TypeError) as error:
                    return name, "wrong", f"with values times {factor}: {error}"
    return (name, "falls back", str(caught[0].message)) if caught else (name, "right", "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev sweep operators", description=__doc__)
    parser.add_argument("names", nargs="*", help="such as add or nn.Linear (default: all)")
    parser.add_argument("--samples", type=int, default=3, help="of each (default: 3)")
    arguments = parser.parse_args()
    counts: collections.Counter[str] = collections.Counter()
    with multiprocessing.get_context("spawn").Pool() as pool:
        work = functools.partial(judge, arguments.samples)
        for name, verdict, reason in pool.imap_unordered(work, arguments.names or INFOS):
            counts[verdict] += 1
            if reason:
                print(f"{name:40} {verdict:10} {' '.join(reason.split())[-250:]}", flush=True)
    print(f"torch {torch.__version__}: {dict(counts)}")
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
