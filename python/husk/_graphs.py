"""Replays a program as a CUDA graph, for `mode="reduce-overhead"`."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from husk._capture import record
from husk._native import native
from husk.errors import DeviceError

#: A graph holds the memory of its temporaries, so a program has only so many.
MAX_CAPTURES = 32


@dataclasses.dataclass
class _Graph:
    #: Where each input lay at the latest call.
    addresses: list[int]
    #: The graph's own copy of each input that has been seen to move, by position. It reads the
    #: others where they are, and so needs no reference to them.
    copies: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    packed: list[torch.Tensor] = dataclasses.field(default_factory=list)
    replay: Callable[[], None] | None = None
    results: list[Any] = dataclasses.field(default_factory=list)


class Graphs:
    """The graphs of one program: one for each set of sizes, captured at its second call."""

    def __init__(self, facts: Mapping[str, Any], give_up: Callable[[str], None]) -> None:
        """`facts` is the compiler's `capture`. `give_up` is told why calls go without a graph."""
        self._obstacle: str = facts["obstacle"]
        self._written: list[int] = facts["written"]
        self._packed_sources = set(facts["packed"])
        self._give_up = give_up
        self._graphs: dict[tuple[Any, ...], _Graph] = {}
        self._captures = 0
        self._lock = threading.Lock()

    def run(self, executable: native.Executable, inputs: list[Any]) -> list[Any]:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return executable.run(inputs)  # It becomes a part of the caller's graph.
        # Another thread's call would overwrite the copies and the results.
        with self._lock, torch._C.DisableTorchFunction(), torch.no_grad():
            results = None if self._obstacle else self._replay(executable, inputs)
        if results is not None:
            return results
        if self._obstacle:
            self._give_up(self._obstacle)
        return executable.run(inputs)

    def _replay(self, executable: native.Executable, inputs: list[Any]) -> list[Any] | None:
        packed = list(executable.prepare(inputs).values())
        sizes, addresses = native.locate(inputs)
        key = executable, sizes, *(addresses[position] for position in self._written)
        if not (graph := self._graphs.get(key)):
            # The first call loads and checks the kernels, which a capture could not.
            if len(self._graphs) < MAX_CAPTURES:
                self._graphs[key] = _Graph(addresses)
            else:
                self._give_up(f"it has been called with more than {MAX_CAPTURES} sets of sizes")
            return None

        moved = {
            position
            for position, (then, now) in enumerate(zip(graph.addresses, addresses, strict=True))
            if then != now
        }
        # A weight's parts are never copied: their packed copy is found by where they are.
        copied = (moved - self._packed_sources) | graph.copies.keys()
        written = [inputs[position] for position in self._written]
        if any(torch._C._is_alias_of(inputs[at], other) for at in copied for other in written):  # type: ignore[attr-defined]
            return None  # A copy would miss the program's own writes.
        graph.addresses = addresses
        if (
            not graph.replay
            or not moved <= graph.copies.keys()
            or native.locate(packed) != native.locate(graph.packed)
        ):
            graph.copies = {position: _allocate_like(inputs[position]) for position in copied}
            graph.packed = packed
            self._capture(graph, executable, inputs)
        if not graph.replay:
            return None

        for position, copy in graph.copies.items():
            _span(copy).copy_(_span(inputs[position]))
        graph.replay()
        for tensor in written:
            native.note_write(tensor)
        return _copy_out(graph.results)

    def _capture(self, graph: _Graph, executable: native.Executable, inputs: list[Any]) -> None:
        graph.replay = None
        self._captures += 1
        if self._captures > MAX_CAPTURES:
            self._obstacle = f"its inputs or weights have moved more than {MAX_CAPTURES} times"
            return
        own = [graph.copies.get(position, value) for position, value in enumerate(inputs)]
        try:
            graph.replay, graph.results = record(executable, own)
        except (RuntimeError, DeviceError, native.RolledBack) as error:
            self._obstacle = f"capturing it failed with '{str(error).partition(chr(10))[0]}'"


def _allocate_like(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):
        return _with_bits(tensor.new_empty_strided(tensor.size(), tensor.stride()), tensor)


def _with_bits(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """All from the first element to the last, which can be copied whatever the strides."""
    steps = (
        (size - 1) * stride for size, stride in zip(tensor.size(), tensor.stride(), strict=True)
    )
    return tensor.as_strided([1 + sum(steps) if tensor.numel() else 0], [1])


def _copy_out(results: list[Any]) -> list[Any]:
    """Copies that the next replay leaves alone, and that share storages as `results` do."""
    storages: dict[int, torch.UntypedStorage] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if storage._cdata not in storages:
            storages[storage._cdata] = storage.clone()
        place = tensor.storage_offset(), tensor.size(), tensor.stride()
        return _with_bits(tensor.new_empty(0).set_(storages[storage._cdata], *place), tensor)

    return [copy(value) if isinstance(value, torch.Tensor) else value for value in results]
