"""The state of PyTorch, apart from its arguments, that changes what a call does."""

import contextlib
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch

from husk._base import internals


class Ambient(NamedTuple):
    grad: bool
    inference: bool
    autocast: bool
    autocast_dtype: torch.dtype
    cuda_autocast: bool
    cuda_autocast_dtype: torch.dtype
    default_dtype: torch.dtype
    torch_function: bool
    function_modes: int
    faking: bool
    dispatch_modes: int
    transformed: bool
    #: The flags by which a composite, such as attention, chooses its operators.
    backends: tuple[bool, ...]


def current() -> Ambient:
    dispatch_modes = internals.count_dispatch_modes()
    faking = bool(dispatch_modes and internals.get_fake_mode())
    return Ambient(
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        internals.is_torch_function_enabled(),
        internals.count_function_modes(),
        faking,
        dispatch_modes - faking,
        internals.is_transformed(),
        tuple(map(operator.call, internals.BACKEND_FLAGS)),
    )


def function_modes(ambient: Ambient) -> list[object]:
    """These run only while tracing, so their state is guarded as an argument's is."""
    return [internals.get_function_mode(level) for level in range(ambient.function_modes)]


def restore(before: Ambient) -> None:
    """Undoes the settings that a function can change without a `with`."""
    torch.set_grad_enabled(before.grad)
    torch.set_autocast_enabled("cpu", before.autocast)
    torch.set_autocast_dtype("cpu", before.autocast_dtype)
    torch.set_autocast_enabled("cuda", before.cuda_autocast)
    torch.set_autocast_dtype("cuda", before.cuda_autocast_dtype)
    if torch.get_default_dtype() != before.default_dtype:
        torch.set_default_dtype(before.default_dtype)


@contextlib.contextmanager
def hiding_saved_tensor_hooks() -> Iterator[bool]:
    """Keeps what autograd saves from the caller's hooks, and says whether there are any."""
    if not (torch.is_grad_enabled() and internals.get_saved_tensor_hooks(False)):
        yield False
        return
    was_hidden = internals.hide_saved_tensor_hooks(True)
    try:
        yield True
    finally:
        internals.hide_saved_tensor_hooks(was_hidden)
