"""Times several functions side by side, and prints the results."""

import contextlib
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock


def time_once(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


@contextlib.contextmanager
def timed(cls: type, name: str) -> Iterator[list[float]]:
    """Collects the seconds that each call of a method takes."""
    method, seconds = getattr(cls, name), []

    def call(*args: Any) -> Any:
        start = time.perf_counter()
        try:
            return method(*args)
        finally:
            seconds.append(time.perf_counter() - start)

    with mock.patch.object(cls, name, call):
        yield seconds


def side_by_side(
    functions: Mapping[str, Callable[[], object]], rounds: int = 15, repeats: int = 3
) -> dict[str, float]:
    """The median seconds of each. They take turns, so a noisy moment hits them all alike."""
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            function()  # The one before has left the caches and the allocator its own way.
            samples[name] += [time_once(function) for _ in range(repeats)]
    return {name: statistics.median(times) for name, times in samples.items()}


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{title}")
    for first, *rest in rows:
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        print("  " + "  ".join([first.ljust(widths[0]), *cells]), flush=True)


def print_goal(
    name: str, value: float, least: float | None = None, most: float | None = None
) -> None:
    is_met = (least is None or value >= least) and (most is None or value <= most)
    goal = f"at least {least:.3g}" if least is not None else f"at most {most:.3g}"
    print(f"  {name}: {value:.3g} (goal: {goal}; {'met' if is_met else 'MISSED'})", flush=True)


def read_memory(field: str, file: str = "/proc/self/status") -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path(file).read_text())
    return int(found[1]) * 1024 if found else 0
