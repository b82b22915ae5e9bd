"""One token of a Llama of 135M parameters in int4, beside Inductor and eager PyTorch."""

import functools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch._inductor.output_code import CompiledFxGraph

import husk
from bench.models import GROUP, quantize_int4, seeded_llama
from bench.saved import Saved, compile_apart
from bench.timing import print_goal, print_table, side_by_side, time_once, timed
from husk._driver.builds import Builds

CONTEXT = 32


class Decoder:
    """Decodes the same token again and again."""

    def __init__(self, model: Any) -> None:
        prompt = torch.randint(0, model.config.vocab_size, (1, CONTEXT + 1))
        self._cache = transformers.DynamicCache(config=model.config)
        self._token = prompt[:, -1:].clone()
        model(prompt, cache=self._cache)

    def time(self, forward: Any) -> float:
        self._cache.crop(-1)
        return time_once(lambda: forward(self._token, cache=self._cache))


def measure_overhead(step: Callable[[], float], cls: type, name: str) -> float:
    """The median time that a step spends outside the method that runs its compiled code."""
    samples = []
    for _ in range(30):
        with timed(cls, name) as inside:
            total = step()
        assert inside, f"{cls.__name__}.{name} does not run the compiled code"
        samples.append(total - sum(inside))
    return statistics.median(samples)


def measure_saved(model: Any, forward: Any, options: dict[str, Any]) -> None:
    """Tokens 33 to 48, of the same weights."""
    with tempfile.TemporaryDirectory() as name:
        seeded_llama().save_pretrained(name)
        compile_apart(
            Path(name), path := Path(name, "model.husk"), options | {"embeddings": "int4"}
        )
        saved = Saved(path)
    prompt, token = torch.arange(CONTEXT)[None], torch.tensor([[1]])
    samples: dict[str, list[float]] = {"jit": [], "saved": []}
    for _ in range(9):
        cache = transformers.DynamicCache(config=model.config)
        forward(prompt, cache=cache)
        step = functools.partial(forward, token, cache=cache)
        samples["jit"] += [time_once(step) for _ in range(16)]
        saved.reset()
        saved.append(prompt[0].tolist())
        samples["saved"] += [time_once(functools.partial(saved.append, [1])) for _ in range(16)]
    jit, own = (statistics.median(times) * 1e3 for times in samples.values())
    print_goal(
        f"jit: a token ({jit:.2f} ms) over a saved program's ({own:.2f})", jit / own, most=1.25
    )


def run(options: dict[str, Any]) -> None:
    dense, model = seeded_llama(), seeded_llama()
    quantize_int4(model)
    decoder = Decoder(model)
    forwards = {
        "husk.jit": husk.jit(model.forward, options=options),
        "Husk backend": torch.compile(model.forward, backend="husk", options=options),
        "Inductor": torch.compile(model.forward),
        "eager": model.forward,
        "eager, dense float32": dense.forward,
    }
    steps = {name: functools.partial(decoder.time, forward) for name, forward in forwards.items()}
    # Husk goes first, and so also pays for whatever the compilers share.
    first = {}
    for name, step in steps.items():
        husk.refresh()  # Neither front end may use the weights that the other has packed.
        first[name] = step()
    times = side_by_side(steps, rounds=8)
    overheads = {
        "husk.jit": measure_overhead(steps["husk.jit"], Builds, "call"),
        "Husk backend": measure_overhead(steps["Husk backend"], Builds, "call"),
        "Inductor": measure_overhead(steps["Inductor"], CompiledFxGraph, "__call__"),
    }

    rows = [["", "ms a token", "of that, guards and unwrapping", "cold first call, s"]]
    for name in steps:
        overhead = f"{overheads[name] * 1e3:.1f}" if name in overheads else ""
        rows.append([name, f"{times[name] * 1e3:.1f}", overhead, f"{first[name]:.1f}"])
    print_table(f"A 135M Llama in int4 g{GROUP} and float32, one token after {CONTEXT}", rows)
    print_goal("backend: speed over Inductor", times["Inductor"] / times["Husk backend"], least=10)
    print_goal(
        "backend: first call over Inductor's", first["Husk backend"] / first["Inductor"], most=1 / 3
    )
    print_goal(
        "jit: first call over Inductor's", first["husk.jit"] / first["Inductor"], most=1 / 30
    )
    print_goal(
        "jit: guards and unwrapping over Inductor's",
        overheads["husk.jit"] / overheads["Inductor"],
        most=1 / 3,
    )
    dense_time = times["eager, dense float32"]
    print_goal("jit: speed over dense float32 eager", dense_time / times["husk.jit"], least=6.5)
    measure_saved(model, husk.jit(model.forward, options=options), options)
