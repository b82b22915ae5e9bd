"""Guards on the mutable objects that have no entries, such as NumPy arrays."""

import array
import contextlib
import contextvars
import dataclasses
import functools
import gc
import itertools
import operator
import pickle
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from husk._base.objects import Opaque, is_a, native_base
from husk._trace import purity
from husk._trace.literals import BY_VALUE


@dataclasses.dataclass
class Probe:
    path: str
    read: Callable[[], object]
    expected: object
    #: Gives the object that state again, for a trace that is undone.
    restore: Callable[[], object] = lambda: None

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


def is_known(value: object) -> bool:
    """Whether the methods of `value` are judged one by one, or its class has only pure ones."""
    return (
        is_a(value, Opaque)
        or purity.is_known_class(native_base(type(value)))
        or (
            type(value).__name__ == "cython_function_or_method"
            and str(getattr(value, "__module__", "")).startswith("numpy")
        )
    )


def _read_fields(value: Any, fields: list[Any]) -> list[Any]:
    found: list[Any] = [None] * len(fields)
    for position, field in enumerate(fields):
        with contextlib.suppress(Exception):  # A closed file has no name, say.
            held = field(value)
            found[position] = held if type(held) in BY_VALUE else None
    return found


def _list_fields(cls: type) -> list[Any]:
    """What code can read of an object that is written in C, without calling a method."""
    kinds = types.GetSetDescriptorType, types.MemberDescriptorType
    members = (
        member for base in cls.__mro__ for name, member in vars(base).items() if name[0] != "_"
    )
    return [member.__get__ for member in members if type(member) in kinds] + [len] * hasattr(
        cls, "__len__"
    )


def _has_buffer(value: Any) -> bool:
    try:
        memoryview(value).release()
    except (TypeError, ValueError):
        return False
    return type(value).__hash__ is None or not is_known(value) or type(value) is memoryview


def _write_contents(value: Any, contents: dict[str, Any]) -> None:
    vars(value).clear()
    vars(value).update(contents)


def _write_array(value: Any, old: Any) -> None:
    if value.shape != old.shape:
        value.resize(old.shape, refcheck=False)
    value[...] = old


def _write_buffer(value: Any, old: bytes) -> None:
    if is_a(value, bytearray):
        value[:] = old
    elif is_a(value, array.array):
        value[:] = array.array(value.typecode, old)
    else:
        memoryview(value).cast("B")[:] = old


def _write_fields(value: Any, fields: list[Any], old: list[Any]) -> None:
    for field, held, now in zip(fields, old, _read_fields(value, fields), strict=True):
        if held != now and field is not len:
            with contextlib.suppress(AttributeError, TypeError):  # It follows from the others.
                field.__self__.__set__(value, held)


def make_probe(value: Any, path: str) -> Probe | None:
    numpy, random = sys.modules.get("numpy"), sys.modules.get("numpy.random")
    read: Callable[[], Any]
    restore: Callable[[], object]
    if numpy and is_a(value, numpy.ndarray):
        read = lambda: (value.shape, value.dtype, value.tobytes())  # noqa: E731
        restore = functools.partial(_write_array, value, value.copy())
    elif random and is_a(value, random.RandomState):
        read = lambda: pickle.dumps(value.get_state(legacy=False))  # noqa: E731
        restore = functools.partial(value.set_state, value.get_state(legacy=False))
    elif random and is_a(value, (random.Generator, random.BitGenerator)):
        bits = getattr(value, "bit_generator", value)
        read = lambda: pickle.dumps(bits.state)  # noqa: E731
        restore = functools.partial(setattr, bits, "state", bits.state)
    elif _has_buffer(value):
        read = functools.partial(_read_fields, value, [lambda own: memoryview(own).tobytes()])
        restore = functools.partial(_write_buffer, value, *read())
    elif is_a(value, contextvars.ContextVar):
        read = functools.partial(_read_identities, value)
        return Probe(path, read, read())  # A trace that is undone runs in a context of its own.
    elif (contents := _list_contents(value)) is not None:
        read = functools.partial(_read_identities, value)
        restore = functools.partial(_write_contents, value, contents)
    elif not is_known(value) and (fields := _list_fields(type(value))):
        read = functools.partial(_read_fields, value, fields)
        restore = functools.partial(_write_fields, value, fields, read())
    else:
        return None
    return Probe(path, read, read(), restore)


def make_cache_probe(cache: Any, path: str) -> Probe | None:
    """Holds while a `functools.cache` still has all that it has now."""
    # Its own dictionary is the last that it shows, and the one with its results comes before.
    entries = [held for held in gc.get_referents(cache) if type(held) is dict][-2]
    kept = [*entries, *entries.values()]

    def read() -> bool:
        count = len(kept) // 2
        now = itertools.chain(
            itertools.islice(entries, count), itertools.islice(entries.values(), count)
        )
        return len(entries) >= count and all(map(operator.is_, kept, now))

    return Probe(path, read, True) if kept else None
