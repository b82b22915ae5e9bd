"""The tensors of a saved program, each under one name."""

import zlib
from typing import Any

import torch

from husk._base import internals
from husk._base.dtypes import describe
from husk._base.schema import StoredTensor
from husk._files.encoding import make_plain

#: The runtime checks the tensors whose names start so at every load.
CHECKED = "husk."
CODE, ATTACHMENT = "husk.code.", "husk.attachment."
_CACHE_LINE = 64


def identify_storage(tensor: torch.Tensor) -> int:
    return internals.storage_address(make_plain(tensor))  # type: ignore[no-any-return]


class Contents:
    def __init__(self, changing: set[int]) -> None:
        """`changing` identifies the storages that some entry point changes."""
        self._changing = changing
        self.tensors: dict[str, torch.Tensor] = {}
        self.packed: list[str] = []
        self.state: list[str] = []
        self._names: dict[int, tuple[Any, str]] = {}

    def add(self, tensor: torch.Tensor, path: str) -> str:
        if id(tensor) not in self._names:
            name = self._insert(make_plain(tensor), path)
            self._names[id(tensor)] = tensor, name
            if identify_storage(tensor) in self._changing:
                self.state.append(name)
        return self._names[id(tensor)][1]

    def add_packed(self, packed: torch.Tensor, path: str) -> str:
        if id(packed) not in self._names:
            self.packed.append(name := self._insert(pad_packed(packed), path))
            self._names[id(packed)] = packed, name
        return self._names[id(packed)][1]

    def add_code(self, code: bytes) -> str:
        name = f"{CODE}{sum(name.startswith(CODE) for name in self.tensors)}"
        self.tensors[name] = _from_bytes(code)
        return name

    def attach(self, name: str, data: bytes) -> None:
        self.tensors[ATTACHMENT + name] = _from_bytes(zlib.compress(data))

    def take_zeros(self) -> tuple[StoredTensor, ...]:
        """Removes the state that is all zeros, as an empty cache is, and describes it."""
        storages = [identify_storage(self.tensors[name]) for name in self.state]
        zeros = []
        for name, storage in zip(self.state, storages, strict=True):
            tensor = self.tensors[name]
            is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
            if (
                is_plain
                and storages.count(storage) == 1
                and not tensor.view(-1).view(torch.uint8).any()
            ):
                zeros.append(StoredTensor(name=name, type=describe(tensor)))
                del self.tensors[name]
        return tuple(zeros)

    def _insert(self, tensor: torch.Tensor, path: str) -> str:
        name = path.encode(errors="backslashreplace").decode() or "constant"
        name = "_" * name.startswith((CHECKED, "__metadata__")) + name
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        return name


def pad_packed(packed: torch.Tensor) -> torch.Tensor:
    padding = -packed.numel() % _CACHE_LINE
    return torch.nn.functional.pad(packed, (0, padding)) if padding else packed


def to_bytes(tensor: torch.Tensor) -> bytes:
    data = bytearray(tensor.numel())
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return bytes(data)


def _from_bytes(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
