"""Weights beyond one table with a scale are fused: levels, books, sums, curves and the rest."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchao import quantization as ao

import husk
from format_trials import check_gradient, check_in_linalg, check_products
from gguf_files import make_blocks
from libraries import configured, quantized
from random_kinds import KINDS, RandomKind
from support import ANY_ROWS, BOUNDS, PROCESSORS, assert_close, error_in_norm, host_has, linear

EACH = range(len(KINDS))


@pytest.mark.parametrize("seed", [*range(3 * len(KINDS)), 65, 105])
def test_random_kinds(seed):
    check_products(RandomKind(seed))


@pytest.mark.parametrize("seed", EACH)
def test_gradients(seed):
    check_gradient(RandomKind(30 + seed))


@pytest.mark.parametrize("seed", EACH)
def test_linalg_agrees(seed):
    check_in_linalg(RandomKind(seed, (24, 128)))


@pytest.mark.parametrize("seed", EACH)
def test_no_call_makes_a_tensor_of_the_weights_size(seed):
    model = RandomKind(40 + seed, (512, 384))
    x = torch.randn(3, 384, dtype=model.dtype)
    program = husk.export(model, (x,))

    def find_largest(function):
        with torch.profiler.profile(profile_memory=True) as profile:
            function(x)
        return max(event.cpu_memory_usage for event in profile.events())

    program(x)
    assert find_largest(program) < 512 * 384 // 4 < find_largest(model)


@pytest.mark.parametrize("seed", EACH)
def test_saved(seed, tmp_path):
    model = RandomKind(50 + seed)
    x = torch.randn(4, model.in_features, dtype=model.dtype)
    husk.export(model, (x,), dynamic_shapes=ANY_ROWS).save(tmp_path / "m.husk")
    for own in (x, x[:1]):
        actual = husk.load(tmp_path / "m.husk")(own)
        assert error_in_norm(actual, model(own, torch.float64)) <= BOUNDS[model.dtype]


@pytest.mark.parametrize("cpu", ["x86-64", "haswell"])
def test_older_processors(cpu):
    if not host_has(*PROCESSORS[cpu]):
        pytest.skip("this processor can't run that one's code")
    kinds = "Q4_K", "Q3_K", "IQ2_XS", "IQ3_S", "NVFP4", "MXFP4"
    blocks = {kind: torch.from_numpy(make_blocks(kind, 72, 1024)) for kind in kinds}
    models = [linear(husk.formats.GGUFTensor.from_blocks(own, k)) for k, own in blocks.items()]
    for model in [*models, RandomKind(1), RandomKind(4), RandomKind(8)]:
        fast = husk.jit(model, options={"cpu": cpu})
        for x in (torch.randn(1, model.in_features), torch.randn(5, model.in_features)):
            assert_close(fast(x), model(x))


@pytest.mark.parametrize(
    ("seed", "words"),
    [
        (0, "scaled in f16 per"),
        (1, "decoded in tiles from its own tensors"),
        (3, "beside a correction"),
        (4, "sparse correction"),
        (5, "one of several factors"),
        (6, "it is not packed, since its codes take more than 256 values.*only multiply by scales"),
    ],
)
def test_explain_says_which_way(seed, words):
    model = RandomKind(seed)
    x = torch.randn(2, model.in_features, dtype=model.dtype)
    assert re.search(words, str(husk.explain(model, x)))


class Curved(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Buffer(torch.randint(1000, (37, 50), dtype=torch.int16))
        self.table = nn.Buffer(torch.randn(1000))
        self.scale = nn.Buffer(torch.rand(37, 1))

    def dequantize(self):
        return (self.table[self.codes.long()] * self.scale).sinh()

    def forward(self, x):
        return F.linear(x, self.dequantize()) if x.is_floating_point() else self.dequantize()[x]


@pytest.mark.parametrize("x", [torch.randn(1, 50), torch.randn(2, 9, 50), torch.tensor([[3, -1]])])
def test_a_decoded_weight_is_read_anew_and_checked(x):
    model = Curved()
    fast = husk.jit(model)
    assert_close(fast(x), model(x))
    report = husk.explain(model, x)
    assert len(report.fused) == 1 and report.packed_bytes == 0
    model.codes.numpy()[3] = -7
    assert_close(fast(x), model(x))
    model.codes[3, 49] = 1000
    with pytest.raises(IndexError, match="1000 is out of bounds"):
        fast(x)


MOVES = {
    "flip": lambda w: w.flip(0, 1),
    "roll": lambda w: w.roll((3, -40), (0, 1)),
    "pad": lambda w: F.pad(w[2:, 5:-8], (9, 4, 0, 2), value=0.5),
    "unfold": lambda w: w.unfold(1, 8, 4).flatten(1)[:, :256],
    "tiles": lambda w: w.view(4, 8, 16, 16).permute(2, 0, 3, 1).reshape(32, 256),
    "parts": lambda w: torch.cat([w[:, 200:], w[:, :100].repeat(1, 2)], 1),
}


@pytest.mark.parametrize("name", MOVES)
def test_views_of_a_decoded_weight(name):
    layer = linear(torch.randint(256, (32, 128), dtype=torch.uint8))
    layer.scale = nn.Buffer(torch.rand(32, 8, 1))

    def product(x, layer):
        codes = torch.stack([layer.weight & 15, layer.weight >> 4], -1).view(32, 8, 32)
        return F.linear(x, MOVES[name]((codes * layer.scale).sin().flatten(1)))

    for x in (torch.randn(1, 256), torch.randn(7, 256)):
        program = husk.export(product, (x, layer))
        assert_close(program(x, layer), product(x, layer))
        assert "decoded" in program.report().fused[0].format


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_rowwise", [False, True])
def test_scaled_mm(dtype, is_rowwise):
    layer = linear(torch.randn(48, 64).to(torch.float8_e4m3fn))
    layer.scale = nn.Buffer(torch.rand((1, 48) if is_rowwise else ()) + 0.5)

    def product(x, layer):
        scale = (x.abs().amax(1, keepdim=True) if is_rowwise else x.abs().max()) / 448
        codes = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return torch._scaled_mm(codes, layer.weight.T, scale, layer.scale, out_dtype=dtype)

    x = torch.randn(16, 64)
    assert_close(husk.jit(product)(x, layer), product(x, layer))
    report = husk.explain(product, x, layer)
    assert len(report.fused) == 1 and "aten::clamp" not in report.library_ops


@pytest.mark.parametrize("place", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2])
def test_quantizing_gives_eagers_codes(dtype, place):
    most = 127 if dtype == torch.int8 else torch.finfo(dtype).max

    def quantize(x):
        scaled = x / (torch.maximum(x.amax(1, keepdim=True), -x.amin(1, keepdim=True)) / most / 2)
        return (scaled.round() if dtype == torch.int8 else scaled).clamp(-most, most).to(dtype)

    x = torch.randn(6, 300) * torch.logspace(-8, 0, 300)
    x[1] = torch.arange(300) - 45.0  # Every other one is a tie.
    program = husk.export(quantize, (x,), target=place)
    actual = program(x) if place == "cpu" else husk.testing.simulate(program, x)
    assert actual.view(torch.uint8).equal(quantize(x).view(torch.uint8))
    assert not program.report().library_ops


def test_a_fused_clamp_keeps_zeros_and_nans():
    def invert(x):
        return 1 / (x * 2).clamp(0, 1).round()

    x = torch.tensor([-0.0, 0.0, -3, 0.1, 0.25, 7, torch.nan, torch.inf]).repeat(2, 4)
    program = husk.export(invert, (x,))
    torch.testing.assert_close(program(x), invert(x), equal_nan=True)
    assert not program.report().library_ops


def test_torchaos_activations_are_quantized_by_kernels():
    model = quantized(configured(ao.Int8DynamicActivationInt8WeightConfig()), torch.float32)
    report = husk.explain(model, torch.randn(3, 256))
    wide = {"aten::amax", "aten::amin", "aten::round", "aten::add.Tensor"}
    assert len(report.fused) == 1 and wide.isdisjoint(report.library_ops), report.library_ops
