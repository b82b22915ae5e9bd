"""The state of PyTorch, apart from its arguments, that changes what a call does."""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

_BACKENDS = [
    getattr(torch._C, f"_get_{name}_enabled")
    for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp", "cudnn", "mkldnn")
]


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


def is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def current() -> Ambient:
    dispatch_modes = torch._C._len_torch_dispatch_stack()
    faking = bool(
        dispatch_modes and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    )
    return Ambient(
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda"),
        torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        torch._C._is_torch_function_enabled(),
        torch._C._len_torch_function_stack(),
        faking,
        dispatch_modes - faking,
        is_transformed(),
        tuple(map(operator.call, _BACKENDS)),
    )


def function_modes(ambient: Ambient) -> list[object]:
    """These run only while tracing, so their state is guarded as an argument's is."""
    return [torch._C._get_function_stack_at(level) for level in range(ambient.function_modes)]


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
    autograd: Any = torch._C._autograd
    if not (torch.is_grad_enabled() and autograd._top_saved_tensors_default_hooks(False)):
        yield False
        return
    was_hidden = autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield True
    finally:
        autograd._saved_tensors_hooks_set_tracing(was_hidden)
