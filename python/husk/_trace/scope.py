"""Adds to a snapshot what running code reaches by name: globals, closures and modules.

Only the code that runs can read them, so each is added just before its code first does.
"""

import builtins
import collections
import enum
import functools
import gc
import importlib
import io
import itertools
import logging
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._base.libraries import is_users, is_users_module
from husk._base.objects import NAMES, Opaque, instance_dict, is_a, is_literal, rank
from husk._trace import probes, purity, scripts
from husk._trace.bytecode import find_names
from husk._trace.literals import BY_VALUE
from husk._trace.module_reads import ModuleReads, is_native_class
from husk._trace.snapshot import Snapshot
from husk.errors import UnsupportedError

# Their globals hold the hooks of all modules, the functions that people patch, and settings.
_WATCHED = tuple(
    os.path.dirname(part.__file__ or "") + os.sep for part in (torch.nn, torch.backends)
)
_WRAPPERS = {
    property: ("fget", "fset", "fdel"),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
}
_CACHE = type(functools.cache(id))
# What no call of the program makes anew.
_LASTING = (
    *NAMES,
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodDescriptorType,
    type(NotImplemented),
    type(Ellipsis),
    torch.finfo,
    torch.iinfo,
    torch.layout,
    torch.memory_format,
)


def is_watched(code: types.CodeType) -> bool:
    return is_users(code.co_filename) or code.co_filename.startswith(_WATCHED)


class Scope:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        snapshot.on_literal = self._note
        #: Every attribute name in the code so far.
        self.attributes: set[str] = set()
        self.probes: list[probes.Probe] = []
        #: Why the program's state can't be guarded, if it can't.
        self._obstacle: str | None = None
        #: Whether some code names `FakeTensor`, and so knows that it may be traced.
        self.expects_fakes = False
        self.compares_identities = self.compares_types = False
        self._optional: set[str] = set()
        #: Modules, and other objects that count by identity and by the attributes that are named.
        self._modules: list[Any] = []
        self.module_reads = ModuleReads(snapshot, self.probe)
        self._probed: set[str] = set()
        self._entered: set[int] = set()
        self._unopened: dict[int, list[tuple[Any, str]]] = collections.defaultdict(list)
        self._seen: dict[int, Any] = {}
        self._cached: dict[int, Any] = {}
        self._caches: list[tuple[Any, str]] = []
        #: The code that runs when one of those lacks a result, and the name of that cache.
        self.fillers: dict[types.CodeType, str] = {}

    def enter(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Call this before `code` runs."""
        names = find_names(code)
        self._snapshot.watch(namespace, names.globals, str(namespace.get("__name__")), True)
        if id(code) in self._entered:
            return
        self._entered.add(id(code))
        for function, path in self._unopened.pop(id(code), ()):
            self._snapshot.capture(function, path)

        for name in names.handed:
            self._note_handed(namespace.get(name, vars(builtins).get(name)), name)
        self.compares_identities |= names.compares_identities
        self.compares_types |= names.compares_types
        self.expects_fakes |= not {"FakeTensor", "is_fake"}.isdisjoint(code.co_names)
        attributes, optional = names.attributes - self.attributes, names.optional - self._optional
        self.attributes |= attributes
        self._optional |= optional
        for module in list(self._modules):
            self._watch_module(module, attributes, optional)
        for name in names.imports:
            relative = f"{namespace.get('__package__')}.{name}".rstrip(".")
            for imported in (name, name.partition(".")[0], relative):
                self._note(sys.modules.get(imported), name)

    def open(self, function: types.FunctionType) -> None:
        """Enters a function that is sure to run, so that its state can be made symbolic."""
        if is_users(function.__code__.co_filename):
            self.enter(function.__code__, function.__globals__)

    def probe(self, path: str, read: Callable[[], object]) -> None:
        """Guards what `read` gives now, unless something called `path` is guarded already."""
        if path not in self._probed:
            self._probed.add(path)
            self.probes.append(probes.Probe(path, read, read()))

    def probe_caches(self) -> None:
        """Call this last, since the program may fill them."""
        self.probes += filter(None, itertools.starmap(probes.make_cache_probe, self._caches))

    def check(self) -> None:
        if self._obstacle:
            raise UnsupportedError(self._obstacle)

    def is_cached(self, value: object) -> bool:
        """Whether `value` was in a `functools.cache` before the call."""
        return id(value) in self._cached

    def is_lasting(self, value: Any) -> bool:
        """Whether every call may hand out this same `value`, which is not in the snapshot."""
        cls = type(value)
        if cls in (tuple, torch.Size, frozenset):
            return all(map(self.is_lasting, value))
        if cls is slice:
            return self.is_lasting((value.start, value.stop, value.step))
        if cls is types.FunctionType and not is_literal(value):
            return not (value.__closure__ or value.__defaults__ or value.__kwdefaults__)
        if cls is types.BuiltinFunctionType and id(value) not in self._seen:
            return value.__self__ is None or self.is_lasting(value.__self__)
        is_number = cls.__module__ == "numpy" and cls.__hash__ is not None
        return cls in BY_VALUE or issubclass(cls, _LASTING) or is_number or id(value) in self._seen

    def release(self) -> None:
        for held in (self._seen, self._cached, self._caches, self._unopened):
            held.clear()

    def _watch_module(
        self,
        module: Any,
        attributes: set[str] | frozenset[str],
        optional: set[str] | frozenset[str],
    ) -> None:
        namespace = instance_dict(module)
        name = namespace.get("__name__", type(module).__module__)
        is_own = is_users_module(name)
        if name == "numpy" and "random" in attributes:
            importlib.import_module("numpy.random")  # It comes on first use, and has state.
        names = {n for n in attributes if n in namespace} | (optional if is_own else set())
        if self.module_reads.has(module):
            # These may end the trace, so they count only once they are really read.
            kinds = _is_foreign_function, is_native_class
            names = {n for n in names if not any(kind(namespace.get(n)) for kind in kinds)}
        if names:
            self._snapshot.watch(namespace, sorted(names), str(name), is_own)

    def _note(self, value: Any, path: str) -> None:
        """Finds the state behind a value that counts by identity."""
        cls = type(value)
        if cls in BY_VALUE or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if cls is types.FunctionType:
            self._note_function(value, path)
        elif issubclass(cls, (types.ModuleType, logging.Logger)) or (
            issubclass(cls, enum.Enum) and is_users_module(cls.__module__)
        ):
            self._modules.append(value)
            self.module_reads.add(value)
            self._watch_module(value, set(self.attributes), set(self._optional))
        elif issubclass(cls, type):
            if is_users_module(value.__module__):
                self._snapshot.add_class(value)
        elif not is_literal(value):
            if cls is functools.partial:
                self._note_handed(value.func, path)
            elif cls is types.MethodType and is_literal(value.__self__):
                self._note(value.__self__, path)
            # A key of a dictionary, or a descriptor. As an argument it keeps its identity.
            if not self._snapshot.find(value) and (
                is_a(value, (torch.Tensor, tuple))
                or is_users_module(cls.__module__)
                or cls is functools.cached_property
            ):
                self._snapshot.capture(value, path)
        else:
            self._note_opaque(value, path)

    def _note_function(self, function: Any, path: str) -> None:
        code = function.__code__
        if not is_watched(code):
            self._follow(vars(function).get("__wrapped__"), path)  # Such as `torch.no_grad()`.
        elif self._snapshot.find(function):
            pass
        elif id(code) in self._entered or (vars(function) and is_literal(function)):
            self._snapshot.capture(function, path)
        else:
            self._unopened[id(code)].append((function, path))

    def _note_handed(self, value: Any, path: str) -> None:
        if (
            type(value) is types.BuiltinFunctionType
            and purity.judge(value) is not purity.Verdict.PURE
        ):
            self._obstacle = f"{path} may call {purity.describe(value)}, which a replay would not"

    def _note_opaque(self, value: Any, path: str) -> None:
        if source := scripts.find_source(value):
            self._follow(source, path)
        elif probe := probes.make_probe(value, path):
            self.probes.append(probe)
        elif hasattr(type(value), "__next__") and not is_a(value, io.IOBase):
            self._obstacle = f"{path} is an iterator, whose position can't be guarded"
        elif _is_foreign_function(value):
            self._obstacle = f"{path} is written in C, and may do what a replay would not"
        if type(value) is _CACHE:
            self._caches.append((value, path))
            if code := getattr(value.__wrapped__, "__code__", None):
                self.fillers[code] = path
            self._cached.update((id(held), held) for held in _walk_cache(value))
        for held in _find_held(value):
            self._follow(held, path)

    def _follow(self, value: Any, path: str) -> None:
        if is_literal(value) or type(value) is types.FunctionType:
            self._note(value, path)
        elif not self._snapshot.find(value):
            self._snapshot.capture(value, path)


def _is_foreign_function(value: Any) -> bool:
    is_known = is_a(value, _LASTING) or not callable(value) or not is_literal(value)
    return not (is_known or probes.is_known(value))


def _find_held(value: Any) -> Iterator[Any]:
    """What code can get out of an object that has no entries."""
    cls = type(value)
    if cls in (tuple, frozenset):
        yield from value if cls is tuple else sorted(value, key=rank)
    elif issubclass(cls, weakref.ref):
        yield value()
    elif cls is types.BuiltinFunctionType:
        yield None if is_a(value.__self__, types.ModuleType) else value.__self__
    elif cls is types.MappingProxyType:
        yield from gc.get_referents(value)
    elif cls is _CACHE or issubclass(cls, Opaque):
        yield instance_dict(value).get("__wrapped__")
    for base, fields in _WRAPPERS.items():
        if issubclass(cls, base):
            yield from (getattr(value, field) for field in fields)
    yield from probes.find_contents(value)


def _walk_cache(cache: Any) -> Iterator[torch.Tensor]:
    level = [cache]
    for _ in range(4):
        level = [
            held
            for held in gc.get_referents(*level)
            if is_a(held, (dict, tuple, list, torch.Tensor))
        ]
        yield from (held for held in level if is_a(held, torch.Tensor))
