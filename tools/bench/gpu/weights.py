"""The weights that are timed: random codes, in formats that are written in plain PyTorch."""

import dataclasses
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import husk
from bench.gpu.machine import Call, Machine

BF16 = torch.bfloat16
GROUP = 128
Shape = tuple[int, int]
#: Outputs and inputs: an 8B Llama's keys, queries, gate and way down, and a square.
SHAPES = ((1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336), (8192, 8192))
SIMULATED_SHAPES = ((128, 512),)


def _scale(values: Tensor, scale: Tensor) -> Tensor:
    return torch.flatten(values.unflatten(1, (scale.size(1), -1)) * scale[..., None], 1)


def multiply_integers(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
    return F.linear(x, _scale(codes.to(x.dtype), scale))


def multiply_entries(x: Tensor, codes: Tensor, scale: Tensor, table: Tensor) -> Tensor:
    return F.linear(x, _scale(table[codes.int()], scale))


def multiply_tiles(x: Tensor, codes: Tensor, planes: Tensor) -> Tensor:
    return torch._weight_int4pack_mm(x, codes, GROUP, planes)


def _draw_scale(*sizes: int) -> Tensor:
    return torch.rand(sizes).add(0.5).div(256).to(BF16)


def _draw_int4(rows: int, columns: int) -> list[Tensor]:
    codes = torch.randint(-8, 8, (rows, columns), dtype=torch.int8)
    return [codes, _draw_scale(rows, columns // GROUP)]


def _draw_int8(rows: int, columns: int) -> list[Tensor]:
    return [torch.randint(-128, 128, (rows, columns), dtype=torch.int8), _draw_scale(rows, 1)]


def _draw_table4(rows: int, columns: int) -> list[Tensor]:
    quantiles = torch.linspace(0.03, 0.97, 16).mul(2).sub(1).erfinv().to(BF16)
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
    return [codes, _draw_scale(rows, columns // 64), quantiles]


def _draw_tiles(rows: int, columns: int) -> list[Tensor]:
    codes = torch.randint(-(2**31), 2**31, (rows // 8, columns // 128, 32, 4), dtype=torch.int32)
    return [codes, _draw_scale(columns // GROUP, rows, 2)]


@dataclasses.dataclass(frozen=True)
class Format:
    #: What a table of schedules calls its codes.
    codes: str
    bits: int
    draw: Callable[[int, int], list[Tensor]]
    multiply: Callable[..., Tensor]


FORMATS = {
    "int4": Format("int4", 4, _draw_int4, multiply_integers),
    "int4 with offsets": Format("int4", 4, _draw_tiles, multiply_tiles),
    "4-bit table": Format("table4", 4, _draw_table4, multiply_entries),
    "int8": Format("int8", 8, _draw_int8, multiply_integers),
}


class Weights:
    """Enough different weights of one format and shape to keep the cache cold."""

    def __init__(self, machine: Machine, form: Format, shape: Shape) -> None:
        self.form, self.shape = form, shape
        count = machine.count_copies(shape[0] * shape[1] * form.bits / 8)
        with machine.device:
            self.copies = [form.draw(*shape) for _ in range(count)]
            self.example = torch.randn(2, shape[1], dtype=BF16)
        free = ({0: torch.export.Dim.AUTO}, *[None] * len(self.copies[0]))
        self.program = husk.export(form.multiply, (self.example, *self.copies[0]), None, free)
        if not self.program.report().fused:
            raise RuntimeError(f"the product is not fused: {self.program.report()}")

    def bind(self, multiply: Callable[..., Tensor]) -> list[Call]:
        return [functools.partial(_call, multiply, parts) for parts in self.copies]

    def draw_input(self, rows: int) -> Tensor:
        return self.example.new_empty(rows, self.shape[1]).normal_()


def _call(multiply: Callable[..., Tensor], parts: list[Tensor], x: Tensor) -> Tensor:
    return multiply(x, *parts)


def find_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
