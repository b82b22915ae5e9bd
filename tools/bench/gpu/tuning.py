"""Tries schedules for the timed weights, and writes the fastest as a table for the compiler."""

import functools
import itertools
import json
import math
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from bench.gpu.machine import Call, Machine
from bench.gpu.products import MAX_ERROR
from bench.gpu.weights import FORMATS, SHAPES, SIMULATED_SHAPES, Weights, find_error
from husk._base import settings
from husk._base.native import native
from husk._calling import simulation
from husk._driver.compiler import compile_program
from husk._driver.options import Options

TUNED = ("int4", "4-bit table", "int8")
#: For the most rows of each tier, the tiles to try.
TILES = {8: [8], 16: [16], 32: [16, 32], 64: [32, 64], 128: [64, 128], 256: [128], 512: [128]}
STAGES = (2, 3, 4, 6)
#: The outputs and the inputs that a block takes at a time.
_SIDE = 128


class Schedule(NamedTuple):
    rows: int
    tile: int
    stages: int
    splits: int


def list_schedules(machine: Machine, weights: Weights, rows: int) -> list[Schedule]:
    """Their splits put one to four blocks on each multiprocessor."""
    blocks, tiles = (math.ceil(size / _SIDE) for size in weights.shape)
    schedules = []
    for tile in TILES[rows]:
        most = [machine.multiprocessors * n // (blocks * rows // tile) for n in range(1, 5)]
        splits = {min(max(count, 1), tiles // 2) for count in most}
        splits |= {1 << count.bit_length() - 1 for count in splits}
        schedules += [
            Schedule(rows, tile, *pair) for pair in itertools.product(STAGES, sorted(splits))
        ]
    return schedules[:2] if machine.simulates else schedules


def _describe(weights: Weights, schedules: Iterable[Schedule]) -> list[dict[str, Any]]:
    weight = {"codes": weights.form.codes, "outputs": weights.shape[0], "inputs": weights.shape[1]}
    return [weight | schedule._asdict() for schedule in schedules]


class _Sweep:
    """Compiles the traced product again for each table. All its programs share the weights."""

    def __init__(self, machine: Machine, weights: Weights) -> None:
        self._machine, self._weights = machine, weights
        self._text, entry = weights.program.mlir("traced"), weights.program._example
        self._inputs = []
        for parts in weights.copies:
            objects = entry.match(
                settings.current(), [weights.example, *parts, weights.form.multiply]
            )
            assert objects
            self._inputs.append(entry.find_inputs(objects))
        # The first tier also serves a single row, which matters most, and takes as long.
        self._examples = {rows: weights.draw_input(rows if rows > 8 else 2) for rows in TILES}
        self._expected = {
            rows: weights.form.multiply(x, *weights.copies[0]) for rows, x in self._examples.items()
        }

    def compile(self, schedules: list[Schedule]) -> native.Executable:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as table:
            json.dump({"schedules": _describe(self._weights, schedules)}, table)
            table.flush()
            options = simulation.apply_simulation(Options(tuning=table.name))
            if not options.gpu:
                options = Options(gpu=self._machine.architecture, tuning=table.name)
            return native.Executable(
                compile_program(self._text, (), options, "<tuning>").executable
            )

    def time(self, executable: native.Executable, rows: int) -> float:
        def call(inputs: list[Any], x: Tensor) -> Any:
            own = [x if value is self._weights.example else value for value in inputs]
            return executable.run(own, simulation.make_driver())[0]

        calls: list[Call] = [functools.partial(call, inputs) for inputs in self._inputs]
        if not find_error(calls[0](self._examples[rows]), self._expected[rows]) <= MAX_ERROR:
            raise RuntimeError(f"a schedule for {rows} rows gives a wrong result")
        return self._machine.time(calls, self._examples[rows], replays=5) or 0


def tune_weight(machine: Machine, weights: Weights) -> tuple[list[Schedule], list[dict[str, Any]]]:
    """The best schedules, up to the rows from which cuBLAS is faster, and all the times."""
    sweep = _Sweep(machine, weights)
    # One program tries a schedule in each tier.
    tiers = [list_schedules(machine, weights, rows) for rows in TILES]
    trials = [list(filter(None, trial)) for trial in itertools.zip_longest(*tiers)]
    times: dict[Schedule, float] = {}
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) - 1, 1)) as pool:
        decoding = pool.submit(sweep.compile, trials[0][:1])
        for trial, executable in zip(trials, pool.map(sweep.compile, trials), strict=True):
            times |= {schedule: sweep.time(executable, schedule.rows) for schedule in trial}

    best = [min(tier, key=times.__getitem__) for tier in tiers]
    for schedule in best[1:]:
        times[Schedule(schedule.rows, 0, 0, 0)] = sweep.time(decoding.result(), schedule.rows)
    while len(best) > 1 and times[Schedule(best[-1].rows, 0, 0, 0)] < times[best[-1]]:
        best.pop()
    lines = zip(_describe(weights, times), times.values(), strict=True)
    return best, [line | {"microseconds": time} for line, time in lines]


def run(machine: Machine, path: Path) -> list[dict[str, Any]]:
    """Writes the table after each weight, and gives all the times."""
    lines, times = [], []
    for name, shape in itertools.product(TUNED, SIMULATED_SHAPES if machine.simulates else SHAPES):
        weights = Weights(machine, FORMATS[name], shape)
        best, tried = tune_weight(machine, weights)
        lines += _describe(weights, best)
        times += tried
        schedules = ",\n  ".join(map(json.dumps, lines))
        path.write_text(
            f'{{"gpu": {json.dumps(machine.name)}, "schedules": [\n  {schedules}\n]}}\n'
        )
        print(f"{name}, {shape[0]} x {shape[1]}: tried {len(tried)} schedules", flush=True)
    print(f"Wrote {path}. To use it, set HUSK_GPU_TUNING to its path.")
    return times
