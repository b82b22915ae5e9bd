"""How long a model of 135M parameters waits for Husk, and how often."""

import json
import shlex
import tempfile
from pathlib import Path
from typing import Any

from bench.processes import run_apart
from bench.timing import print_goal, print_table
from husk._driver.tools import find_tool


def _ask(*question: object, release: Path | None = None, **variables: str) -> Any:
    cost = run_apart("-m", "bench.first_calls", *question, release=release, **variables)
    return json.loads(cost.output)


def _measure_waits(release: Path | None) -> None:
    ways = {"husk.jit": ("jit", None), "backend": ("backend", None)}
    waits = {}
    for name, (way, own) in (ways | ({"release": ("backend", release)} if release else {})).items():
        with tempfile.TemporaryDirectory() as cache:
            waits[name] = [
                _ask("wait_in_demo", way, release=own, HUSK_CACHE_DIR=cache) for _ in range(2)
            ]
    rows = [[name, *(f"{wait:.1f}" for wait in own)] for name, own in waits.items()]
    print_table("Seconds that the demo waits", [["", "empty cache", "warm cache"], *rows])
    if release:
        cold, warm = (a / b for a, b in zip(waits["husk.jit"], waits["release"], strict=True))
        print_goal("with an empty cache, over the release's", cold, most=0.2)
        print_goal("with a warm cache, over the release's", warm, most=0.1)


def _count_traces() -> None:
    with tempfile.TemporaryDirectory() as folder:
        log, compiler = Path(folder, "log"), Path(folder, "compiler")
        real = shlex.quote(str(find_tool("husk-compile")))
        compiler.write_text(f'#!/bin/sh\necho >> {shlex.quote(str(log))}\nexec {real} "$@"\n')
        compiler.chmod(0o755)
        counts = []
        for padded in (1, 1, 0.7):
            log.write_text("")
            variables = {"HUSK_CACHE_DIR": folder, "HUSK_COMPILER": str(compiler)}
            traces = _ask("count_traces", 30, padded, release=None, **variables)
            counts.append((traces, len(log.read_text())))
    names = "first", "second", "third, with unpadded batches too"
    rows = [[name, *map(str, own)] for name, own in zip(names, counts, strict=True)]
    print_table("Fifty calls of generate", [["process", "traces", "runs of the compiler"], *rows])
    print_goal("traces", counts[0][0], most=4)
    print_goal("runs of the compiler in the second", counts[1][1], most=0)


def run(options: dict[str, Any], release: Path | None) -> None:
    _measure_waits(release)
    _count_traces()
    seconds = {layers: _ask("time_three_lengths", layers) for layers in (3, 30)}
    rows = [[str(layers), f"{own:.2f}"] for layers, own in seconds.items()]
    print_table("The first calls with three lengths", [["layers", "seconds"], *rows])
    print_goal("cost of ten times the layers", seconds[30] / seconds[3], most=2)
