"""The sizes of results, for the operators whose own rules on fake tensors will not do."""

from collections.abc import Callable
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import OpOverload


def _pad_fake(tensor: torch.Tensor, padding: list[int], value: Any = 0) -> torch.Tensor:
    sizes = list(tensor.size())
    for position, added in enumerate(padding):
        sizes[-1 - position // 2] += added
    if tensor.is_contiguous():
        return tensor.new_empty(sizes)
    if not any(added > 0 for added in padding):  # Then it is a clone, which keeps the order.
        return tensor[tuple(map(slice, sizes))].clone()
    return torch.empty(
        sizes,
        dtype=tensor.dtype,
        device=tensor.device,
        memory_format=internals.suggest_memory_format(tensor),
    )


def _add_products(addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: Any) -> Any:
    return torch.bmm(a, b).add_(addend)


def _multiply_groups(
    rows: torch.Tensor,
    stack: torch.Tensor,
    offs: Any = None,
    bias: Any = None,
    out_dtype: Any = None,
) -> Any:
    is_aligned = stack.size(-1) * rows.element_size() % 16 == 0
    if (rows.dim(), stack.dim(), bias, out_dtype) != (2, 3, None, None) or not is_aligned:
        return torch._grouped_mm(rows, stack, offs, bias, out_dtype)
    return torch.mm(rows, stack[0])


#: PyTorch's own rules for these fix the sizes that they are given, or refuse symbolic ones or types
#: that the kernel takes.
_RULES: dict[OpOverload, Callable[..., Any]] = {
    torch.ops.aten.constant_pad_nd.default: _pad_fake,
    torch.ops.aten.baddbmm.default: _add_products,
    torch.ops.aten._grouped_mm.default: _multiply_groups,
}


def find_rule(func: OpOverload) -> Callable[..., Any]:
    """What to call in its place on fake tensors."""
    return _RULES.get(func, func)


def apply_rule(func: OpOverload, args: Any, kwargs: Any) -> Any:
    """For symbolic sizes, which some rules take only with the slower dispatcher."""
    try:
        return find_rule(func)(*args, **kwargs)
    except RuntimeError:
        with internals.enable_python_dispatcher():
            return find_rule(func)(*args, **kwargs)
