"""Reads and writes the state of Python objects without running any of their code."""

import collections
import contextlib
import enum
import functools
import gc
import logging
import types
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from husk._base import internals
from husk._base.internals import (
    FakeTensor,
    FakeTensorMode,
    OperatorBase,
    OpOverloadPacket,
    TensorBase,
)
from husk._base.libraries import is_users

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Opaque:
    """The base of those of Husk's objects that a traced program can come across."""

    __slots__ = ()


# The built-in types whose whole state is entries, and which can be made anew from them.
_BUILDABLE = (
    object,
    list,
    dict,
    set,
    collections.OrderedDict,
    collections.defaultdict,
    types.SimpleNamespace,
    TensorBase,
)
# The built-in types that keep entries behind descriptors.
_FIELDS: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__code__", "__closure__", "__defaults__", "__kwdefaults__"),
    types.MethodType: ("__func__", "__self__"),
    types.CellType: ("cell_contents",),
    functools.partial: ("func", "args", "keywords"),
    collections.defaultdict: ("default_factory",),
    collections.deque: ("maxlen",),
}
#: Classes whose instances stand for themselves, whatever their dictionaries hold.
NAMES = (
    enum.Enum,
    logging.Logger,
    TypeVar,
    OperatorBase,
    OpOverloadPacket,
    FakeTensorMode,
)
# Most objects of a model are its modules' tables of hooks.
_OFTEN_EMPTY = (dict, collections.OrderedDict, set)
IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_Answer = TypeVar("_Answer")


class Key(NamedTuple):
    """Names an entry. A slot's `name` is its descriptor, and a set's items are their own names."""

    kind: Literal["attribute", "item", "slot"]
    name: Any


Entries = dict[Key, Any]


def _cached_by_class(function: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    """The cache is emptied before each full collection, so it keeps no class alive."""
    cached = functools.lru_cache(1024)(function)

    def empty(phase: str, info: dict[str, int]) -> None:
        if phase == "start" and info["generation"] == 2:
            cached.cache_clear()

    gc.callbacks.append(empty)
    return cached


def is_a(value: object, classes: type | tuple[type, ...]) -> bool:
    """`isinstance`, without its look at `value.__class__`."""
    return issubclass(type(value), classes)


def is_data_descriptor(member: object) -> bool:
    return hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")


def is_descriptor(member: object) -> bool:
    return hasattr(type(member), "__get__") or is_data_descriptor(member)


@_cached_by_class
def native_base(cls: type) -> Any:
    """The built-in class that decides how instances of `cls` are laid out."""
    if issubclass(cls, torch.Tensor):
        return TensorBase  # Even if its `__new__` is written in C++, as DTensor's is.
    return next(
        base
        for base in cls.__mro__
        if base in _BUILDABLE
        or base in _FIELDS
        or base.__flags__ & IMMUTABLE_TYPE
        or type(vars(base).get("__new__")) is types.BuiltinFunctionType
    )


@_cached_by_class
def _has_entries(cls: type) -> bool:
    if cls is object or issubclass(cls, (*NAMES, *SYMBOLIC, Opaque)):
        return False
    if issubclass(cls, (tuple, torch.Tensor, torch.nn.Module)):
        return True
    base = native_base(cls)
    return (base in _BUILDABLE or base in _FIELDS) and not str(cls.__module__).startswith(
        internals.COMPILER_MODULES
    )


def is_literal(value: Any) -> bool:
    """Whether `value` is known by its value or identity, and not by its entries."""
    cls = type(value)
    if cls is tuple or cls is torch.Size:
        return all(is_literal(item) and not is_a(item, SYMBOLIC) for item in value)
    if cls is types.FunctionType:
        # A local function is made anew each time that its definition runs.
        code = value.__code__
        return "<locals>" not in code.co_qualname or not is_users(code.co_filename)
    return not _has_entries(cls)


def is_buildable(value: object) -> bool:
    """Whether an object like `value`, which is no literal, can be made from its entries."""
    return is_buildable_class(type(value))


def is_buildable_class(cls: type) -> bool:
    return issubclass(cls, tuple) or native_base(cls) in _BUILDABLE


def make_tuple(cls: type, items: Iterable[Any]) -> Any:
    """A tuple of the class `cls`, past any `__new__` of its own."""
    return (tuple if cls is tuple else native_base(cls)).__new__(cls, list(items))


def copy_bits(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Gives `target` the conj and neg bits of `source`, and returns it."""
    internals.set_conj(target, source.is_conj())
    internals.set_neg(target, source.is_neg())
    return target


def make_wrapper(cls: Any, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A wrapper with the dtype, the layout and the bits of `like`, and no attributes."""
    layout = like.size(), like.stride(), like.storage_offset()
    wrapper = internals.make_wrapper_subclass(cls, *layout, dtype=like.dtype, device=device)
    return copy_bits(wrapper, like)


@_cached_by_class
def slots(cls: type) -> tuple[Any, ...]:
    """The descriptors behind which the instances of `cls` keep entries."""
    found = []
    for owner in cls.__mro__:
        found += [vars(owner)[name] for name in _FIELDS.get(owner, ())]
        if "__slots__" in vars(owner):
            members = (m for m in vars(owner).values() if type(m) is types.MemberDescriptorType)
            found += [member for member in members if member.__objclass__ is owner]
    return tuple(dict.fromkeys(found))


def instance_dict(value: object) -> dict[str, Any]:
    if not type(value).__dictoffset__:
        return {}
    return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]


@functools.cache
def _fake_attributes() -> frozenset[str]:
    with internals.disable_dispatch_modes(), FakeTensorMode():
        return frozenset({*instance_dict(torch.empty(0)), "_debug_trace"})


def read_entries(value: Any) -> Entries:
    cls, attributes = type(value), instance_dict(value)
    if cls in _OFTEN_EMPTY and not (value or attributes):
        return {}
    if cls is FakeTensor:
        attributes = {n: held for n, held in attributes.items() if n not in _fake_attributes()}
    entries = {Key("attribute", name): held for name, held in attributes.items()}
    base: Any = tuple if issubclass(cls, tuple) else native_base(cls)
    if issubclass(cls, dict):
        entries.update((Key("item", name), held) for name, held in base.items(value))
    elif base is set:
        entries.update((Key("item", name), None) for name in sorted(set.__iter__(value), key=rank))
    elif base in (list, tuple, collections.deque):
        entries.update((Key("item", at), held) for at, held in enumerate(base.__iter__(value)))
    for slot in slots(cls):
        with contextlib.suppress(AttributeError, ValueError):  # It is empty.
            entries[Key("slot", slot)] = slot.__get__(value)
    return entries


def rank(element: Any) -> str:
    """Sorts a set in the same way in every process, as far as that runs none of the user's code."""
    cls = type(element)
    if cls in (str, int, float, bytes, torch.dtype, type(None)):
        return repr(element)
    if cls is tuple:
        return f"({', '.join(map(rank, element))})"
    if issubclass(cls, enum.Enum):
        return f"{rank(cls)}.{instance_dict(element).get('_name_')}"
    name = type.__repr__(element) if issubclass(cls, type) else ""
    return f"~{element.__qualname__ if cls is types.FunctionType else name} {id(element)}"


def _is_same(old: tuple[Key, Any], new: tuple[Key, Any]) -> bool:
    return old[1] is new[1] and (
        old[0].name is new[0].name or (type(old[0].name) is int and old[0] == new[0])
    )


def compare_entries(old: Entries, new: Entries) -> tuple[list[Key], Entries]:
    """What to erase from `old`, and then to store in it, to get `new` in its order."""
    if len(old) == len(new) and (not old or all(map(_is_same, old.items(), new.items()))):
        return [], {}
    erased, stored = [key for key in old if key not in new], {}
    kept: dict[str, list[Key]] = {kind: [] for kind, _ in new}
    for key in reversed(old):
        if key in new:
            kept[key.kind].append(key)
    for key, value in new.items():
        waiting = kept[key.kind]
        # A store appends, so the keys that are out of place must go first.
        while waiting and waiting[-1] != key:
            erased.append(waiting.pop())
        if not waiting or old[waiting.pop()] is not value:
            stored[key] = value
    return erased, stored


def write_entries(value: Any, erased: list[Key], stored: Entries) -> None:
    base = native_base(type(value))
    # From the end, so that a list's indices stay true.
    for kind, name in reversed(erased):
        if kind == "attribute":
            del instance_dict(value)[name]
        elif kind == "slot":
            name.__delete__(value)
        elif base is set:
            set.remove(value, name)
        else:
            base.__delitem__(value, name)
    for (kind, name), held in stored.items():
        if kind == "attribute":
            instance_dict(value)[name] = held
        elif kind == "slot":
            name.__set__(value, held)
        elif base is set:
            set.add(value, name)
        elif base in (list, collections.deque) and name == base.__len__(value):
            base.append(value, held)
        else:
            base.__setitem__(value, name, held)
