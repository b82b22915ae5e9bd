"""Makes random weight formats, and checks that each is fused and gives eager's numbers."""

import argparse
import collections
import contextlib
import functools
import importlib
import multiprocessing
import sys
import warnings

import torch

import husk
from environment import ROOT

_CHECKS = {
    "cpu": "check_products",
    "cuda": "check_products",
    "cpu-gradient": "check_gradient",
    "cuda-gradient": "check_gradient",
    "linalg": "check_in_linalg",
}


def judge(ways: list[str], seed: int) -> list[tuple[str, str]]:
    """Each way, and what is wrong in it."""
    torch.set_num_threads(1)
    trials = importlib.import_module("format_trials")
    model, verdicts = importlib.import_module("random_kinds").RandomKind(seed), []
    for way in ways:
        place = husk.testing.simulated_gpu() if "cuda" in way else contextlib.nullcontext()
        try:
            with place, torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("error", husk.HuskWarning)
                getattr(trials, _CHECKS[way])(model)
            verdicts.append((way, ""))
        except Exception as error:
            verdicts.append((way, f"{model}, {way}: {' '.join(str(error).split())[:600]}"))
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev sweep formats", description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="(default: 0 to COUNT)")
    parser.add_argument("--count", type=int, default=2000, help="(default: %(default)s)")
    parser.add_argument("--first", type=int, default=0, help="the seed to start at")
    parser.add_argument(
        "--ways", nargs="+", choices=_CHECKS, default=["cpu", "cuda"], help="(default: cpu cuda)"
    )
    arguments = parser.parse_args()
    sys.path.append(str(ROOT / "test" / "python"))
    seeds = arguments.seeds or range(arguments.first, arguments.first + arguments.count)
    counts: collections.Counter[str] = collections.Counter()
    with multiprocessing.get_context("spawn").Pool() as pool:
        for verdicts in pool.imap_unordered(functools.partial(judge, arguments.ways), seeds):
            for way, fault in verdicts:
                counts[f"{way} {'wrong' if fault else 'right'}"] += 1
                if fault:
                    print(fault, flush=True)
    print(dict(sorted(counts.items())))
    sys.exit(any(name.endswith("wrong") for name in counts))


if __name__ == "__main__":
    main()
