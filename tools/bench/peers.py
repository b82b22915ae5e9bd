"""Long prompts and full caches: one Q4_0 file in Husk, llama.cpp and ik_llama.cpp."""

import collections
import functools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import torch

import husk
from bench import llama
from bench.kernels import make_readers
from bench.processes import run_apart
from bench.saved import Saved
from bench.shapes import describe_1b, describe_8b, write_gguf
from bench.timing import print_goal, print_table, side_by_side, time_once

DEFAULT, FAST, SMALL = "Husk", 'Husk, "fast"', 'Husk, "fast", int8 cache'
_FLAGS = {
    DEFAULT: [],
    FAST: ["--precision=fast"],
    SMALL: ["--precision=fast", "--cache-format=int8"],
}
_STEPS, _JUDGED = 16, 64
#: For each runner, the seconds of a prompt and of a token after it, by the prompt's length.
Times = dict[str, dict[tuple[str, int], float]]


def compile_file(path: Path, name: str, context: int, options: dict[str, Any]) -> Saved:
    flags = [f"--{key}={value}" for key, value in options.items()] + _FLAGS[name]
    saved = path.with_suffix(".husk")
    run_apart("-m", "husk", "compile", path, "-o", saved, f"--context={context}", *flags)
    return Saved(saved)


def _draw_tokens(count: int) -> list[int]:
    return torch.randint(50000, (count,), generator=torch.Generator().manual_seed(count)).tolist()


def race(runners: dict[str, Any], lengths: tuple[int, ...], rounds: int) -> Times:
    """They take turns, and each time is a median."""
    samples: Any = {name: collections.defaultdict(list) for name in runners}
    for _ in range(rounds):
        for length in (0, *lengths):
            for name, runner in runners.items():
                runner.reset()
                if length:
                    read = functools.partial(runner.append, _draw_tokens(length))
                    samples[name]["prompt", length].append(time_once(read))
                steps = (functools.partial(runner.append, [n]) for n in _draw_tokens(_STEPS))
                samples[name]["token", length] += map(time_once, steps)
    return {n: {key: statistics.median(t) for key, t in own.items()} for n, own in samples.items()}


def measure_errors(runners: dict[str, Any], path: Path) -> dict[str, float]:
    """Of the logits after a prompt, in norm, against eager in float32."""
    tokens, errors = _draw_tokens(_JUDGED), {}
    expected = husk.from_pretrained(path)(torch.tensor([tokens]), logits_to_keep=1).logits[0, -1]
    for name, runner in runners.items():
        runner.reset()
        runner.append(tokens)
        errors[name] = float((runner.get_logits(len(expected)) - expected).norm() / expected.norm())
    return errors


def report(title: str, times: Times, errors: dict[str, float]) -> None:
    keys = sorted(next(iter(times.values())))
    heading = [f"{n} tokens, a second" if kind == "prompt" else f"ms after {n}" for kind, n in keys]
    rows = [
        [
            name,
            *(
                f"{n / own[k, n]:.0f}" if k == "prompt" else f"{own[k, n] * 1e3:.1f}"
                for k, n in keys
            ),
            f"{errors[name]:.1e}",
        ]
        for name, own in times.items()
    ]
    print_table(title, [["", *heading, "error"], *rows])


def compare(
    title: str, config: Any, lengths: tuple[int, ...], names: list[str], options: dict[str, Any]
) -> tuple[Times, int]:
    """Also gives the bytes of the file."""
    with tempfile.TemporaryDirectory() as folder:
        path, context = write_gguf(config, Path(folder, "q4_0.gguf"), "Q4_0"), max(lengths) + 256
        runners = {
            name: llama.PEERS[name](path, context, torch.get_num_threads())
            if name in llama.PEERS
            else compile_file(path, name, context, options)
            for name in names
        }
        errors = measure_errors(runners, path)
        report(title, times := race(runners, lengths, rounds=3), errors)
        return times, path.stat().st_size


def find_speed(times: Times, name: str, key: tuple[str, int], *peers: str) -> float:
    """Over that of the fastest of `peers`, by default of both."""
    return min(times[peer][key] for peer in peers or llama.PEERS) / times[name][key]


def _print_goals(times: Times, lengths: tuple[int, ...]) -> None:
    for key in (("prompt", length) for length in lengths):
        print_goal(
            f"{key[1]} tokens, fast: over the faster peer", find_speed(times, FAST, key), 1.2
        )
        print_goal(
            f"{key[1]} tokens: over llama.cpp", find_speed(times, DEFAULT, key, "llama.cpp"), 1
        )
    for length in (0, max(lengths)):
        for name in (DEFAULT, SMALL) if SMALL in times else (DEFAULT,):
            speed = find_speed(times, name, ("token", length))
            print_goal(f"{name}, a token after {length}: over the faster peer", speed, 1.3)


def run(options: dict[str, Any]) -> None:
    try:
        lengths = 512, 4096
        times, size = compare(
            "A 1B Llama in Q4_0", describe_1b(), lengths, [*llama.PEERS, *_FLAGS], options
        )
        _print_goals(times, lengths)
        readers = {name: own.call for name, own in make_readers(size, 1).items()}
        reading = min(side_by_side(readers, rounds=5).values())
        share = reading / times[DEFAULT]["token", 0]
        print_goal(f"a token: speed over only reading ({reading * 1e3:.1f} ms)", share, 0.95)
        # Four copies of all 32 would not fit in memory at once.
        title = "Eight layers of an 8B Llama in Q4_0"
        times, _ = compare(title, describe_8b(8), (512,), [*llama.PEERS, DEFAULT, FAST], options)
        _print_goals(times, (512,))
    except ImportError as error:
        print(f"The peers are left out: {error}")
