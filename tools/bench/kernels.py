"""Single products with large weights, beside the fastest peers and the speed of memory."""

import dataclasses
import functools
import math
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from torchao import quantization as ao

import husk
from bench import chart, ggml, onnx_runtime
from bench.timing import print_goal, print_table, side_by_side

ROOT = Path(__file__).resolve().parents[2]
CHART = ROOT / ".build" / "bench" / "kernels.svg"
SHAPES = [(4096, 4096), (11008, 4096)]
GROUP = 32
#: A call goes through copies of a weight with this many elements in all, so none stays in a cache.
ELEMENTS = 24 * 4096 * 4096

READING, DENSE, GGML = "only reading", "dense float32", "ggml Q4_0"
FAST, PACKED_OP = 'Husk, "fast"', "PyTorch's int4 op, bfloat16"


@dataclasses.dataclass
class Contestant:
    #: Computes `count` products, and gives the result of the first.
    call: Callable[[], Tensor]
    count: int
    #: What that result should be.
    expected: Tensor | None = None
    #: The bytes of each weight.
    size: int = 0


def quantize(shape: tuple[int, int], config: Any, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    layer = nn.Linear(shape[1], shape[0], bias=False, dtype=dtype)
    nn.init.normal_(layer.weight, std=0.02)
    if not isinstance(config, ao.quant_api.AOBaseConfig):
        return cast(Tensor, config(layer.weight.detach()))
    ao.quantize_(nn.Sequential(layer), config)
    return layer.weight


def intx(bits: int) -> Any:
    return ao.IntxWeightOnlyConfig(getattr(torch, f"int{bits}"), ao.PerGroup(GROUP))


def make_variants(weight: Any, count: int) -> list[Tensor]:
    """`weight`, and copies with their codes rotated. Equal ones would share one packed copy."""

    def rotate(shift: int) -> Any:
        if not hasattr(weight, "__tensor_flatten__"):
            rotated = weight.as_subclass(Tensor).roll(shift, 0).as_subclass(type(weight))
            vars(rotated).update(vars(weight))
            return rotated
        names, context = weight.__tensor_flatten__()
        inner = {name: getattr(weight, name).clone() for name in names}
        codes = max(inner.values(), key=Tensor.numel)
        codes.copy_(codes.roll(shift, 0))
        return weight.__tensor_unflatten__(inner, context, weight.shape, weight.stride())

    return list(map(rotate, range(count)))


def multiply_each(inputs: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    return list(map(nn.functional.linear, inputs, weights))


def make_inputs(x: Tensor, count: int) -> list[Tensor]:
    """Each product gets a tensor of its own, so that none can reuse another's work on it."""
    return [x.clone() for _ in range(count)]


def with_husk(x: Tensor, weights: list[Tensor], options: Mapping[str, Any]) -> Contestant:
    inputs = make_inputs(x, len(weights))
    program = husk.export(multiply_each, (inputs, weights), options=options)
    report = program.report()
    assert len(report.fused) == len(weights), report
    size, first = report.packed_bytes // len(weights), report.fused[0]
    assert first.bits and 8 * size >= 0.99 * first.bits * math.prod(first.shape), "shared copies"
    return Contestant(lambda: program(inputs, weights)[0], len(weights), size=size)


def with_pytorch(function: Callable[[Any], Tensor], weights: list[Any]) -> Contestant:
    def call() -> Tensor:
        results = [function(weight) for weight in weights]
        return results[0]

    return Contestant(call, len(weights))


def with_inductor(x: Tensor, weights: list[Tensor]) -> Contestant:
    compiled = torch.compile(multiply_each, dynamic=False)
    inputs = make_inputs(x, len(weights))
    return Contestant(lambda: compiled(inputs, weights)[0], len(weights))


def make_readers(size: int, count: int) -> dict[str, Contestant]:
    """Ways to read `size` bytes `count` times. The fastest stands for the bandwidth."""
    floats = torch.rand(size * count // 4 // 4096, 4096)
    product = functools.partial(torch.mv, floats, torch.rand(4096))
    calls: list[Callable[[], Tensor]] = [floats.sum, floats.amax, product]
    return {f"{READING} {n}": Contestant(call, count) for n, call in enumerate(calls)}


def race(title: str, contestants: Mapping[str, Contestant], rounds: int) -> chart.Results:
    times = side_by_side({name: each.call for name, each in contestants.items()}, rounds, 2)
    results: dict[str, tuple[float, float | None]] = {}
    for name, each in contestants.items():
        seconds, error = times[name] / each.count, None
        if each.expected is not None:
            error = float((each.call().double() - each.expected).norm() / each.expected.norm())
        if name.startswith(READING):
            name, seconds = READING, min(seconds, results.get(READING, (seconds,))[0])
        results[name] = seconds, error
    rows = [
        [name, f"{seconds * 1e6:.0f}", "" if error is None else f"{error:.1e}"]
        for name, (seconds, error) in results.items()
    ]
    print_table(title, [["", "us", "error"], *rows])
    return results


def compare(results: chart.Results, goal: str, name: str, base: str, **bound: float) -> None:
    if name in results and base in results:
        print_goal(goal, results[name][0] / results[base][0], **bound)


def measure_int4(shape: tuple[int, int], options: Mapping[str, Any]) -> dict[str, chart.Results]:
    """Every contestant has the same codes and scales, and is compared with the same product."""
    count = -(-ELEMENTS // (shape[0] * shape[1]))
    narrow: Any = quantize(shape, intx(4))
    codes, scales = narrow.qdata, narrow.scale
    weight = narrow.to(torch.float32)
    dense = weight.dequantize()
    weights = make_variants(weight, count)
    denses = [dense.clone() for _ in range(4)]
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int() + 8, 1)
    planes = torch.stack([scales.T, torch.zeros_like(scales.T)], -1)
    packs = [(packed.clone(), planes.clone()) for _ in range(count)]

    peers: dict[str, Any] = {}
    makers: dict[str, Callable[[Tensor, Tensor], Any]] = {
        GGML: functools.partial(ggml.Weights.of_codes, copies=count),
        "ONNX Runtime, int8 inputs": functools.partial(onnx_runtime.Weights, accuracy_level=4),
        "ONNX Runtime, float inputs": functools.partial(onnx_runtime.Weights, accuracy_level=1),
    }
    for name, make in makers.items():
        try:
            peers[name] = make(codes, scales)
        except ImportError as error:
            print(f"{name} is left out: {error}. `tools/dev bench` installs it.")

    def measure(rows: int, used: int, rounds: int) -> chart.Results:
        x = torch.randn(rows, shape[1])
        half = x.bfloat16()
        contestants = {
            "Husk": with_husk(x, weights[:used], options),
            FAST: with_husk(x, weights[:used], {**options, "precision": "fast"}),
            **{n: Contestant(peer.bind(make_inputs(x, used)), used) for n, peer in peers.items()},
            PACKED_OP: with_pytorch(
                lambda pack: torch._weight_int4pack_mm_for_cpu(half, pack[0], GROUP, pack[1]),
                packs[:used],
            ),
            DENSE: with_pytorch(functools.partial(nn.functional.linear, x), denses[:used]),
            "Inductor": with_inductor(x, weights[:1]),
        }
        expected = x.double() @ dense.double().T
        for contestant in contestants.values():
            contestant.expected = expected
        if rows == 1:
            contestants |= make_readers(contestants["Husk"].size, used)
        return race(f"int4 g{GROUP}, {shape[0]} x {shape[1]}, M = {rows}", contestants, rounds)

    one = measure(1, count, 9)
    compare(one, "share of the read bandwidth", READING, "Husk", least=0.85)
    compare(one, "speed over ggml", GGML, "Husk", least=1)
    compare(one, "speed over PyTorch's op", PACKED_OP, "Husk", least=2.5)
    few = measure(16, count // 2, 5)
    compare(few, "speed over dense float32", DENSE, "Husk", least=2)
    compare(few, "speed over ggml", GGML, "Husk", least=1)
    many = measure(256, 1, 5)
    compare(many, "speed over dense float32", DENSE, "Husk", least=1)
    compare(many, 'speed over ggml, with "fast"', GGML, FAST, least=1)
    return {"1 row": one, "16 rows": few, "256 rows": many}


def measure_formats(shape: tuple[int, int], options: Mapping[str, Any]) -> None:
    """One row, with Husk's kernels for several formats."""
    count = -(-ELEMENTS // (shape[0] * shape[1]))
    x = torch.randn(1, shape[1], dtype=torch.bfloat16)
    own = runpy.run_path(str(ROOT / "test" / "python" / "formats.py"))["FORMATS"]

    def enter(config: Any, dtype: torch.dtype = x.dtype, copies: int = count) -> Contestant:
        weight: Any = quantize(shape, config, dtype)
        contestant = with_husk(x.to(dtype), make_variants(weight, copies), options)
        dense = weight.get_original_weight() if config is ao.to_nf4 else weight.dequantize()
        contestant.expected = x.double() @ dense.double().T
        return contestant

    title = f"{shape[0]} x {shape[1]}, one bfloat16 row"
    contestants = {
        "int4": enter(intx(4)),
        "NF4": enter(ao.to_nf4),
        "NF4, float32": enter(ao.to_nf4, torch.float32),
        **{name: enter(own[name]) for name in ("gptq_int4", "awq_int4", "codebook4", "ternary")},
        **{f"int{bits}": enter(intx(bits)) for bits in (2, 3)},
    }
    results = race(f"Narrow formats, {title}", contestants, 9)
    for name in ("NF4", "NF4, float32"):
        compare(results, f"time of {name} over int4", name, "int4", most=1.2)
    for name, base in (("gptq_int4", "int4"), ("awq_int4", "int4"), ("ternary", "int2")):
        compare(results, f"time of {name} over {base}", name, base, most=1.1)

    int8, count = ao.Int8WeightOnlyConfig(), count // 2
    weight = quantize(shape, int8)
    contestants = {
        "int8": enter(int8, copies=count),
        "int8_function": enter(own["int8_function"], copies=count),
        "int6": enter(intx(6), copies=count),
        "float8": enter(ao.Float8WeightOnlyConfig(), copies=count),
        "int8 under Inductor": with_inductor(x, [weight.clone() for _ in range(count)]),
    }
    contestants |= make_readers(contestants["int8"].size, count)
    results = race(f"Wide formats, {title}", contestants, 9)
    compare(results, "int8's share of the read bandwidth", READING, "int8", least=0.85)
    compare(results, "int8's speed over Inductor", "int8 under Inductor", "int8", least=1)
    compare(results, "time of int8_function over int8", "int8_function", "int8", most=1.1)
    compare(results, "time of float8 over int8", "float8", "int8", most=1.2)


def run(options: Mapping[str, Any]) -> None:
    torch.manual_seed(0)
    panels = []
    for shape in SHAPES:
        panels.append(measure_int4(shape, options))
        measure_formats(shape, options)
        torch._dynamo.reset()
    title = "One product with an int4 weight of {} x {}".format(*SHAPES[0])
    try:
        chart.draw(panels[0], f"{title}, on {torch.get_num_threads()} threads", CHART)
        print(f"\nThe chart is in {CHART}")
    except ImportError as error:
        print(f"\nNo chart is drawn: {error}. `tools/dev bench` installs it.")
