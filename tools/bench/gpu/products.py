"""Single products, beside cuBLAS, PyTorch's int4 operator and Humming."""

import functools
import importlib
import sys
from typing import Any

import torch
import torch.nn.functional as F

from bench.gpu.machine import Call, Machine
from bench.gpu.weights import (
    BF16,
    FORMATS,
    GROUP,
    SHAPES,
    SIMULATED_SHAPES,
    Shape,
    Weights,
    find_error,
)
from bench.timing import print_table

ROWS = (1, 8, 16, 32, 64, 128, 256, 512)
MAX_ERROR = 1e-2


def _make_humming(machine: Machine, dense: torch.Tensor) -> list[Call]:
    make: Any = importlib.import_module("humming.layer").HummingLayer
    layers = []
    for _ in range(machine.count_copies(dense.numel() / 2)):
        layer = make(*dense.shape, {"dtype": "int4", "group_size": GROUP}, torch_dtype=BF16).cuda()
        layer.load_from_unquantized(dense)
        layer.transform()
        layers.append(layer)
    x = dense[:4].clone()
    if (error := find_error(layers[0](x), F.linear(x, dense))) > 0.2:  # Its own quantization.
        raise RuntimeError(f"its result is off by {error:.2g}")
    return layers


class Contest:
    """Making one compiles and packs all that `run` times."""

    def __init__(self, machine: Machine, shape: Shape) -> None:
        self._machine, self.shape = machine, shape
        self._rows = ROWS[::3] if machine.simulates else ROWS
        copies = machine.count_copies(2 * shape[0] * shape[1])
        dense = torch.randn(copies, *shape, dtype=BF16, device=machine.device)
        self._calls: dict[str, list[Call]] = {
            "cuBLAS, bfloat16": [functools.partial(F.linear, weight=weight) for weight in dense]
        }
        weights = {name: Weights(machine, form, shape) for name, form in FORMATS.items()}
        self._inputs = {rows: weights["int4"].draw_input(rows) for rows in self._rows}
        if not machine.simulates:
            tiles = weights["int4 with offsets"]
            self._calls["_weight_int4pack_mm"] = tiles.bind(tiles.form.multiply)
            try:
                self._calls["Humming, int4"] = _make_humming(machine, dense[0])
            except Exception as error:
                print(f"Humming is left out: {error!r}", file=sys.stderr)
        for name, own in weights.items():
            self._calls[f"Husk, {name}"] = own.bind(own.program)
            if not machine.simulates or name != "int4 with offsets":
                self._check(name, own)

    def _check(self, name: str, weights: Weights) -> None:
        for rows, x in self._inputs.items():
            arguments = x, *weights.copies[-1]
            error = find_error(weights.program(*arguments), weights.form.multiply(*arguments))
            if not error <= MAX_ERROR:
                raise RuntimeError(f"{name}, {self.shape}, {rows} rows: the error is {error:.2g}")

    def run(self) -> dict[str, dict[int, float | None]]:
        times: dict[str, dict[int, float | None]] = {name: {} for name in self._calls}
        for rows, x in self._inputs.items():
            for name, calls in self._calls.items():
                times[name][rows] = self._machine.time(calls, x)
        table = [["rows", *map(str, self._rows)]]
        table += [
            [name, *(f"{t:.1f}" if t else "ran" for t in own.values())]
            for name, own in times.items()
        ]
        print_table("{} x {}, microseconds".format(*self.shape), table)
        return times


def prepare(machine: Machine) -> list[Contest]:
    return [
        Contest(machine, shape) for shape in (SIMULATED_SHAPES if machine.simulates else SHAPES)
    ]
