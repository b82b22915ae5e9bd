"""Several sequences, the wait for `husk generate`, an int8 cache, and prompts under `husk.jit`."""

import functools
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import husk
from bench.models import DEFAULT_MODEL, quantize_int4, seeded_llama
from bench.processes import run_apart
from bench.shapes import describe_1b, write_gguf
from bench.timing import print_goal, side_by_side, time_once
from environment import ROOT

_SEQUENCES, _STEPS, _JUDGED = 8, 24, 1024


def _decode(program: Any, numbers: list[int]) -> tuple[torch.Tensor, float]:
    """The greedy tokens of sequences of different lengths, and the median seconds of a step."""
    program.reset()
    prompts = [torch.arange(5 + 3 * n)[None] * (n + 7) for n in numbers]
    logits = torch.cat([*map(program, prompts, torch.tensor(numbers)[:, None])])
    tokens, seconds = [], []
    for _ in range(_STEPS):
        tokens.append(logits.argmax(1, keepdim=True))
        start = time.perf_counter()
        logits = program(tokens[-1], torch.tensor(numbers))
        seconds.append(time.perf_counter() - start)
    return torch.cat(tokens, 1), statistics.median(seconds)


def _measure_batch(title: str, source: object, path: Path, flags: list[str]) -> None:
    run_apart("-m", "husk", "compile", source, "-o", path, f"--batch={_SEQUENCES}", *flags)
    program, numbers = husk.load(path), list(range(_SEQUENCES))
    alone, together = [], []
    for number in numbers:
        alone.append(_decode(program, [number]))
        together.append(_decode(program, numbers))
    same = sum(own[0][0].equal(row) for own, row in zip(alone, together[0][0], strict=True))
    one, many = (statistics.median(own[1] for own in runs) for runs in (alone, together))
    print(f"\n{title}: {1 / one:.0f} tokens a second alone, {_SEQUENCES / many:.0f} together")
    print_goal("eight sequences over one", _SEQUENCES * one / many, least=3)
    print_goal("sequences with the tokens that they give alone", same, least=_SEQUENCES)


def _wait_for_output(*arguments: str) -> float:
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout
        seconds = time_once(functools.partial(child.stdout.read, 1))
        child.stdout.read()
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return seconds


def _measure_start(path: Path) -> None:
    """The import is timed until it prints too, which leaves out the end of Python."""
    own = "-m", "husk", "generate", str(path), "Name three rivers.", "-n", "4"
    bare = "-c", "import torch; print(flush=True)"
    times = list(itertools.starmap(_wait_for_output, [own, bare] * 9))
    first, importing = statistics.median(times[::2]), statistics.median(times[1::2])
    print(f"\n`husk generate` shows a token after {first:.2f} s")
    print_goal(f"over importing torch ({importing:.2f} s)", first / importing, most=1.5)


def _measure_cache(path: Path, flags: list[str]) -> None:
    """Beside the file at `path`, whose cache is in floats."""
    small = path.with_stem("int8")
    run_apart("-m", "husk", "compile", DEFAULT_MODEL, "-o", small, *flags, "--cache-format=int8")
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    ids = tokenizer((ROOT / "LICENSE").read_text(), return_tensors="pt").input_ids[:, :_JUDGED]
    exact, own = (torch.cat([*map(husk.load(file), ids.split(1, 1))]) for file in (path, small))
    errors = (own - exact).norm(dim=1) / exact.norm(dim=1)
    same = (own.argmax(1) == exact.argmax(1)).float().mean()
    print(f"\nAn int8 cache: a median error of {errors.median():.1e}, {same:.1%} the same token")
    for name, logits in ("float", exact), ("int8", own):
        loss = torch.nn.functional.cross_entropy(logits[:-1], ids[0, 1:])
        print(f"  perplexity with {name}: {loss.exp():.3f}")


def _measure_prompts(options: dict[str, Any]) -> None:
    quantize_int4(model := seeded_llama())
    forward = functools.partial(husk.jit(model.forward, options=options), logits_to_keep=1)
    calls = {str(n): functools.partial(forward, torch.arange(n)[None]) for n in (128, 2048)}
    short, long = (t * 1e3 / int(n) for n, t in side_by_side(calls, rounds=5, repeats=1).items())
    print(f"\nUnder husk.jit, a token of a prompt of 128 takes {short:.2f} ms")
    print_goal(f"one of 2048 ({long:.2f} ms) over that", long / short, most=1.4)


def run(options: dict[str, Any]) -> None:
    flags = [f"--{name}={value}" for name, value in options.items()]
    with tempfile.TemporaryDirectory() as name:
        path, small = Path(name, "model.husk"), [*flags, "--quantize=int4"]
        gguf = write_gguf(describe_1b(), Path(name, "q4_0.gguf"), "Q4_0")
        _measure_batch("A 1B Llama in Q4_0", gguf, path, flags)
        _measure_batch('The same with "fast"', gguf, path, [*flags, "--precision=fast"])
        _measure_batch(DEFAULT_MODEL, DEFAULT_MODEL, path, small)
        run_apart("-m", "husk", "compile", DEFAULT_MODEL, "-o", path, *small)
        _measure_start(path)
        _measure_cache(path, small)
    _measure_prompts(options)
