"""A saved 135M Llama in int4 beside llama.cpp, and one of ten times that size."""

import functools
import multiprocessing
import resource
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import husk
from bench import llama
from bench.models import seeded_llama
from bench.timing import print_goal, print_table, read_memory, time_once
from husk._base.native import native
from husk._cli.compile import compile_model
from husk._cli.quantize import quantize

PROMPT, STEPS, CONTEXT = 128, 64, 2048
#: Ten times the parameters.
LARGE = {"layers": 66, "heads": 21, "inner": 3584}
LARGE_MEMORY = 16e9


class Saved:
    def __init__(self, path: Path) -> None:
        self._program = husk.load(path)
        self.reset = self._program.reset

    def append(self, tokens: list[int]) -> None:
        self._program(torch.tensor([tokens]))


def race(runners: dict[str, Any], rounds: int) -> dict[str, tuple[float, float]]:
    """The median seconds of a prompt, and of a token from an empty cache on. They take turns."""
    samples: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            prompts, tokens = samples[name]
            runner.reset()
            tokens += [time_once(functools.partial(runner.append, [n])) for n in range(STEPS)]
            runner.reset()
            prompts.append(time_once(functools.partial(runner.append, list(range(PROMPT)))))
    return {name: (statistics.median(p), statistics.median(t)) for name, (p, t) in samples.items()}


def _compile(
    path: Path, shape: dict[str, Any], options: dict[str, str], threads: int
) -> list[float]:
    """The parameters, the seconds of compiling, and the peak memory of that with the model."""
    torch.set_num_threads(threads)
    with torch.no_grad():
        model = seeded_llama(**shape)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        quantize(model, "int4", "int4")
        seconds = time_once(lambda: compile_model(model, path, CONTEXT, options=options))
    return [parameters, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]


def compile_apart(path: Path, shape: dict[str, int], options: dict[str, str]) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_compile, path, shape, options, torch.get_num_threads()).result()


def count_payload(path: Path) -> int:
    """The bytes of the packed weights and the other parameters."""
    tensors = native.ProgramFile(path, True).tensors
    return sum(t.nbytes for name, t in tensors.items() if not name.startswith("husk."))


def run(options: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as name:
        small, fast, gguf = (Path(name, file) for file in ("small.husk", "fast.husk", "q4_0.gguf"))
        _, compiling, _ = compile_apart(small, {}, options)
        compile_apart(fast, {}, options | {"precision": "fast"})
        loading = time_once(lambda: husk.load(small))
        mapping = time_once(lambda: husk.load(small, mmap=True))
        runners: dict[str, Any] = {"Husk": Saved(small), "Husk, fast": Saved(fast)}
        try:
            llama.write_gguf(seeded_llama(), gguf)
            runners["llama.cpp"] = llama.Llama(gguf, CONTEXT, torch.get_num_threads())
        except ImportError as error:
            print(f"Left out: {error}")
        times = race(runners, rounds=11)
        rows = [[name, f"{t * 1e3:.2f}", f"{p * 1e3:.0f}"] for name, (p, t) in times.items()]
        print_table("A saved 135M Llama in 4 bits", [["", "ms a token", f"ms for {PROMPT}"], *rows])
        if peer := times.get("llama.cpp"):
            print_goal("decoding: speed over llama.cpp", peer[1] / times["Husk"][1], least=0.9)
            print_goal("prompt: speed over llama.cpp", peer[0] / times["Husk"][0], least=0.8)
            print_goal(
                "prompt, fast: speed over llama.cpp", peer[0] / times["Husk, fast"][0], least=1
            )
        print_goal("file over its weights", small.stat().st_size / count_payload(small), most=1.1)
        print_goal(f"loading ({loading:.2f} s) over compiling", loading / compiling, most=0.1)
        print_goal(f"mapping ({mapping:.2f} s) over compiling", mapping / compiling, most=0.1)


def run_large(options: dict[str, Any]) -> None:
    if (available := read_memory("MemAvailable", "/proc/meminfo")) < LARGE_MEMORY:
        needed = f"{LARGE_MEMORY / 1e9:.0f} GB of memory, and {available / 1e9:.0f} are available"
        print(f"\nThe large model is left out: it needs {needed}.")
        return
    with tempfile.TemporaryDirectory() as name:
        paths = {"small": Path(name, "small.husk"), "large": Path(name, "large.husk")}
        costs = [
            compile_apart(paths["small"], {}, options),
            compile_apart(paths["large"], LARGE, options),
        ]
        times = race({name: Saved(path) for name, path in paths.items()}, rounds=3)
        for cost, name in zip(costs, paths, strict=True):
            cost += [*times[name], paths[name].stat().st_size]
    scales = {"million parameters": 1e-6, "s to compile": 1, "MB at most while compiling": 1e-6}
    scales |= {f"ms for {PROMPT} tokens": 1e3, "ms a token": 1e3, "MB of file": 1e-6}
    rows = [
        [label, f"{small * scale:.1f}", f"{large * scale:.1f}", f"{large / small:.1f}"]
        for (label, scale), small, large in zip(scales.items(), *costs, strict=True)
    ]
    print_table("Saved Llamas of two sizes", [["", "small", "large", "ratio"], *rows])
