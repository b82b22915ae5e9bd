"""Replays a program as CUDA graphs, or says why it can't."""

import os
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


def are_graphs_wanted() -> bool:
    """For the programs that suit them, without being asked."""
    return os.environ.get("HUSK_CUDA_GRAPHS") != "0"


class Recorder:
    """Captures runs for the runtime, until one fails."""

    def __init__(self, give_up: Callable[[str], None]) -> None:
        self._give_up, self._has_failed = give_up, False

    @property
    def is_ready(self) -> bool:
        """While the caller captures a graph of its own, a run becomes a part of that."""
        return not self._has_failed and not (
            torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        )

    def __call__(
        self, executable: native.Executable, inputs: list[Any]
    ) -> tuple[Callable[[], None], list[Any]] | None:
        try:
            return record(executable, inputs)
        except (RuntimeError, DeviceError, native.RolledBack) as error:
            self._has_failed = True
            self._give_up(f"capturing it failed with '{str(error).partition(chr(10))[0]}'")
            return None


class Graphs:
    def __init__(
        self, obstacle: CaptureObstacle, give_up: Callable[[str], None], is_asked: bool
    ) -> None:
        """`give_up` is told why calls go without a graph. Unless the user has asked for graphs, it
        hears only of a failure."""
        self._obstacle, self._recorder = CAPTURE_OBSTACLES.get(obstacle), Recorder(give_up)
        self._give_up = give_up if is_asked else lambda reason: None
        self._graphs: dict[native.Executable, native.Graphs] = {}

    def run(self, executable: native.Executable, inputs: list[Any]) -> list[Any]:
        if not self._obstacle and self._recorder.is_ready:
            if executable not in self._graphs:
                self._graphs.setdefault(executable, native.Graphs(executable))
            with DisableTorchFunction():
                outcome = self._graphs[executable].run(inputs, self._recorder)
            if isinstance(outcome, list):
                return outcome
            if outcome == native.Refusal.TOO_MANY_SIZES:
                self._give_up(f"it has been called with more than {_LIMIT} sets of sizes")
            elif outcome == native.Refusal.TOO_MANY_MOVES:
                self._obstacle = f"its inputs or weights have moved more than {_LIMIT} times"
        if self._obstacle:
            self._give_up(self._obstacle)
        return executable.run(inputs)
