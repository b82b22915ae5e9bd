"""Builds a Python value from what `Encoder` made of it. No constructor runs."""

import enum
from collections.abc import Mapping
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import DisableTorchFunction
from husk._base.objects import (
    Entries,
    Key,
    is_buildable_class,
    make_tuple,
    native_base,
    slots,
    write_entries,
)
from husk._files.classes import Classes, shorten
from husk._files.encoding import ENTRY_KINDS, MAX_DEPTH, list_entries
from husk._files.scalars import CONSTANTS, NO_SCALAR, decode_scalar
from husk.errors import FileError

_FIELDS = {"object", "tensor", "wrapper", "like", "requires_grad", "id", *ENTRY_KINDS}
_WRAPPER_FLAGS = {"dtype", "shape", "strides", "offset", "conj", "neg", "meta"}


class Fields(dict[Any, Any]):
    """Stands for an object whose class was not given. Its keys are also its attributes."""

    def __missing__(self, key: Any) -> Any:
        """By position, as the outputs of transformers allow."""
        if type(key) is not int:
            raise KeyError(key)
        return list(self.values())[key]

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


class Decoder:
    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        classes: Classes,
        device: torch.device,
        allows_unknown: bool = False,
    ) -> None:
        """`device` is for wrappers, which have no data to tell."""
        self._tensors, self._classes, self._device = tensors, classes, device
        self._allows_unknown = allows_unknown
        self._shared: dict[int, Any] = {}
        self._depth = 0
        #: The names of the tensors that it has taken.
        self.used: set[str] = set()

    def decode(self, node: Any, path: str) -> Any:
        if (value := decode_scalar(node)) is not NO_SCALAR:
            return value
        if self._depth > MAX_DEPTH + 1:
            raise FileError(f"{path[:80]}... is nested more than {MAX_DEPTH} deep")
        self._depth += 1
        value = self._decode_parts(node, path)
        self._depth -= 1
        if "id" in node and type(value) not in (tuple, frozenset):
            self._shared[node["id"]] = value
        return value

    def _decode_parts(self, node: Any, path: str) -> Any:
        match node:
            case {"same": number}:
                return self._shared[number]
            case {"number": name}:
                return self._take(name).item()
            case {"class": name}:
                return self._find(name, path) or name
            case {"enum": name, "member": member}:
                cls, member = self._find(name, path), self.decode(member, path)
                if cls and not issubclass(cls, enum.Enum):
                    raise FileError(f"{path} was an enum, and {name} is none")
                by_name = cls and type(member) is str
                return cls[member] if by_name else cls(member) if cls else member  # type: ignore[index]
            case {"frozenset": list(parts)}:
                return frozenset(self.decode(part, path) for part in parts)
            case {"slice": [_, _, _] as parts}:
                return slice(*(self.decode(part, path) for part in parts))
        _check_known(node, _FIELDS, path)
        if node.keys() <= {"tensor", "id"}:
            return self._take(node["tensor"])
        return self._decode_object(node, path)

    def _find(self, name: str, path: str) -> type | None:
        if (cls := self._classes.find(name)) or self._allows_unknown:
            return cls
        raise FileError(
            f"{path} needs the class {name}, which is not known to be safe; "
            f"pass classes=[{shorten(name)}]"
        )

    def _take(self, name: str) -> torch.Tensor:
        if name not in self._tensors:
            raise FileError(f"the tensor {name!r} is missing")
        self.used.add(name)
        return self._tensors[name]

    def _decode_object(self, node: dict[str, Any], path: str) -> Any:
        cls = self._find(node.get("object", "torch.Tensor"), path)
        prefix = f"{path}." if path else ""

        def decode_pair(pair: list[Any]) -> tuple[Any, Any]:
            key, held = pair
            key = self.decode(key, f"a key of {path}")
            return key, self.decode(held, f"{prefix}{key if type(key) in (str, int) else '...'}")

        items, attributes, slotted = (
            dict(map(decode_pair, list_entries(node, kind))) for kind in ENTRY_KINDS
        )
        if not cls:
            has_data = "tensor" in node
            plain = (
                self._take(node["tensor"]).detach()
                if has_data
                else Fields(items or attributes | slotted)
            )
            vars(plain).update(attributes | slotted)
            return plain

        is_tensor = not node.keys().isdisjoint(("tensor", "wrapper", "like"))
        if not is_buildable_class(cls) or is_tensor != issubclass(cls, torch.Tensor):
            raise FileError(f"{path} can't be built as a {cls.__name__}")
        entries: Entries = {}
        if issubclass(cls, tuple):
            value = make_tuple(cls, items.values())
        else:
            value = (
                self._make_tensor(cls, node, path) if is_tensor else native_base(cls).__new__(cls)
            )
            keys = items.values() if issubclass(cls, set) else items
            entries.update(zip((Key("item", key) for key in keys), items.values(), strict=True))
        if attributes and not cls.__dictoffset__:
            raise FileError(f"{path} has attributes, and a {cls.__name__} takes none")
        entries.update((Key("attribute", name), held) for name, held in attributes.items())
        by_name = {slot.__name__: slot for slot in reversed(slots(cls))}
        if unknown := slotted.keys() - by_name.keys():
            raise FileError(f"{path} has the slot {unknown.pop()!r}, which {cls.__name__} lacks")
        entries.update((Key("slot", by_name[name]), held) for name, held in slotted.items())
        write_entries(value, [], entries)
        return value

    def _make_tensor(self, cls: Any, node: dict[str, Any], path: str) -> Any:
        requires_grad = node.get("requires_grad", False)
        if "tensor" in node:
            return internals.make_subclass(cls, self._take(node["tensor"]), requires_grad)
        if "like" in node:
            like = self._take(node["like"])
            dtype, layout = like.dtype, (like.size(), like.stride(), like.storage_offset())
            flags = {"conj": like.is_conj(), "neg": like.is_neg()}
        else:
            flags = node["wrapper"]
            _check_known(flags, _WRAPPER_FLAGS, path)
            dtype = CONSTANTS[flags["dtype"]]
            layout = flags["shape"], flags["strides"], flags["offset"]
        device = torch.device("meta") if flags.get("meta") else self._device
        wrapper = internals.make_wrapper_subclass(
            cls, *layout, dtype=dtype, device=device, requires_grad=requires_grad
        )
        with DisableTorchFunction():
            internals.set_conj(wrapper, flags.get("conj", False))
            internals.set_neg(wrapper, flags.get("neg", False))
        return wrapper


def _check_known(node: dict[str, Any], known: set[str], path: str) -> None:
    if unknown := node.keys() - known:
        raise FileError(f"{path} has the unknown flag {unknown.pop()!r}; a newer Husk may know it")
