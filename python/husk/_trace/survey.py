"""Runs a function that can't be traced, and then undoes what it has done to objects and tensors."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import (
    DisableTorchDispatch,
    DisableTorchFunction,
    TensorBase,
    TorchDispatchMode,
)
from husk._base.native import native
from husk._base.objects import is_a
from husk._trace import syntax
from husk._trace.patches import TRACE_LOCK
from husk._trace.schemas import Invocation
from husk._trace.scope import Scope, is_watched
from husk._trace.snapshot import Node, Snapshot
from husk._trace.storages import Storages
from husk._trace.tensors import find_tensors, has_dispatch, has_plain_layout, shares_storage

_DATA = vars(TensorBase)["data"]
#: Takes the snapshot, an operator's name, and its tensors.
OnCall = Callable[[Snapshot, str, list[torch.Tensor]], None]


class _Backups(TorchDispatchMode):
    def __init__(self, on_call: Callable[[str, list[torch.Tensor]], None]) -> None:
        super().__init__()
        self._on_call = on_call
        self.storages = Storages()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(has_dispatch, types)):
            return NotImplemented  # Its handler goes first, and comes back with plain tensors.
        call = Invocation.bind(func, args, kwargs or {})
        with DisableTorchFunction():
            if not func.is_view:
                self._on_call(func.name(), find_tensors(call.arguments))
            for parameter in filter(call.is_written, internals.get_schema(func).arguments):
                for tensor in find_tensors(call.arguments[parameter.name]):
                    self.storages.back_up(tensor)
        return func(*args, **(kwargs or {}))


def _has_moved(tensor: torch.Tensor, alias: torch.Tensor) -> bool:
    if not has_plain_layout(tensor) or tensor.is_meta:
        return False
    before, now = ((t.dtype, t.size(), t.stride(), t.storage_offset()) for t in (alias, tensor))
    return before != now or not shares_storage(tensor, alias)


@contextlib.contextmanager
def undone(arguments: list[Any], labels: list[str], on_call: OnCall) -> Iterator[Snapshot]:
    """Gives what the function can reach. The caller must have the `TRACE_LOCK`."""
    snapshot = Snapshot(syntax.Names())
    scope, backups = Scope(snapshot), _Backups(functools.partial(on_call, snapshot))

    # Assigning to `data`, or resizing, changes a tensor without a write to its storage.
    aliases: dict[Node, torch.Tensor | None] = {}

    def keep_aliases() -> None:
        for node in snapshot.nodes[len(aliases) :]:
            is_plain = is_a(node.value, torch.Tensor) and not has_dispatch(node.cls)
            with DisableTorchDispatch():
                aliases[node] = _DATA.__get__(node.value) if is_plain else None

    def enter(frame: types.FrameType) -> bool:
        if is_watched(frame.f_code):
            with DisableTorchFunction():
                scope.enter(frame.f_code, frame.f_globals)
                keep_aliases()
        return True

    with DisableTorchFunction():
        snapshot.add_arguments(arguments, labels)
        keep_aliases()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    watcher = native.CallWatcher(enter, lambda frame, function: True)
    try:
        with TRACE_LOCK.running(), torch.random.fork_rng(gpus), backups:
            TRACE_LOCK.is_abandoned = True
            yield snapshot
    finally:
        watcher.stop()
        with DisableTorchFunction():
            snapshot.restore()
            backups.storages.restore()
            for node, alias in aliases.items():
                if alias is not None and _has_moved(node.value, alias):
                    _DATA.__set__(node.value, alias)
        snapshot.release()
        scope.release()
