"""Guards on the mutable objects that have no entries, such as NumPy arrays."""

import array
import contextvars
import dataclasses
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from husk._objects import is_a


@dataclasses.dataclass
class Probe:
    path: str
    read: Callable[[], object]
    expected: object

    def holds(self) -> bool:
        return self.read() == self.expected


def _list_contents(value: Any) -> dict[str, Any] | None:
    """What the running thread sees in a thread-local object or a context variable."""
    if is_a(value, contextvars.ContextVar):
        return {"": value.get(None)}
    return dict(vars(value)) if is_a(value, threading.local) else None


def find_contents(value: Any) -> list[Any]:
    return list((_list_contents(value) or {}).values())


def _read_identities(value: Any) -> object:
    # An object follows its `id`, to keep that from being used again.
    return [(name, id(held), held) for name, held in (_list_contents(value) or {}).items()]


def make_probe(value: Any, path: str) -> Probe | None:
    numpy = sys.modules.get("numpy")
    read: Callable[[], object]
    if numpy and is_a(value, numpy.ndarray):
        read = lambda: (value.shape, value.dtype, value.tobytes())  # noqa: E731
    elif is_a(value, (bytearray, array.array)):
        read = functools.partial(bytes, value)
    elif _list_contents(value) is not None:
        read = functools.partial(_read_identities, value)
    else:
        return None
    return Probe(path, read, read())
