"""Changes members of classes for the length of a trace.

A patch is seen by every thread, so there is one trace at a time, and a patch must act only in the
thread that traces.
"""

import contextlib
import gc
import os
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

_ABSENT = object()
#: For each class and name: the patch, and what it hides.
_patches: dict[type, dict[str, tuple[Any, Any]]] = {}


class _TraceLock:
    """The right to trace."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        #: The thread whose function is running under a trace.
        self.thread: int | None = None
        #: Whether that trace has given up. Its function may now wait for other threads.
        self.is_abandoned = False

    @property
    def is_mine(self) -> bool:
        return self.thread == threading.get_ident()

    @contextlib.contextmanager
    def taken(self, waits: bool = True) -> Iterator[bool]:
        """Waits for the lock. Gives False, without it, if that might never end."""
        while not self._lock.acquire(timeout=0.02 * waits):
            if self.is_abandoned or not waits:
                yield False
                return
        # A trace makes many objects, and each full collection would walk all of PyTorch's too.
        young, middle, old = gc.get_threshold()
        gc.set_threshold(young, middle, max(old, 1000))
        try:
            yield True
        finally:
            gc.set_threshold(*gc.get_threshold()[:2], old)
            self._lock.release()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.thread = threading.get_ident()
        try:
            yield
        finally:
            self.thread, self.is_abandoned = None, False

    def hold_across_forks(self) -> None:
        """A child must not start with another thread's patches and lock, but not the thread."""
        holding = threading.local()

        def before() -> None:
            holding.stack = contextlib.ExitStack()
            holding.is_taken = holding.stack.enter_context(self.taken())

        def in_child() -> None:
            holding.stack.close()
            if not holding.is_taken:  # The patches of an abandoned trace do nothing.
                self._lock, self.thread, self.is_abandoned = threading.RLock(), None, False

        os.register_at_fork(
            before=before, after_in_parent=lambda: holding.stack.close(), after_in_child=in_child
        )


TRACE_LOCK = _TraceLock()
TRACE_LOCK.hold_across_forks()


def _metaclass(cls: type) -> Any:
    """The first one whose `__setattr__` is not the user's."""
    return next(m for m in type(cls).__mro__ if type(m.__setattr__) is types.WrapperDescriptorType)


@contextlib.contextmanager
def patched(cls: type, members: Mapping[str, Any]) -> Iterator[None]:
    own = _patches.setdefault(cls, {})
    try:
        for name, patch in members.items():
            own[name] = patch, vars(cls).get(name, _ABSENT)
            _metaclass(cls).__setattr__(cls, name, patch)
        yield
    finally:
        for name in members.keys() & own.keys():
            patch, original = own.pop(name)
            if vars(cls).get(name) is not patch:
                continue  # The program has put something else there.
            if original is _ABSENT:
                _metaclass(cls).__delattr__(cls, name)
            else:
                _metaclass(cls).__setattr__(cls, name, original)
        if not own:
            _patches.pop(cls, None)


def _unpatch(cls: type, name: str, member: Any) -> Any:
    if (own := _patches.get(cls)) and name in own and own[name][0] is member:
        return own[name][1]
    return member


def unpatched_vars(cls: type) -> dict[str, Any]:
    members = ((name, _unpatch(cls, name, member)) for name, member in vars(cls).items())
    return {name: member for name, member in members if member is not _ABSENT}


def find_member(cls: type, name: str) -> tuple[type | None, Any]:
    """The first class along the method order that has `name` unpatched, and what it has."""
    for owner in cls.__mro__:
        member = owner.__dict__.get(name, _ABSENT)
        if member is not _ABSENT and (member := _unpatch(owner, name, member)) is not _ABSENT:
            return owner, member
    return None, None
