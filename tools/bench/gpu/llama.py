"""One token of a seeded Llama of 8B parameters, beside eager PyTorch and Inductor."""

import collections
import inspect
import multiprocessing
import statistics
import time
import traceback
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers
from torchao import quantization as ao

import husk
from bench.gpu.machine import Machine
from bench.gpu.weights import BF16, GROUP, find_error
from bench.timing import print_table, timed
from husk._base.native import native

PROMPT, CONTEXT = 128, 256
_GRAPHS = "reduce-overhead"
#: Whether the weights are quantized, and what is made of the model's `forward`.
CONTESTANTS: dict[str, tuple[bool, Callable[[Any], Any]]] = {
    "Husk backend, graphs": (True, lambda f: torch.compile(f, backend="husk", mode=_GRAPHS)),
    "husk.jit": (True, husk.jit),
    "Inductor, graphs": (True, lambda f: torch.compile(f, mode=_GRAPHS)),
    "Inductor, graphs, bfloat16": (False, lambda f: torch.compile(f, mode=_GRAPHS)),
    "eager": (True, lambda f: f),
}
_SIMULATED = ("husk.jit", "eager")


def make_model(machine: Machine, layers: int, is_quantized: bool) -> Any:
    shrink = 32 if machine.simulates else 1
    config = transformers.LlamaConfig(
        vocab_size=128256 // shrink**2,
        hidden_size=4096 // shrink,
        intermediate_size=14336 // shrink // GROUP * GROUP,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    torch.manual_seed(0)
    with machine.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).eval()
    if is_quantized and machine.simulates:
        ao.quantize_(model, ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(GROUP)))  # type: ignore[attr-defined]
    elif is_quantized:
        ao.quantize_(model, ao.Int4WeightOnlyConfig(GROUP, int4_packing_format="tile_packed_to_4d"))
    return model


class Decoder:
    """Generates after a seeded prompt, which runs in eager PyTorch, with a static cache."""

    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        keyword = (
            "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        )
        self._forward = forward
        self._cache = {
            keyword: transformers.StaticCache(config=model.config, max_cache_len=CONTEXT)
        }
        prompt = torch.arange(PROMPT, device=model.device)[None] % model.config.vocab_size
        model(prompt, **self._cache, logits_to_keep=1)
        self._token = prompt[:, :1].clone()

    def step(self) -> torch.Tensor:
        logits: torch.Tensor = self._forward(self._token, **self._cache).logits
        self._token = logits.argmax(-1)
        return logits

    def warm_up(self) -> torch.Tensor:
        """Feeds one token again and again, so that all contestants get the same ones."""
        token = self._token
        for _ in range(4):
            self._token = token.clone()
            logits = self.step()
        return logits


def profile(decoder: Decoder) -> list[dict[str, Any]]:
    """The kernels of one token, by their total time. Those that start early include their wait."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        decoder.step()
        torch.cuda.synchronize()
    times = collections.defaultdict(list)
    for event in profiler.events() or ():
        if event.device_time:
            times[event.name].append(event.device_time)
    kernels = sorted(times.items(), key=lambda pair: -sum(pair[1]))
    return [{"kernel": k, "launches": len(own), "microseconds": sum(own)} for k, own in kernels]


def _contend(machine: Machine, name: str, layers: int, parent: Connection) -> dict[str, Any]:
    is_quantized, convert = CONTESTANTS[name]
    model = make_model(machine, layers, is_quantized)
    expected = Decoder(model, model.forward).warm_up()
    decoder, start = Decoder(model, convert(model.forward)), time.perf_counter()
    with timed(native.Executable, "prepare") as packing:
        result = {"error": find_error(decoder.warm_up(), expected)}
    result |= {"first_calls_s": time.perf_counter() - start, "packing_s": sum(packing)}
    parent.send(None)
    parent.recv()
    if machine.simulates:
        return result

    samples, tokens = [], 16
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(tokens):
            decoder.step()
        machine.synchronize()
        samples.append((time.perf_counter() - start) / tokens)
    return result | {"ms": statistics.median(samples) * 1e3, "kernels": profile(decoder)}


def _work(machine: Machine, name: str, layers: int, parent: Connection) -> None:
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", husk.HuskWarning)  # A fallback must not be timed as Husk.
    try:
        with machine.used(), torch.no_grad():
            parent.send(_contend(machine, name, layers, parent))
    except Exception:
        parent.send({"failure": traceback.format_exc()})


class Contest:
    """Each contestant compiles in a process of its own, all at once. They are timed in turn."""

    def __init__(self, machine: Machine, layers: int) -> None:
        self._layers, self._children = layers, {}
        self._failures: dict[str, dict[str, Any] | None] = {}
        context = multiprocessing.get_context("spawn")
        for name in _SIMULATED if machine.simulates else CONTESTANTS:
            self._children[name], other = context.Pipe()
            context.Process(target=_work, args=(machine, name, layers, other), daemon=True).start()
            other.close()

    def wait(self) -> None:
        self._failures = {name: _receive(child) for name, child in self._children.items()}

    def run(self) -> dict[str, Any]:
        results: dict[str, Any] = dict(self._failures)
        table = [["", "ms a token", "launches", "first calls, s", "packing, s", "error"]]
        for name, child in self._children.items():
            if not results[name]:
                child.send(None)
                results[name] = _receive(child)
            if "failure" in (own := results[name]):
                print(f"\n{name} has failed:\n{own['failure']}")
                continue
            launches = sum(kernel["launches"] for kernel in own.get("kernels", ()))
            cells = [f"{own['ms']:.2f}" if "ms" in own else "ran", str(launches or "")]
            cells += [
                f"{own['first_calls_s']:.0f}",
                f"{own['packing_s']:.1f}",
                f"{own['error']:.1e}",
            ]
            table.append([name, *cells])
        print_table(f"A Llama of {self._layers} layers in int4, after {PROMPT} tokens", table)
        return results


def _receive(child: Connection) -> Any:
    try:
        return child.recv()
    except EOFError:
        return {"failure": "its process has died"}
