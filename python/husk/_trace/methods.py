"""Watches the methods, operators and hooks of tensor subclasses, however they are reached."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._base.libraries import is_users_module
from husk._base.objects import IMMUTABLE_TYPE, Opaque, instance_dict, is_a
from husk._trace.calls import Lookup, record_lookup
from husk._trace.classes import METHODS, bypassing
from husk._trace.patches import find_member, patched
from husk._trace.tensors import PROTOCOLS, leaves
from husk._trace.values import Values

_HOOKS = {
    "__getattribute__": "husk.getattr ",
    "__getattr__": "husk.getattr ",
    "__setattr__": "husk.setattr ",
    "__delattr__": "husk.delattr ",
}
# These run on an object that is not yet made, or no longer there.
_UNWATCHED = (*PROTOCOLS, "__new__", "__init__", "__init_subclass__", "__del__", "__setstate__")


class Watched(Opaque):
    """Stands in for a bound method, and passes its calls to `hook`."""

    def __init__(self, method: Any, hook: Callable[..., Any]) -> None:
        self.__wrapped__ = method
        self._hook = hook

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hook(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if type(other) is Watched else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)


class _Member:
    """Takes the place of a method in its class. Read from the class, it is still the method."""

    def __init__(self, watcher: "MethodWatcher", owner: type, name: str) -> None:
        self._watcher, self._owner, self._name = watcher, owner, name
        self._method = vars(owner)[name]

    def __get__(self, instance: Any, cls: type | None = None) -> Any:
        bound = self._method.__get__(instance, cls)
        if not (is_a(instance, torch.Tensor) and self._watcher.recorder.is_recording):
            return bound
        return Watched(
            bound, functools.partial(self._watcher.call, self._owner, self._name, instance)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._method(*args, **kwargs)


class MethodWatcher:
    def __init__(self, values: Values) -> None:
        self._values, self.recorder = values, values.recorder

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        snapshot, done = self._values.snapshot, set()

        def patch(cls: type) -> None:
            for owner in cls.__mro__ if issubclass(cls, torch.Tensor) else ():
                if (
                    owner in done
                    or owner.__flags__ & IMMUTABLE_TYPE
                    or not is_users_module(owner.__module__)
                ):
                    continue
                done.add(owner)
                names = [
                    n for n, m in vars(owner).items() if type(m) in METHODS and n not in _UNWATCHED
                ]
                stack.enter_context(patched(owner, {n: _Member(self, owner, n) for n in names}))

        with contextlib.ExitStack() as stack:
            stack.callback(setattr, snapshot, "on_class", snapshot.on_class)
            snapshot.on_class = patch
            for node in snapshot.nodes:
                if node.is_class:
                    patch(node.cls)
            yield

    def call(
        self, owner: type, name: str, receiver: Any, method: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        run, cls = functools.partial(method, *args, **kwargs), type(receiver)
        if not self.recorder.is_recording or owner not in cls.__mro__:
            return run()
        member, is_first = (owner, name, ""), find_member(cls, name)[0] is owner
        if is_first and _is_hook_call(receiver, name, args):
            lookup = Lookup(_HOOKS[name], args[0], member, args[1:], is_hook=True)
            return record_lookup(self._values, receiver, lookup, run)

        keyword = ""
        if not is_first:
            with self.recorder.unwatched():
                earlier = cls.__mro__[cls.__mro__.index(owner) - 1]
                keyword = f"super {self._values.declarations.symbol_of(earlier)} "
        elif (
            name[:2] == "__"
            or name in instance_dict(receiver)
            or bypassing(cls, "__getattribute__")
        ):
            keyword = "special "
        lookup = Lookup(f"husk.call_method {keyword}", name, member, list(leaves((args, kwargs))))
        return record_lookup(self._values, receiver, lookup, run)


def _is_hook_call(receiver: Any, hook: str, args: tuple[Any, ...]) -> bool:
    """Whether a plain access to the attribute `args[0]` leads to this call before any other."""
    if hook not in _HOOKS or len(args) != 1 + (hook == "__setattr__") or type(args[0]) is not str:
        return False
    cls, name = type(receiver), args[0]
    is_found = find_member(cls, name)[0] or name in instance_dict(receiver)
    return hook != "__getattr__" or not (is_found or bypassing(cls, "__getattribute__"))
