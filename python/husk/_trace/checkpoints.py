"""Records `torch.utils.checkpoint` as a mark, and leaves the second run to the compiler."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import checkpoint

from husk._base.internals import DisableTorchFunction
from husk._trace.patches import patched
from husk._trace.recorder import Recorder
from husk.errors import UnsupportedError

# What runs before and after the function. Its name depends on the release.
_GENERATOR = next(
    name
    for name in (
        "_checkpoint_without_reentrant_generator_impl",
        "_checkpoint_without_reentrant_generator",
    )
    if hasattr(checkpoint, name)
)


class CheckpointWatcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        generator = getattr(checkpoint, _GENERATOR)
        apply = functools.partial(self._apply, checkpoint.CheckpointFunction.apply)
        setattr(checkpoint, _GENERATOR, functools.partial(self._generate, generator))
        try:
            with patched(checkpoint.CheckpointFunction, {"apply": staticmethod(apply)}):
                yield
        finally:
            setattr(checkpoint, _GENERATOR, generator)

    def _generate(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
        # Contexts of the user's own may change what the function does.
        is_plain = any(given is checkpoint.noop_context_fn for given in (*args, *kwargs.values()))
        if not (is_plain and self._begin()):
            yield from original(*args, **kwargs)
            return
        with self._ending():
            yield

    def _apply(
        self, original: Callable[..., Any], function: Any, keeps_random: bool, *args: Any
    ) -> Any:
        with DisableTorchFunction():
            is_reached = any(t.requires_grad for t in args if isinstance(t, torch.Tensor))
        # Otherwise eager gives no gradient to the parameters within.
        if not ((is_reached or not torch.is_grad_enabled()) and self._begin()):
            return original(function, keeps_random, *args)
        with self._ending():
            return function(*args)

    def _begin(self) -> bool:
        recorder = self._recorder
        if recorder.is_recording and torch.is_grad_enabled():
            with recorder.paused():
                recorder.need_backward("the program has a checkpoint")
                recorder.emit(["husk.checkpoint"])
        return recorder.is_recording

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        recorder, writes = self._recorder, self._recorder.external_writes
        try:
            yield
        finally:
            if recorder.is_recording and torch.is_grad_enabled():
                with recorder.paused():
                    if recorder.external_writes != writes:
                        raise UnsupportedError(
                            "a checkpoint writes to a tensor from outside, which eager does twice"
                        )
                    recorder.emit(["husk.checkpoint end"])
