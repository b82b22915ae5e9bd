"""The kernels of a layer that are no products, beside PyTorch's operators."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import husk
from bench.gpu.machine import Machine
from bench.gpu.products import MAX_ERROR
from bench.gpu.weights import BF16, find_error
from bench.timing import print_table

_HEADS, _SHARED_HEADS, _WIDTH = 32, 8, 128


def _attend(keys: Tensor, values: Tensor, mask: Tensor, query: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)


def _normalize(weight: Tensor, residual: Tensor, x: Tensor) -> Tensor:
    own = (x + residual).float()
    return weight * (own * torch.rsqrt(own.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def _compare(
    machine: Machine, function: Callable[..., Tensor], copies: list[list[Tensor]], x: Tensor
) -> dict[str, float | None]:
    """Microseconds. `function` takes one of the `copies`, and then `x`."""
    program = husk.export(function, (*copies[0], x))
    if not find_error(program(*copies[0], x), function(*copies[0], x)) <= MAX_ERROR:
        raise RuntimeError(f"{function.__name__} gives a wrong result")
    return {
        name: machine.time([functools.partial(call, *own) for own in copies], x)
        for name, call in (("Husk", program), ("eager", function))
    }


def run(machine: Machine) -> dict[str, Any]:
    randn = functools.partial(torch.randn, dtype=BF16, device=machine.device)
    context, results = 64 if machine.simulates else 32768, {}
    for filled in (context // 64, context // 8, context):
        mask = torch.arange(context, device=machine.device)[None] < filled
        count = min(machine.count_copies(4 * _SHARED_HEADS * _WIDTH * filled), 16)
        caches = [[*randn(2, 1, _SHARED_HEADS, context, _WIDTH), mask] for _ in range(count)]
        results[f"attention over {filled} of {context} keys"] = _compare(
            machine, _attend, caches, randn(1, _HEADS, 1, _WIDTH)
        )
    for rows in (1, 4 if machine.simulates else 512):
        results[f"a residual and a norm, {rows} x 4096"] = _compare(
            machine, _normalize, [[randn(4096), randn(rows, 4096)]], randn(rows, 4096)
        )
    table = [
        [name, *(f"{t:.1f}" if t else "ran" for t in own.values())] for name, own in results.items()
    ]
    print_table("Microseconds, in bfloat16", [["", "Husk", "eager"], *table])
    return results
