"""Collects the ops of a trace, and knows when the running code is being recorded."""

import contextlib
import functools
import logging
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from husk._base.internals import DisableTorchFunction
from husk._trace import places
from husk._trace.interrupts import Interrupts
from husk._trace.ir import Body, Op, Parts, Value
from husk._trace.patches import TRACE_LOCK
from husk._trace.property_guards import PropertyGuard
from husk.errors import UnsupportedError

_LOGGING = logging.Logger.handle.__code__


class Recorder:
    """A *live* trace is the call itself. Where it can't record something it stops recording, and
    the function goes on as in eager, so that nothing ever happens twice. Any other trace is undone
    afterwards, and so it ends at once."""

    def __init__(self, place: places.Place, traces_backward: bool) -> None:
        self.traces_backward = traces_backward
        self.is_live = self.is_sketch = False
        #: The code whose results outlast a trace that is undone, and whether any may be running.
        self._keepers: set[types.CodeType] = set()
        self._may_keep = False
        self.main = self.body = Body()
        #: Ops that depend on the arguments alone, and come first.
        self._prologue: list[Op] = []
        #: Those that are to come before the op of `main` at each position.
        self._sections = {0: self._prologue}
        #: The place of an op that no code of the user's has called.
        self.place = place
        self.boundary: types.FrameType | None = None
        self.is_paused = False
        self.interrupts = Interrupts(functools.partial(getattr, weakref.proxy(self), "is_paused"))
        #: The first refusal. It counts even if the user's code catches it.
        self.refusal: UnsupportedError | None = None
        #: Whether it is for an effect, which may be one that happens only once.
        self.may_pass = False
        #: The calls that lead to the effect. A function may warn once for each of its callers.
        self.occasion: Hashable = None
        #: Whether a symbolic trace has ended at a `functools.cache` that lacks a result.
        self.misses_cache = False
        #: Whether effects are let through, so that those which happen only once are over.
        self.allows_effects = False
        self.on_refusal: Callable[[], None] = lambda: None
        #: Whether running the program too would repeat something that the call has done.
        self.has_effects = False
        #: How many operators have written to a tensor that the program has not made.
        self.external_writes = 0
        #: Why autograd would not get eager's gradients from a replay of the ops, if it would not.
        self.hidden_gradient: str | None = None
        #: An operator whose gradient eager checks, and a trace does not.
        self.checked_gradient: str | None = None
        #: Whether the program depends on where a tensor starts in its storage.
        self.uses_offsets = False
        #: Whether the function itself has started a backward pass.
        self.runs_backward = False
        #: Whether an operator has given a tensor that could stand for sizes.
        self.has_index_vectors = False
        #: Those that its operators have given results on.
        self.gpus: set[torch.device] = set()
        self.property_guards: dict[PropertyGuard, None] = {}
        self._shared: dict[Any, Any] = {}

    @property
    def is_recording(self) -> bool:
        return not (self.is_paused or self.refusal) and TRACE_LOCK.is_mine

    def unwatched(self) -> contextlib.AbstractContextManager[None]:
        """Lets the tracer itself use tensors, unseen and without their overrides."""
        return _Pause(self, False)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Like `unwatched`, and an error in the block is a refusal. In a live trace that only ends
        the block, so check `refusal` after it."""
        return _Pause(self, not self.is_paused)

    def give_up(self, reason: str) -> None:
        if not self.refusal:
            self.refusal = UnsupportedError(f"{places.spell(self.here())}: {reason}")
            TRACE_LOCK.is_abandoned = self.is_live and TRACE_LOCK.is_mine
            self.on_refusal()

    def refuse(self, reason: str) -> None:
        self.give_up(reason)
        self.check()

    def note_effect(self, reason: str, stops: bool = True) -> None:
        """Call this before the effect. A trace that is to be undone ends there, if it `stops`."""
        if self.allows_effects or self.refusal:
            return
        self.may_pass = True
        self.occasion = tuple((frame.f_code, frame.f_lasti) for frame in self._list_frames())
        self.give_up(reason)
        if stops:
            self.check()

    def is_aside(self, frame: types.FrameType | None) -> bool:
        """Whether `frame` is part of an import, which happens once in eager too; or handles a log
        record, which is PyTorch's own, since one of the program's would have ended the trace."""
        while frame and frame is not self.boundary:
            code = frame.f_code
            if code is _LOGGING or code.co_filename.startswith("<frozen importlib"):
                return True
            frame = frame.f_back
        return False

    def enter_keeper(self, code: types.CodeType) -> None:
        """`code` starts, and what it computes is kept: in a `functools.cache`, or by an import."""
        self._keepers.add(code)
        self._may_keep = True

    def check_not_kept(self) -> None:
        """Call this before a result is given no values."""
        if not self._may_keep:
            return
        for frame in self._list_frames():
            if frame.f_code in self._keepers:
                self.misses_cache = True
                raise UnsupportedError(f"{frame.f_code.co_name} would keep a tensor without values")
        self._may_keep = False

    def _list_frames(self) -> Iterator[types.FrameType]:
        frame: types.FrameType | None = sys._getframe(1)
        while frame and frame is not self.boundary:
            yield frame
            frame = frame.f_back

    def need_backward(self, reason: str) -> None:
        """From here on the trace is of use only with its backward pass."""
        if not self.traces_backward:
            raise UnsupportedError(reason)
        self.hidden_gradient = self.hidden_gradient or reason

    def check(self) -> None:
        if self.refusal and not self.is_live:
            raise self.refusal

    def here(self) -> places.Place:
        return places.find_place(self.boundary) or self.place

    def emit(self, parts: Parts, types: Sequence[str] = ()) -> list[Value]:
        for part in parts:
            if not isinstance(part, str):
                for value in [part] if isinstance(part, Value) else part:
                    self.body.use(value)
        return self._append(self.body.ops, self.body, parts, types)

    def _append(
        self, ops: list[Any], home: Body, parts: Parts, types: Sequence[str]
    ) -> list[Value]:
        """A model repeats its texts, and Python seldom gives small objects' memory back."""
        share = self._shared.setdefault
        results = [Value(share(type, type), home) for type in types]
        parts = tuple(share(p, p) if isinstance(p, str) else p for p in parts if p != "")
        ops.append(Op(tuple(results), parts, share(place := self.here(), place)))
        return results

    def emit_one(self, parts: Parts, type: str) -> Value:
        return self.emit(parts, [type])[0]

    def emit_first(self, parts: Parts, types: Sequence[str] = ()) -> list[Value]:
        return self._append(self._prologue, self.main, parts, types)

    def open_section(self) -> Callable[[Parts, Sequence[str]], list[Value]]:
        """Gives what adds ops to this point of `main`, however far the trace has got by then."""
        ops = self._sections.setdefault(len(self.main.ops), [])
        return functools.partial(self._append, ops, self.main)

    def merge_sections(self) -> None:
        for position in sorted(self._sections, reverse=True):
            self.main.ops[position:position] = self._sections[position]


class _Pause:
    """A trace pauses several times for each op, and a generator would cost twice as much."""

    __slots__ = ("_overrides", "_recorder", "_refuses", "_was_paused")

    def __init__(self, recorder: Recorder, refuses: bool) -> None:
        self._recorder, self._refuses, self._was_paused = recorder, refuses, recorder.is_paused
        self._overrides = DisableTorchFunction()

    def __enter__(self) -> None:
        self._recorder.is_paused = True
        self._overrides.__enter__()

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> bool:
        self._overrides.__exit__(None, None, None)
        self._recorder.is_paused = self._was_paused
        if not (self._refuses and isinstance(error, Exception)):
            return False
        is_reason = isinstance(error, UnsupportedError)
        self._recorder.refuse(str(error) if is_reason else f"tracing raised {error!r}")
        return True
