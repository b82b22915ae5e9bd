"""Watches the ways around the dispatcher: what would happen while tracing and never again."""

import concurrent.futures
import contextlib
import functools
import gc
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import DisableTorchFunction, DispatchKey, TensorBase
from husk._base.libraries import is_users
from husk._base.native import native
from husk._trace.assignments import before_requires_grad
from husk._trace.effects import EffectWatcher
from husk._trace.patches import TRACE_LOCK, patched
from husk._trace.recorder import Recorder
from husk._trace.scope import is_watched
from husk._trace.stride_use import StrideUse
from husk._trace.tensors import find_tensors
from husk._trace.values import Values

_READS = ("tolist", "numpy", "data_ptr", "const_data_ptr", "__dlpack__")
_METHODS = (
    "register_hook",
    "register_post_accumulate_grad_hook",
    "retain_grad",
    "apply_",
    "map_",
    "share_memory_",
)
# These call an operator, except inside `torch.tensor([...])`, which hides it from every mode.
_CONVERSIONS = ("__float__", "__int__", "__index__", "__complex__", "__bool__")

_FUNCTIONS: dict[Any, str] = {
    internals.engine_run_backward: "runs a backward pass",
    torch.manual_seed: "seeds the random numbers",
    torch.seed: "seeds the random numbers",
    torch.get_rng_state: "reads the state of the random numbers",
    torch.set_rng_state: "sets the state of the random numbers",
    torch.utils.swap_tensors: "calls swap_tensors",
    torch.save: "calls torch.save",
    torch.Tensor.__repr__: "prints a tensor, which reads its values into Python",
    torch.Tensor.__deepcopy__: "makes a deep copy of a tensor",
    torch.autograd.graph.saved_tensors_hooks.__enter__: "sets hooks on saved tensors",
    internals.disable_dispatch_modes: "turns dispatch modes off",
    threading.Thread.start: "starts a thread",
    concurrent.futures.ThreadPoolExecutor.submit: "hands work to another thread",
}
_BACKWARD = internals.engine_run_backward.__code__
_HASH = torch.Tensor.__hash__.__code__
_REASONS = {id(inspect.unwrap(f).__code__): reason for f, reason in _FUNCTIONS.items()}


class EscapeWatcher:
    def __init__(self, values: Values, strides: StrideUse | None) -> None:
        self._values, self._recorder, self._strides = values, values.recorder, strides
        self._effects = EffectWatcher(values)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        names = (*_READS, *_METHODS, *_CONVERSIONS, "requires_grad_", "storage_offset")
        members: dict[str, Any] = {n: self._checked(n) for n in names if hasattr(torch.Tensor, n)}
        members["__new__"] = staticmethod(_construct)
        with (
            patched(torch.Tensor, members),
            self._values.scope.module_reads.installed(self._recorder),
            _ignoring_collections(self._recorder),
        ):
            watcher = native.CallWatcher(self._on_call, self._on_builtin)
            try:
                yield
            finally:
                watcher.stop()

    def _on_builtin(self, frame: types.FrameType, function: Any) -> bool:
        is_followed = self._strides and self._strides.note_method(function, frame.f_code)
        return self._effects.on_builtin(frame, function) and not is_followed

    def _on_call(self, frame: types.FrameType) -> bool:
        """Returns whether further calls of this code are of no interest."""
        code, recorder = frame.f_code, self._recorder
        if self._effects.on_code(frame):
            return False
        if code is _HASH and self._strides:
            self._values.scope.compares_identities |= recorder.is_recording and bool(
                frame.f_back and is_users(frame.f_back.f_code.co_filename)
            )
            return False
        reason = _REASONS.get(id(code))
        recorder.runs_backward |= code is _BACKWARD
        if recorder.refusal or not (reason or is_watched(code)):
            return True
        if not recorder.is_recording:
            return False
        if recorder.is_aside(frame):
            recorder.enter_keeper(code)
            return False
        if reason:
            recorder.refuse(f"the program {reason}")
            return True
        if cache := self._values.scope.fillers.get(code):
            recorder.enter_keeper(code)
            given = find_tensors(dict(frame.f_locals)) if recorder.is_sketch else []
            if self._values.symbols or any(map(native.is_hollow, given)):
                # It would keep what stands in for a size or a tensor, and that can't be taken out.
                recorder.misses_cache = True
                recorder.refuse(f"the program adds to the cache {cache}")
        with recorder.paused():
            self._values.scope.enter(code, frame.f_globals)
            self._values.scope.check()
        return not (cache and recorder.is_sketch)

    def _checked(self, name: str) -> Callable[..., Any]:
        original = getattr(torch.Tensor, name)

        @functools.wraps(original)
        def method(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
            if self._recorder.is_recording:
                self._check(name, tensor, [*args, *kwargs.values()])
            return original(tensor, *args, **kwargs)

        return method

    def _check(self, name: str, tensor: torch.Tensor, arguments: list[Any]) -> None:
        if name == "requires_grad_":
            before_requires_grad(self._values, tensor, arguments[0] if arguments else True)
        elif name == "storage_offset":
            self._recorder.uses_offsets = True
        elif name in _METHODS:
            self._recorder.refuse(f"the program calls Tensor.{name}")
        elif name in _READS or internals.is_key_excluded(DispatchKey.Python):
            self._recorder.refuse(f"Tensor.{name} reads the values of a tensor into Python")


@contextlib.contextmanager
def _ignoring_collections(recorder: Recorder) -> Iterator[None]:
    """The callbacks and finalizers that the garbage collector runs are no part of the program."""
    was_paused: list[bool] = []

    def pause(phase: str, info: dict[str, int]) -> None:
        if phase == "start" and TRACE_LOCK.is_mine:
            was_paused.append(recorder.is_paused)
            recorder.is_paused = True

    def resume(phase: str, info: dict[str, int]) -> None:
        if phase == "stop" and was_paused:
            recorder.is_paused = was_paused.pop()

    gc.callbacks[:] = pause, *gc.callbacks, resume
    try:
        yield
    finally:
        gc.callbacks[:] = [own for own in gc.callbacks if own not in (pause, resume)]


def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`Subclass(tensor)` fails under a mode, which makes a `Tensor` of its result first."""
    if cls is torch.Tensor or not internals.count_dispatch_modes():
        return TensorBase.__new__(cls, *args, **kwargs)
    plain = TensorBase.__new__(torch.Tensor, *args, **kwargs)
    with DisableTorchFunction():
        return torch.Tensor.as_subclass(plain, cls)
