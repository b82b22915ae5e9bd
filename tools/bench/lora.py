"""One LoRA step on a Llama of 135M parameters in NF4, beside Inductor and eager PyTorch."""

import ctypes
import functools
import gc
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torchao.quantization import to_nf4

import husk
from bench.models import seeded_llama
from bench.timing import print_goal, print_table, read_memory, side_by_side, time_once

TOKENS = 128
EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "lora_nf4.py"
NAMES = ("husk.jit", "Husk backend", "Inductor", "eager")


def make_model() -> Any:
    spec = importlib.util.spec_from_file_location("lora_nf4", EXAMPLE)
    assert spec and spec.loader
    example = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    model = seeded_llama().train()
    example.add_adapters(model)
    return model


def make_step(name: str, model: Any, options: dict[str, Any]) -> Callable[[], None]:
    wrappers: dict[str, Callable[[Any], Any]] = {
        "husk.jit": functools.partial(husk.jit, options=options),
        "Husk backend": functools.partial(torch.compile, backend="husk", options=options),
        "Inductor": torch.compile,
        "eager": lambda forward: forward,
    }
    forward = wrappers[name](model.forward)
    tokens = torch.randint(0, model.config.vocab_size, (1, TOKENS))
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), fused=True)

    @torch.enable_grad()
    def step() -> None:
        forward(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def print_memory(name: str, options: dict[str, Any]) -> None:
    """Runs in a process of its own, whose large blocks go back to the system when freed."""
    step = make_step(name, make_model(), options)
    step()
    step()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    resting = read_memory("VmRSS")
    step()
    print(json.dumps([resting, read_memory("VmHWM")]))


def measure_memory(name: str, options: dict[str, Any]) -> list[float]:
    """The megabytes of the whole process, between two steps and at the peak of one."""
    command = [sys.executable, "-m", "bench.lora", name, json.dumps(options)]
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": "65536"}
    output = subprocess.check_output(command, env=environment, text=True)
    return [size / 1e6 for size in json.loads(output.splitlines()[-1])]


def measure_product(options: dict[str, Any], size: int = 4096) -> None:
    weight = to_nf4(torch.randn(size, size), 64, 64)
    dense = weight.get_original_weight()
    x, tangent = torch.randn(TOKENS, size, requires_grad=True), torch.randn(TOKENS, size)

    def differentiate(layer: Callable[..., Any], weight: torch.Tensor) -> Callable[[], object]:
        with torch.enable_grad():
            result = layer(x, weight)
        return functools.partial(torch.autograd.grad, result, x, tangent, retain_graph=True)

    linear = torch.nn.functional.linear
    contestants = {
        "Husk, NF4": differentiate(husk.jit(linear, options=options), weight),
        "eager, NF4": differentiate(linear, weight),
        "eager, dense float32": differentiate(linear, dense),
    }
    rows = [[name, f"{time * 1e3:.1f}"] for name, time in side_by_side(contestants).items()]
    print_table(
        f"The gradient of {TOKENS} rows through {size} x {size} weights", [["", "ms"], *rows]
    )


def run(options: dict[str, Any]) -> None:
    measure_product(options)
    model = make_model()
    steps = {name: make_step(name, model, options) for name in NAMES}
    first = {name: time_once(step) for name, step in steps.items()}
    times = side_by_side(steps, rounds=5, repeats=2)
    memory = {name: measure_memory(name, options) for name in NAMES}

    rows = [["", "s a step", "cold first step, s", "MB at rest", "MB at the peak"]]
    for name in NAMES:
        sizes = (f"{size:.0f}" for size in memory[name])
        rows.append([name, f"{times[name]:.2f}", f"{first[name]:.0f}", *sizes])
    print_table(f"LoRA on a 135M Llama in NF4 and float32, {TOKENS} tokens", rows)
    for own in NAMES[:2]:
        print_goal(f"{own}: speed over eager", times["eager"] / times[own], least=1.5)
        print_goal(f"{own}: speed over Inductor", times["Inductor"] / times[own], least=1)
        for peer in NAMES[2:]:
            print_goal(f"{own}: peak memory over {peer}", memory[own][1] / memory[peer][1], most=1)


if __name__ == "__main__":
    print_memory(sys.argv[1], json.loads(sys.argv[2]))
