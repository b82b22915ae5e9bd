"""Records assignments to the built-in attributes of tensors, which call no operator."""

from collections.abc import Callable
from typing import Any

import torch

from husk._base.objects import is_a
from husk._trace import ir
from husk._trace.facts import check_tensor
from husk._trace.tensors import has_dispatch
from husk._trace.values import Values
from husk.errors import UnsupportedError


def _keep_guard(values: Values, tensor: torch.Tensor, name: str) -> None:
    """Takes the guard on an input before the input changes."""
    if not values.recorder.is_live or has_dispatch(type(tensor)):
        raise UnsupportedError(f"the program sets Tensor.{name}")
    values.value_of(tensor)
    if node := values.snapshot.find(tensor):
        node.check = node.check or check_tensor(node, checks_offset=False)
        values.recorder.has_effects = True


def before_requires_grad(values: Values, tensor: torch.Tensor, wanted: object) -> None:
    """The change itself is recorded at the next use of `tensor`."""
    with values.recorder.paused():
        if values.snapshot.find(tensor) and tensor.requires_grad != wanted:
            _keep_guard(values, tensor, "requires_grad")
            if (binding := values.find(tensor)) and binding.is_given and tensor.is_leaf:
                binding.is_given, binding.is_leaf = False, tensor.requires_grad


def set_data(values: Values, tensor: torch.Tensor, source: Any, write: Callable[[], None]) -> None:
    recorder = values.recorder
    with recorder.paused():
        _keep_guard(values, tensor, "data")
        binding = values.find(tensor)
        is_plain = is_a(source, torch.Tensor) and not has_dispatch(type(source))
        if not (binding and is_plain and source.dtype == tensor.dtype):
            raise UnsupportedError("the program sets Tensor.data to another kind of tensor")
        # The tensor itself must change, and not an alias that stands for it.
        operands = [values.unwrap(binding.value), values.data_of(source)]
        binding.data = None
    write()
    if not recorder.refusal:
        with recorder.paused():
            tail = f") writes [0]{ir.signature(operands, [])}"
            recorder.emit(['husk.op "aten::set_data"(', operands, tail])
            values.retype(tensor, operands[1])
