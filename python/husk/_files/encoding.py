"""Turns a Python value into a tree of JSON, and named plain tensors."""

import dataclasses
import enum
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import DisableTorchDispatch, DisableTorchFunction
from husk._base.native import native
from husk._base.objects import Entries, Key, is_a, is_buildable, is_literal, read_entries
from husk._files.classes import name_class
from husk._files.scalars import NO_SCALAR, encode_scalar
from husk._trace.tensors import is_wrapper
from husk.errors import FileError

#: How deep values may be nested.
MAX_DEPTH = 100
ENTRY_KINDS = ("items", "attributes", "slots")
PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclasses.dataclass(eq=False)
class Result:
    """Stands for a tensor or a number that a program will compute."""

    index: int
    is_number: bool


@dataclasses.dataclass(eq=False)
class Sketch:
    """Stands for an object that a program will make."""

    cls: type
    #: For a tensor, its values; or for a wrapper, a tensor with its sizes.
    data: Result | None = None
    is_wrapper: bool = False
    entries: Entries = dataclasses.field(default_factory=dict)


class Encoder:
    """It reads entries directly, and so runs none of the values' own code."""

    def __init__(self, is_signature: bool = False) -> None:
        """A signature leaves out what a program does not depend on: sharing, and gradients."""
        self._is_signature = is_signature
        #: Those with data of their own, which may still be of a subclass, and the `Result`s.
        self.tensors: dict[str, Any] = {}
        self.classes: dict[str, type] = {}
        #: The names that tensors are to have in the place of their paths.
        self.renamed: dict[str, str] = {}
        self._nodes: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._open: dict[int, str] = {}
        self._count = 0

    def encode(self, value: Any, path: str) -> Any:
        if (node := encode_scalar(value)) is not NO_SCALAR:
            return node
        if is_a(value, enum.Enum):
            is_member = value.name in type(value).__members__
            member = value.name if is_member else self.encode(value.value, path)
            return {"enum": self._name(type(value), path), "member": member}
        if is_a(value, type):
            return {"class": self._name(value, path)}
        if id(value) in self._open:
            raise _describe_cycle(value, self._open[id(value)], path)
        if id(value) in self._nodes:
            node = self._nodes[id(value)][1]
            self._count += 1
            return {"same": node.setdefault("id", self._count)}
        if len(self._open) > MAX_DEPTH:
            raise FileError(f"{path[:80]}... is nested more than {MAX_DEPTH} deep")

        self._open[id(value)] = path
        with DisableTorchFunction():
            node = self._encode_parts(value, path)
        del self._open[id(value)]
        if not (self._is_signature or is_a(value, (tuple, frozenset, slice))):
            self._nodes[id(value)] = value, node
        return node

    def _name(self, cls: type, path: str) -> str:
        if self.classes.setdefault(name := name_class(cls), cls) is not cls:
            raise FileError(f"{path} can't be stored, since two different classes are named {name}")
        return name

    def _add(self, tensor: Any, path: str) -> str:
        name = self.renamed.get(path, path)
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        return name

    def _encode_parts(self, value: Any, path: str) -> dict[str, Any]:
        cls = type(value)
        if cls is Result:
            return {"number" if value.is_number else "tensor": self._add(value, path)}
        if cls is Sketch:
            node = {"object": self._name(value.cls, path)}
            if value.data:
                node["like" if value.is_wrapper else "tensor"] = self._add(value.data, path)
            return node | self._encode_entries(value.cls, value.entries, path)
        if cls in (frozenset, slice):
            parts = value if cls is frozenset else (value.start, value.stop, value.step)
            return {cls.__name__: [self.encode(part, f"{path}[...]") for part in parts]}
        if cls is not tuple and (is_literal(value) or not is_buildable(value)):
            raise FileError(
                f"{path} can't be stored: a {cls.__name__} is neither data nor a plain object"
            )
        node = self._encode_tensor(value, path) if is_a(value, torch.Tensor) else {}
        if cls is not torch.Tensor and not (self._is_signature and cls in PLAIN):
            node["object"] = self._name(cls, path)
        entries = read_entries(value)
        if self._is_signature:
            entries.pop(Key("attribute", "_is_param"), None)
        return node | self._encode_entries(cls, entries, path)

    def _encode_tensor(self, tensor: torch.Tensor, path: str) -> dict[str, Any]:
        if native.has_custom_layout(tensor) or tensor.layout != torch.strided:
            raise FileError(f"{path} can't be stored: it is sparse, nested, or computes its sizes")
        if tensor._is_zerotensor():
            raise FileError(f"{path} can't be stored: it is a ZeroTensor; clone it first")
        node: dict[str, Any] = {}
        if is_wrapper(tensor) and (tensor.numel() or read_entries(tensor)):
            node["wrapper"] = {
                "dtype": encode_scalar(tensor.dtype)["torch"],
                "shape": list(tensor.size()),
                "strides": list(tensor.stride()),
                "offset": tensor.storage_offset(),
            }
            flags = {"conj": tensor.is_conj(), "neg": tensor.is_neg(), "meta": tensor.is_meta}
            node["wrapper"] |= {name: True for name, is_set in flags.items() if is_set}
        else:
            node["tensor"] = self._add(tensor, path)
        if tensor.requires_grad and not self._is_signature:
            node["requires_grad"] = True
        return node

    def _encode_entries(self, cls: type, entries: Entries, path: str) -> dict[str, Any]:
        node: dict[str, Any] = {}
        prefix = f"{path}." if path else ""
        # Items come first, so that a tensor that is also an attribute is named by its key.
        for (kind, name), value in sorted(entries.items(), key=lambda e: e[0].kind != "item"):
            if kind == "slot":
                name = name.__name__
            step = name if type(name) in (str, int) else len(node.get("items", ()))
            key = self.encode(name, f"a key of {path}")
            held = self.encode(value, f"{prefix}{step}")
            is_listed = kind == "item" and not issubclass(cls, dict)
            entry = (key if issubclass(cls, set) else held) if is_listed else [key, held]
            node.setdefault(f"{kind}s", []).append(entry)
        return node


def list_entries(node: dict[str, Any], kind: str) -> list[list[Any]]:
    """The key and the value of each. An item that was stored without a key gets its position."""
    # A node is never a list, so only a pair is.
    return [own if type(own) is list else [at, own] for at, own in enumerate(node.get(kind, ()))]


def _describe_cycle(value: Any, outer: str, inner: str) -> FileError:
    message = f"{outer or 'the state'} can't be stored, since it holds itself as {inner}"
    if is_a(value, torch.Tensor):
        message += "; swap_tensors(t, Wrapper(t)) does that, so wrap t.detach() instead"
    return FileError(message)


def make_plain(tensor: torch.Tensor) -> torch.Tensor:
    """The data of `tensor`, past its class."""
    with DisableTorchFunction(), DisableTorchDispatch():
        return internals.make_subclass(torch.Tensor, tensor)
