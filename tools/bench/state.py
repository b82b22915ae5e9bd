"""Saving and loading a state dictionary of 1 GB, beside safetensors."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import husk
from bench.timing import print_goal, print_table, read_memory, side_by_side


def measure_peak(function: Callable[[], object]) -> int:
    """What a call adds to the memory of the process at most, mapped pages included."""
    Path("/proc/self/clear_refs").write_text("5")
    before = read_memory("VmRSS")
    function()
    return read_memory("VmHWM") - before


def run(options: dict[str, Any]) -> None:
    state = {f"layers.{number}.weight": torch.randn(1024, 1024) for number in range(256)}
    libraries: dict[str, tuple[Any, Any]] = {
        "Husk": (husk.save_state, husk.load_state),
        "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
    }
    with tempfile.TemporaryDirectory() as folder:

        def save(name: str) -> None:
            Path(folder, name).unlink(missing_ok=True)
            libraries[name][0](state, Path(folder, name))

        def load(name: str, **options: bool) -> None:
            # Of a mapped file, only reading the values loads them.
            for tensor in libraries[name][1](Path(folder, name), **options).values():
                tensor.sum()

        steps: dict[str, dict[str, Callable[[], object]]] = {
            step.__name__: {name: functools.partial(step, name) for name in libraries}
            for step in (save, load)
        }
        steps["load"]["Husk, mapped"] = functools.partial(load, "Husk", mmap=True)
        steps["load"]["only reading"] = Path(folder, "Husk").read_bytes
        times = {step: side_by_side(calls, rounds=5, repeats=1) for step, calls in steps.items()}
        rows = [
            [f"{step}, {name}", f"{times[step][name]:.2f}", f"{measure_peak(call) / 1e6:.0f}"]
            for step, calls in steps.items()
            for name, call in calls.items()
        ]
    print_table("A state dictionary of 1074 MB", [["", "s", "MB more at most"], *rows])
    saving, loading = times["save"], times["load"]
    print_goal("save: time over safetensors", saving["Husk"] / saving["safetensors"], most=1.2)
    print_goal("load: time over only reading", loading["Husk"] / loading["only reading"], most=1.2)
    print_goal(
        "mapped: time over safetensors", loading["Husk, mapped"] / loading["safetensors"], most=1.2
    )
