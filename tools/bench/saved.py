"""A saved 135M Llama in int4 beside llama.cpp."""

import functools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

import husk
from bench import llama
from bench.models import seeded_llama
from bench.processes import Cost, run_apart
from bench.shapes import write_gguf
from bench.timing import print_goal, print_table, time_once
from husk._base.native import native

PROMPT, STEPS, CONTEXT = 128, 64, 2048


class Saved:
    def __init__(self, path: Path) -> None:
        self._program = husk.load(path)
        self.reset = self._program.reset

    def append(self, tokens: list[int]) -> None:
        self._logits = self._program(torch.tensor([tokens]))

    def get_logits(self, count: int) -> torch.Tensor:
        return self._logits[0, :count]  # type: ignore[no-any-return]


def race(
    runners: dict[str, Any], rounds: int, steps: int = STEPS
) -> dict[str, tuple[float, float]]:
    """The median seconds of a prompt, and of a token from an empty cache on. They take turns."""
    samples: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            prompts, tokens = samples[name]
            runner.reset()
            tokens += [time_once(functools.partial(runner.append, [n])) for n in range(steps)]
            runner.reset()
            prompts.append(time_once(functools.partial(runner.append, list(range(PROMPT)))))
    return {name: (statistics.median(p), statistics.median(t)) for name, (p, t) in samples.items()}


def compile_apart(
    folder: Path, path: Path, options: dict[str, str], release: Path | None = None
) -> Cost:
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = ["-m", "husk", "compile", folder, "-o", path, "--quantize=int4", *flags]
    return run_apart(*command, f"--context={CONTEXT}", release=release)


def count_payload(path: Path) -> int:
    """The bytes of the packed weights and the other parameters."""
    tensors = native.ProgramFile(path, True).tensors
    return sum(t.nbytes for name, t in tensors.items() if not name.startswith("husk."))


def run(options: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as name:
        small, fast, gguf = (Path(name, file) for file in ("small.husk", "fast.husk", "q4_0.gguf"))
        model, folder, options = (
            seeded_llama(),
            Path(name, "model"),
            options | {"embeddings": "int4"},
        )
        model.save_pretrained(folder)
        compiling = compile_apart(folder, small, options).seconds
        compile_apart(folder, fast, options | {"precision": "fast"})
        loading = time_once(lambda: husk.load(small))
        mapping = time_once(lambda: husk.load(small, mmap=True))
        runners: dict[str, Any] = {"Husk": Saved(small), "Husk, fast": Saved(fast)}
        try:
            write_gguf(model.config, gguf, "Q4_0", model.parameters())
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
