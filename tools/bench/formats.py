"""One row times a weight in each of the richer formats, beside ggml, eager and Inductor."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import husk
from bench import ggml
from bench.kernels import ELEMENTS, GROUP, Contestant, compare, make_inputs, race, with_husk

SIZE = 4096
COUNT = ELEMENTS // SIZE**2
#: With the least speed over ggml that each should have.
KINDS = {"Q4_K": 1.15, "Q6_K": 1.15, "IQ4_XS": 1.15, "Q2_K": 1, "IQ3_S": 1}


def measure_gguf(kind: str, options: Mapping[str, Any]) -> None:
    # The search for vectors is slow, so a few rows are repeated.
    blocks = ggml.quantize(torch.randn(256, SIZE) / 50, kind).repeat(SIZE // 256, 1)
    weights = [husk.formats.GGUFTensor.from_blocks(blocks.roll(n, 0), kind) for n in range(COUNT)]
    x, peer = torch.randn(1, SIZE), ggml.Weights(blocks, kind, COUNT)
    contestants = {
        "Husk": with_husk(x, list(weights), options),
        "ggml": Contestant(peer.bind(make_inputs(x, COUNT)), COUNT),
    }
    for contestant in contestants.values():
        contestant.expected = x.double() @ weights[0].dequantize().double().T
    results = race(f"{kind}, {SIZE} x {SIZE}, one row", contestants, 9)
    compare(results, "speed over ggml", "ggml", "Husk", least=KINDS[kind])


class Layer(nn.Module):
    """Codes of 4 bits, two to a byte."""

    def __init__(self, decode: Callable[["Layer", Tensor], Tensor]) -> None:
        super().__init__()
        self.decode = decode
        self.packed = nn.Buffer(torch.randint(256, (SIZE, SIZE // 2), dtype=torch.uint8))
        self.tables = nn.Buffer(torch.randn(SIZE, 16))
        self.scale = nn.Buffer(torch.rand(SIZE, SIZE // GROUP, 1).half() / 8)

    def dequantize(self) -> Tensor:
        return self.decode(self, torch.stack([self.packed & 15, self.packed >> 4], -1).flatten(1))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.dequantize())


def in_one_table(layer: Layer, codes: Tensor) -> Tensor:
    return layer.tables[0][codes.long()]


def in_own_tables(layer: Layer, codes: Tensor) -> Tensor:
    return layer.tables.gather(1, codes.long())


def on_a_curve(layer: Layer, codes: Tensor) -> Tensor:
    groups: Tensor = (codes.float() - 8).unflatten(1, (-1, GROUP))
    return (groups * layer.scale).tanh().flatten(1)


def _apply_each(layers: list[Layer], inputs: list[Tensor]) -> list[Tensor]:
    return [layer(x) for layer, x in zip(layers, inputs, strict=True)]


def enter(layers: list[Layer], compile_: Callable[[Any], Any], x: Tensor) -> Contestant:
    call, inputs = compile_(_apply_each), make_inputs(x, len(layers))
    expected = x.double() @ layers[0].dequantize().double().T
    return Contestant(lambda: call(layers, inputs)[0], len(layers), expected)


def run(options: Mapping[str, Any]) -> None:
    torch.manual_seed(0)
    for kind in KINDS:
        measure_gguf(kind, options)

    x, jit = torch.randn(1, SIZE), functools.partial(husk.jit, options=options)
    tables = {"one table": in_one_table, "a table for each row": in_own_tables}
    contestants = {
        n: enter([Layer(own) for _ in range(COUNT)], jit, x) for n, own in tables.items()
    }
    results = race(f"Tables of 16, {SIZE} x {SIZE}, one row", contestants, 9)
    compare(results, "time of own tables over one", *reversed(tables), most=1.3)

    layers = [Layer(on_a_curve) for _ in range(COUNT)]
    contestants = {
        "Husk": enter(layers, jit, x),
        "Inductor": enter(layers[:4], functools.partial(torch.compile, dynamic=False), x),
        "eager": enter(layers[:2], lambda function: function, x),
    }
    results = race(f"tanh after the scale, {SIZE} x {SIZE}, one row", contestants, 5)
    compare(results, "speed over eager", "eager", "Husk", least=10)
    compare(results, "speed over Inductor", "Inductor", "Husk", least=5)
