"""Times Husk on a GPU beside its fastest peers, or tunes its schedules."""

import argparse
import json
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import husk
from bench.gpu import layer, llama, products, tuning
from bench.gpu.machine import Machine


def measure(machine: Machine, arguments: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    if arguments.tune:
        yield (
            "schedules",
            tuning.run(machine, Path(arguments.table or f"{machine.architecture}.json")),
        )
        return
    layers = arguments.layers or (1 if machine.simulates else 32)
    model = llama.Contest(machine, layers) if arguments.only in (None, "model") else None
    contests = products.prepare(machine) if arguments.only in (None, "products") else []
    if model:
        model.wait()  # Nothing is timed while anything compiles.
        yield "model", model.run()
    for contest in contests:
        yield "{} x {}".format(*contest.shape), contest.run()
    if arguments.only in (None, "layer"):
        yield "layer", layer.run(machine)


def main() -> None:
    parser = argparse.ArgumentParser(prog="run.py bench", description=__doc__)
    parser.add_argument(
        "--simulate", action="store_true", help="run small sizes on the CPU, untimed"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    parser.add_argument("--only", choices=("products", "layer", "model"))
    parser.add_argument(
        "--layers", type=int, choices=range(1, 33), metavar="N", help="of the model"
    )
    parser.add_argument("--tune", action="store_true", help="write a table of the best schedules")
    parser.add_argument("--table", metavar="FILE", help="(default: such as sm_90.json)")
    arguments = parser.parse_args()
    if not arguments.simulate and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU here. To run the kernels on the CPU, pass --simulate.")

    machine, start = Machine(arguments.simulate), time.perf_counter()
    results: dict[str, Any] = {"machine": machine.name, "torch": torch.__version__}
    print(f"{machine.name}, torch {torch.__version__}", flush=True)
    warnings.simplefilter("error", husk.HuskWarning)  # A fallback must not be timed as Husk.
    with tempfile.TemporaryDirectory() as caches, machine.used(), torch.no_grad():
        # Empty caches make every first call a cold one.
        os.environ["HUSK_CACHE_DIR"] = os.path.join(caches, "husk")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(caches, "inductor")
        for name, result in measure(machine, arguments):
            results |= {name: result, "seconds": time.perf_counter() - start}
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))
    print(f"\nThat took {results['seconds']:.0f} s.")
    sys.exit(any("failure" in own for own in results.get("model", {}).values()))


if __name__ == "__main__":
    main()
