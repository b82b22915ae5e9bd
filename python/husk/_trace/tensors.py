"""Questions about tensors. Ask them with `__torch_function__` turned off."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from husk._base import internals
from husk._base.native import native
from husk._base.objects import SYMBOLIC, is_a
from husk._trace.patches import find_member
from husk._trace.snapshot import PLAIN, FakeTensor
from husk.errors import UnsupportedError

PROTOCOLS = ("__torch_function__", "__torch_dispatch__")
_TURNED_OFF = (internals.disabled_torch_function, internals.disabled_torch_dispatch)


def allocate_like(like: torch.Tensor, device: str | torch.device) -> torch.Tensor:
    return torch.empty_strided(like.size(), like.stride(), dtype=like.dtype, device=device)


def fill_like(like: torch.Tensor, device: str | torch.device, value: int) -> torch.Tensor:
    """Its elements may overlap."""
    made = allocate_like(like, device)
    if not made.is_meta:
        made.new_empty(0).set_(made.untyped_storage()).fill_(value)
    return made


def is_handler(member: object) -> bool:
    """Whether `member`, under the name of a protocol, takes part in it."""
    return member is not None and not any(member is off for off in _TURNED_OFF)


def has_dispatch(cls: type) -> bool:
    return cls not in PLAIN and is_handler(find_member(cls, "__torch_dispatch__")[1])


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether `tensor` has a `__torch_dispatch__` in the place of data."""
    return has_dispatch(type(tensor)) and not native.has_data(tensor)


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    if native.is_hollow(a) or native.is_hollow(b):  # PyTorch would ask for their memory.
        return bool(internals.storage_address(a) == internals.storage_address(b))
    return internals.is_alias_of(a, b)  # type: ignore[no-any-return]


def count_bytes(values: Iterable[Any]) -> int:
    """The memory of the tensors among `values`, in which a storage counts once."""
    held = (v for v in values if is_a(v, torch.Tensor) and has_plain_layout(v))
    storages = (torch.Tensor.untyped_storage(tensor) for tensor in held if native.has_data(tensor))
    return sum({internals.identify_storage(own): own.nbytes() for own in storages}.values())


def is_index_vector(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.int64 and tensor.dim() <= 1


def has_plain_layout(tensor: torch.Tensor) -> bool:
    return (
        not (native.has_custom_layout(tensor) or tensor.is_nested)
        and tensor.layout == torch.strided
    )


def check_supported(tensor: torch.Tensor, path: str) -> None:
    if native.has_custom_layout(tensor):
        raise UnsupportedError(f"{path} gets its sizes or strides from its __torch_dispatch__")
    is_elsewhere = not (tensor.is_cpu or tensor.is_cuda)
    if is_elsewhere and type(tensor) is not FakeTensor and native.has_data(tensor):
        raise UnsupportedError(f"{path} is on {tensor.device}, and not on the CPU or a CUDA GPU")


def leaves(value: Any) -> Iterator[Any]:
    """The tensors and symbolic numbers in nested tuples, lists and dicts."""
    if is_a(value, (torch.Tensor, *SYMBOLIC)):
        yield value
    elif is_a(value, (tuple, list)) or type(value) is dict:
        for item in value.values() if type(value) is dict else value:
            yield from leaves(item)


def find_tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if is_a(leaf, torch.Tensor)]
