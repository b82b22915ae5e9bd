"""Replays a program as CUDA graphs, for `mode="reduce-overhead"`, or says why it can't."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from husk._base.internals import DisableTorchFunction
from husk._base.native import native
from husk._base.obstacles import CAPTURE_OBSTACLES
from husk._base.schema import CaptureObstacle
from husk._calling.capture import record
from husk.errors import DeviceError

_LIMIT = native.Graphs.MAX_CAPTURES


class Graphs:
    def __init__(self, obstacle: CaptureObstacle, give_up: Callable[[str], None]) -> None:
        """`give_up` is told why calls go without a graph."""
        self._obstacle, self._give_up = CAPTURE_OBSTACLES.get(obstacle), give_up
        self._graphs: dict[native.Executable, native.Graphs] = {}

    def run(self, executable: native.Executable, inputs: list[Any]) -> list[Any]:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return executable.run(inputs)  # It becomes a part of the caller's graph.
        if not self._obstacle:
            if executable not in self._graphs:
                self._graphs.setdefault(executable, native.Graphs(executable))
            with DisableTorchFunction():
                outcome = self._graphs[executable].run(
                    inputs, functools.partial(self._record, executable)
                )
            if isinstance(outcome, list):
                return outcome
            if outcome == native.Refusal.TOO_MANY_SIZES:
                self._give_up(f"it has been called with more than {_LIMIT} sets of sizes")
            elif outcome == native.Refusal.TOO_MANY_MOVES:
                self._obstacle = f"its inputs or weights have moved more than {_LIMIT} times"
        if self._obstacle:
            self._give_up(self._obstacle)
        return executable.run(inputs)

    def _record(
        self, executable: native.Executable, inputs: list[Any]
    ) -> tuple[Callable[[], None], list[Any]] | None:
        try:
            return record(executable, inputs)
        except (RuntimeError, DeviceError, native.RolledBack) as error:
            self._obstacle = f"capturing it failed with '{str(error).partition(chr(10))[0]}'"
            return None
