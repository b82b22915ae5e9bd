"""The classes that a file may name."""

import collections
import contextlib
import dataclasses
import enum
import functools
import importlib
import sys
import types
from collections.abc import Iterable

import torch

import husk.formats  # noqa: F401 (It lists its classes among PyTorch's safe ones.)
from husk.errors import HuskError

_BUILT_IN = (
    *(bool, int, float, complex, str, bytes, tuple, list, dict, set, frozenset),
    *(collections.OrderedDict, collections.defaultdict, collections.Counter, types.SimpleNamespace),
    *(torch.Tensor, torch.nn.Parameter, torch.Size),
    *(cls for cls in vars(torch.return_types).values() if isinstance(cls, type)),
)
#: Importing these defines torchao's tensor classes.
_TORCHAO_MODULES = (
    "torchao.quantization",
    "torchao.prototype.mx_formats.nvfp4_tensor",
    "torchao.prototype.quantization.int4",
)


def name_class(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def shorten(name: str) -> str:
    return name.rpartition(".")[2]


class Classes:
    """Finds a class by its name, and never imports what that name says."""

    def __init__(self, given: Iterable[type]) -> None:
        if isinstance(given, (type, str)):
            raise HuskError(f"classes must be a list of classes, not {given!r}")
        self._given = list(dict.fromkeys(given))
        if others := [cls for cls in self._given if not isinstance(cls, type)]:
            raise HuskError(f"classes must be a list of classes, but has {others[0]!r}")
        self._known = {name_class(cls): cls for cls in _BUILT_IN}
        for entry in torch.serialization.get_safe_globals():
            cls, name = entry if isinstance(entry, tuple) else (entry, None)
            if isinstance(cls, type):
                self._known[name or name_class(cls)] = cls
        self._known.update((name_class(cls), cls) for cls in self._given)

    def find(self, name: str) -> type | None:
        if found := self._known.get(name) or _find_in_torchao(name):
            return found
        # The class may have been in __main__ when the file was written.
        moved = [cls for cls in self._given if cls.__name__ == shorten(name)]
        return moved[0] if len(moved) == 1 else None


@functools.cache
def _import_torchao() -> None:
    for module in _TORCHAO_MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def _find_in_torchao(name: str) -> type | None:
    if not name.startswith("torchao."):
        return None
    _import_torchao()
    module, _, own = name.rpartition(".")
    cls = vars(sys.modules[module]).get(own) if module in sys.modules else None
    if not isinstance(cls, type) or name_class(cls) != name:
        return None
    is_data = issubclass(cls, (torch.Tensor, enum.Enum, tuple)) or dataclasses.is_dataclass(cls)
    return cls if is_data else None
