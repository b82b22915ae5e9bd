"""Builds Husk's runtime, checks each CUDA kernel, and times the large ones beside PyTorch's.

It needs torch 2.11 or later, CMake and a C++20 compiler, and nothing from a network.
"""

import argparse
import gzip
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

HERE = Path(__file__).resolve().parent
TIMED_ROWS = (1, 8, 16, 32, 64, 128, 256)
#: Calls go round copies of a weight that fill the cache this many times.
CACHE_FILLS = 3

Call = Callable[[Tensor], Tensor]


def build() -> None:
    folder = HERE / "build"
    for arguments in (
        ["-S", HERE, "-B", folder, f"-DPython_EXECUTABLE={sys.executable}"],
        ["--build", folder, "--parallel", os.cpu_count() or 1],
    ):
        subprocess.run(["cmake", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    torch.ops.load_library(str(folder / "libhusk_bundle.so"))


class Runner:
    def __init__(self, simulates: bool) -> None:
        self.simulates, self.device = simulates, "cpu" if simulates else "cuda"
        major, minor = (9, 0) if simulates else torch.cuda.get_device_capability()
        self.capability = 10 * major + minor

    def load(self, case: dict[str, Any], kind: str) -> int:
        """The program for the newest architecture that the GPU has."""
        built = [architecture for own, architecture in case["programs"] if own == kind]
        suitable = max((a for a in built if a <= self.capability), default=min(built))
        text = gzip.decompress(bytes(case["programs"][kind, suitable].tolist())).decode()
        return int(torch.ops.husk_bundle.load(text))

    def call(self, program: int, inputs: list[Tensor | None], x: Tensor) -> Tensor:
        arguments = [x if tensor is None else tensor for tensor in inputs]
        result: Tensor = torch.ops.husk_bundle.run(program, arguments, self.simulates)
        return result

    def move(self, tensor: Tensor) -> Tensor:
        """Keeps the strides, which the program relies on."""
        storage = tensor.untyped_storage().to(device=self.device)
        place = tensor.storage_offset(), tensor.size(), tensor.stride()
        return tensor.new_empty(0, device=self.device).set_(storage, *place)

    def check(self, case: dict[str, Any]) -> dict[str, Any]:
        x, worst = case["x"].to(self.device), 0.0
        calls = {
            kind: partial(
                self.call, self.load(case, kind), [t if t is None else self.move(t) for t in inputs]
            )
            for kind, inputs in case["inputs"].items()
        }
        for rows in (rows for rows in case["rows"] if rows <= len(x)):
            call, expected = calls["one" if rows == 1 else "any"], case["expected"][:rows].double()
            actual = call(x[:rows])
            error = float((actual.cpu().double() - expected).norm() / expected.norm())
            if not error <= case["bound"]:
                raise RuntimeError(f"with {rows} rows the error is {error:.2g}")
            if not torch.equal(call(x[:rows]), actual):
                raise RuntimeError(f"with {rows} rows the result changes from call to call")
            worst = max(worst, error)
        return {"error": worst}

    def time(self, case: dict[str, Any]) -> dict[str, Any]:
        """Microseconds for each contestant and number of rows."""
        size = case["size"]
        cache = 0 if self.simulates else torch.cuda.get_device_properties().L2_cache_size

        def count_copies(bits: float) -> int:
            return max(1, math.ceil(CACHE_FILLS * cache / (size * size * bits / 8)))

        def repeat(shape: tuple[int, ...], sample: Tensor, shift: int) -> Tensor:
            """The codes differ from copy to copy, since equal weights share one packed copy."""
            count = math.prod(shape)
            sample = sample.roll(shift if count == num_codes else 0)
            return sample.to(self.device).repeat(-(-count // len(sample)))[:count].view(shape)

        num_codes = max(math.prod(part[0]) for part in case["inputs"] if part)
        copies = [
            [part and repeat(part[0], part[1], number) for part in case["inputs"]]
            for number in range(count_copies(case["bits"]))
        ]
        dense = torch.randn(count_copies(16), size, size, device=self.device, dtype=torch.bfloat16)
        peers: dict[str, list[Call]] = {
            "cuBLAS": [partial(torch.nn.functional.linear, weight=weight) for weight in dense]
        }
        parts = [sorted((t for t in inputs if t is not None), key=Tensor.dim) for inputs in copies]
        if parts[0][-1].dim() == 4 and not self.simulates:
            peers["_weight_int4pack_mm"] = [partial(_int4pack_mm, *own) for own in parts]

        programs = {kind: self.load(case, kind) for kind in ("one", "any")}
        times: dict[str, Any] = {}
        for rows in TIMED_ROWS[:2] if self.simulates else TIMED_ROWS:
            x = torch.randn(rows, size, device=self.device, dtype=torch.bfloat16)
            program = programs["one" if rows == 1 else "any"]
            own: list[Call] = [partial(self.call, program, inputs) for inputs in copies]
            for name, calls in {"Husk": own, **peers}.items():
                times.setdefault(name, {})[rows] = self.measure(calls, x)
        return times

    def measure(self, calls: list[Call], x: Tensor) -> float | None:
        """The median of replays of a CUDA graph, which leaves out the cost of Python."""
        expected = [call(x) for call in calls]
        if self.simulates:
            return None
        graph, rounds, samples = torch.cuda.CUDAGraph(), 4, []
        with torch.cuda.graph(graph):
            results = [call(x) for _ in range(rounds) for call in calls]
        for _ in range(30):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            samples.append(start.elapsed_time(end) * 1000 / len(results))
        torch.testing.assert_close(results[: len(calls)], expected)
        return float(statistics.median(samples[5:]))


def _int4pack_mm(planes: Tensor, codes: Tensor, x: Tensor) -> Tensor:
    return torch._weight_int4pack_mm(x, codes, 128, planes)


def print_times(name: str, times: dict[str, dict[int, float | None]]) -> None:
    def print_row(title: str, cells: Any) -> None:
        print(f"  {title:<32}" + "".join(f"{cell:>9}" for cell in cells))

    own = times["Husk"]
    if None in own.values():
        print(f"{name}: ran, but a simulation has no times")
        return
    print(f"{name}, in microseconds")
    print_row("rows", own)
    for contestant, row in times.items():
        print_row(contestant, (f"{time:.1f}" for time in row.values()))
        if row is not own:
            ratios = (a / b for a, b in zip(row.values(), own.values(), strict=True) if a and b)
            print_row("  speed of Husk over that", (f"{ratio:.2f}" for ratio in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true", help="run the PTX on the CPU")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if not arguments.simulate and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU here. To check the kernels on the CPU, pass --simulate.")
    try:
        build()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The runtime could not be built: {error}")

    runner = Runner(arguments.simulate)
    machine = "the simulator" if arguments.simulate else torch.cuda.get_device_name()
    results: dict[str, Any] = {}
    for path in sorted(HERE.glob("cases/*.pt")):
        case = torch.load(path, weights_only=True)
        try:
            results[path.stem] = runner.time(case) if "size" in case else runner.check(case)
        except (RuntimeError, AssertionError) as error:
            results[path.stem] = {"failure": str(error)}
            print(f"FAILED {path.stem}: {error}", flush=True)
        torch.ops.husk_bundle.unload_all()
        if arguments.json:
            arguments.json.write_text(json.dumps({"machine": machine, **results}, indent=1))

    for name, result in results.items():
        if "Husk" in result:
            print_times(name, result)
    failures = sum("failure" in result for result in results.values())
    print(f"{len(results) - failures} of {len(results)} cases passed on {machine}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
