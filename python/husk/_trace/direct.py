"""Keeps in sight the ops that a handler runs on the storage of its own tensors.

PyTorch's two ways to do that, `no_dispatch()` and `super().__torch_dispatch__`, would also turn off
the tracer. Under a trace they only raise `depth`, and the tracer skips the handlers itself.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import DisableTorchDispatch, DisableTorchFunction
from husk._trace.patches import find_member, patched
from husk._trace.places import is_called_by_user
from husk._trace.recorder import Recorder


class DirectCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.depth = 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        cls: Any = DisableTorchDispatch
        make, enter, leave = cls.__init__, cls.__enter__, cls.__exit__
        # The `id` of each guard of the user's. It is in force from when it is made.
        made: set[int] = set()
        entered: set[int] = set()

        def on_make(guard: Any) -> None:
            make(guard)
            if self._recorder.is_recording and is_called_by_user():
                made.add(id(guard))

        def on_enter(guard: Any) -> Any:
            if id(guard) not in made:
                return enter(guard)
            leave(guard, None, None, None)
            made.remove(id(guard))
            entered.add(id(guard))
            self.depth += 1
            return None

        def on_leave(guard: Any, *exception: Any) -> Any:
            if id(guard) not in entered:
                return leave(guard, *exception)
            entered.remove(id(guard))
            self.depth -= 1
            return None

        members = {"__init__": on_make, "__enter__": on_enter, "__exit__": on_leave}
        with patched(cls, members), patched(torch.Tensor, {"__torch_dispatch__": self}):
            yield
        if made:
            self._recorder.refuse("the program turns dispatch off without a with statement")

    def __get__(self, instance: Any, cls: type) -> Any:
        """`Tensor.__torch_dispatch__`. Only `super()` gets here from a class that has its own."""
        if (
            self._recorder.is_recording
            and find_member(cls, "__torch_dispatch__")[0] is not torch.Tensor
        ):
            return self._call
        return internals.disabled_torch_dispatch

    def _call(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.depth += 1
        try:
            with DisableTorchFunction():
                return func(*args, **(kwargs or {}))
        finally:
            self.depth -= 1
