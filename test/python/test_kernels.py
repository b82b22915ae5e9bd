"""The generated kernels meet the accuracy contract, on every path through the generator."""

import pytest
import torch

import formats
import husk
from support import (
    BOUNDS,
    Affine,
    assert_accurate,
    error_in_norm,
    exact_product,
    host_has,
    linear,
)

ROWS = {"input": {0: torch.export.Dim.AUTO}}

CODES = {
    "int4": {"low": -8, "high": 7, "group": 32},
    "uint4_zero": {"low": 0, "high": 15, "group": 128, "zero": True},
    "uint4_offset": {"low": 0, "high": 15, "group": 20, "offset": True},
    "int4_row": {"low": -8, "high": 7},
    "int2": {"low": -2, "high": 1, "group": 16, "zero": True},
    "uint5": {"low": 0, "high": 31, "group": 200, "offset": True},
    "int8_row": {"low": -128, "high": 127},
    "uint8_all": {"low": 0, "high": 255, "group": 48, "zero": True, "offset": True},
}


def compile_fused(layer, dtype=torch.float32, **options):
    example = torch.randn(2, layer.in_features, dtype=dtype)
    program = husk.export(layer, (example,), dynamic_shapes=ROWS, options=options)
    assert len(program.report().fused) == 1, program.report()
    return program


@pytest.mark.parametrize("codes", CODES)
def test_integer_codes(codes):
    layer = linear(Affine.random((83, 301), **CODES[codes]), torch.randn(83))
    program = compile_fused(layer)
    for rows in (1, 2, 3, 7, 16, 37):
        x = torch.randn(rows, 301)
        assert_accurate(program(x), layer, x)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (17, 5), (15, 33), (33, 1031), (49, 64)])
def test_shapes_that_no_tile_divides(shape, dtype):
    weight = Affine.random(shape, -8, 7, group=32, dtype=dtype)
    layer = linear(weight, torch.randn(shape[0], dtype=dtype))
    program = compile_fused(layer, dtype)
    for rows in (1, 5, 256):
        x = torch.randn(rows, shape[1], dtype=dtype)
        assert_accurate(program(x), layer, x)


@pytest.fixture(params=["int4", "uint4_zero", "int8_row"])
def layer(request):
    return linear(Affine.random((48, 256), **CODES[request.param]))


def test_empty_and_strided_inputs(layer):
    program = compile_fused(layer)
    assert program(torch.empty(0, 256)).shape == (0, 48)
    for x in (torch.randn(256, 5).T, torch.randn(5, 512)[:, ::2], torch.randn(256).expand(3, -1)):
        assert_accurate(program(x), layer, x)


def test_heavy_tails(layer):
    program = compile_fused(layer)
    outliers = torch.randn(9, 256)
    outliers[:, ::32] *= 300
    # Where the outliers meet weights of zero, the small values are the whole result.
    layer.weight.codes[:, ::32] = layer.weight.zero.repeat_interleave(layer.weight.group // 32, 1)
    cauchy = torch.empty(9, 256).cauchy_()
    mixed = torch.randn(9, 256)
    mixed[:, ::32] *= torch.logspace(0, 16, 9)[:, None]
    for x in (
        outliers,
        outliers[:1],
        mixed,
        *mixed.split(1),
        cauchy,
        torch.randn(3, 256) * 1e-35,
        cauchy * 1e30,
    ):
        assert_accurate(program(x), layer, x)


def test_extreme_codes_do_not_overflow(layer):
    program = compile_fused(layer)
    for code in (int(layer.weight.codes.min()), int(layer.weight.codes.max())):
        layer.weight.codes[:40] = code
        for value in (1.0, -1.0):
            x = torch.full((2, 256), value)
            assert_accurate(program(x), layer, x)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
def test_non_finite_values_propagate(layer, value):
    x = torch.randn(3, 256)
    x[1, 100] = value
    expected = exact_product(layer, x).float()
    torch.testing.assert_close(compile_fused(layer)(x), expected, atol=1e-3, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("spread", [1, 1000])
def test_tables_at_their_extremes(spread, dtype):
    weight = formats.FORMATS["codebook4"](torch.randn(48, 256, dtype=dtype))
    weight.table[-1] *= spread
    weight.packed[0] = 0xFF
    # In the other rows the largest entry is rare.
    weight.packed[1:, 1:] &= 0x77
    layer = linear(weight)
    program = compile_fused(layer, dtype)
    for x in (torch.ones(1, 256), torch.full((5, 256), -0.1), torch.randn(1, 256)):
        assert_accurate(program(x.to(dtype) / 16), layer, x.to(dtype) / 16)


def test_precisions():
    layer = linear(Affine.random((64, 512), **CODES["int4"]))
    x = torch.randn(5, 512)
    errors = {
        precision: error_in_norm(
            compile_fused(layer, precision=precision)(x), exact_product(layer, x)
        )
        for precision in ("exact", "default", "fast")
    }
    assert errors["exact"] < 1e-6 < errors["default"] < 1e-4 < errors["fast"] < 1e-2


def test_threads_do_not_change_the_result():
    layer = linear(Affine.random((1000, 512), **CODES["int4"]))
    program, x, threads = compile_fused(layer), torch.randn(1, 512), torch.get_num_threads()
    try:
        results = [torch.set_num_threads(count) or program(x) for count in (1, 2, 5)]
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results[1:])


@pytest.mark.skipif(not host_has("avx2"), reason="needs x86")
def test_assembly_is_vectorized():
    layer = linear(Affine.random((64, 256), **CODES["int4"]))
    kernels = compile_fused(layer, cpu="haswell").assembly()
    (multiply,) = (text for name, text in kernels.items() if name.startswith("multiply"))
    assert "vpmaddubsw" in multiply
    assert "ymm" in multiply


@pytest.mark.parametrize("outlier", [1e3, 1e6])
@pytest.mark.parametrize("zero", [0, 8])
@pytest.mark.parametrize("rows", [1, 5])
def test_many_outliers_meet_a_pruned_layers_zeros(rows, zero, outlier):
    is_dead = torch.arange(256) % 64 >= 8
    codes = (torch.randint(-8, 8, (300, 256)).masked_fill(is_dead, 0) + zero).to(torch.int8)
    codes[-1, -1] += 1  # That column counts, though only in the last row.
    scale, x = torch.rand(300, 1), torch.where(is_dead, outlier, torch.randn(rows, 256))
    x[:, -1] = 1

    def product(x):
        return x @ ((codes.to(x.dtype) - zero) * scale).T

    program = husk.export(product, (x,))
    assert len(program.report().fused) == 1
    assert error_in_norm(program(x), product(x.double())) <= BOUNDS[torch.float32]
    x[0, 9] = float("inf")
    assert program(x)[0].isnan().all()


@pytest.mark.parametrize("limit", [8, 128])
@pytest.mark.parametrize("rows", [1, 5])
def test_many_outliers_meet_columns_that_are_nearly_zeros(rows, limit):
    is_weak = torch.arange(256) % 32 >= 8
    codes = torch.randint(-limit, limit, (4096, 256), dtype=torch.int8).masked_fill(is_weak, 0)
    codes[torch.randint(4096, (192,)), is_weak] = 1
    scale, x = torch.rand(4096, 1) + 1, torch.randn(rows, 256) * torch.where(is_weak, 1e4, 1)

    def product(x):
        return x @ (codes.to(x.dtype) * scale).T

    program = husk.export(product, (x,))
    assert len(program.report().fused) == 1
    assert error_in_norm(program(x), product(x.double())) <= BOUNDS[torch.float32]


@pytest.mark.parametrize("weakness", [0, 0.02, 0.1, 0.3, 0.6, 1])
@pytest.mark.parametrize("outputs", [256, 1500])
def test_an_outlier_is_judged_by_the_weights_that_it_meets(outputs, weakness):
    codes, scale = torch.randint(-127, 128, (outputs, 256)), torch.rand(outputs, 8, 1) + 0.5
    codes = (codes * torch.where(torch.arange(256) % 128 == 5, weakness, 1)).to(torch.int8)

    def product(x):
        return x @ (codes.to(x.dtype).view(-1, 8, 32) * scale).flatten(1).T

    x = torch.randn(40, 256)
    x[:, 5] = torch.logspace(0, 5, 40)
    program = husk.export(product, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    assert any(name.startswith("weigh_") for name in program.assembly())
    for result in program(x), torch.cat([*map(program, x.split(1))]):
        assert max(map(error_in_norm, result, product(x.double()))) <= BOUNDS[torch.float32]


def cancel(codes, x):
    codes[:, 4], x[:, 3], x[:, 4] = codes[:, 3], 300, -300


def centre(codes, x):
    codes[:, 1::2] = 15 - codes[:, ::2]
    x += 100


def meet_a_small_weight(codes, x):
    codes[:, 3], x[:, 3] = 8, 1e5


def spoil_a_part(codes, x):
    codes[32:48, :40], x[-1, :40] = 8, 1e3 + x[-1, :40] * 100
    codes[:32], codes[48:] = 8, 8


@pytest.mark.parametrize("rows", [1, 4, 133])
@pytest.mark.parametrize("form", ["offset", "table"])
@pytest.mark.parametrize("spoil", [cancel, centre, meet_a_small_weight, spoil_a_part])
def test_a_result_that_is_small_beside_its_inputs(spoil, form, rows):
    codes, x = torch.randint(16, (260, 576), dtype=torch.uint8), torch.randn(rows, 576)
    scale, table = torch.rand(260, 1) + 0.5, torch.linspace(-1.5, 1.5, 16).sinh()
    spoil(codes, x)
    if spoil is not centre:
        table[8] = 1e-3
    middle = 7.5 if spoil is centre else 8

    def decode():
        return table[codes.long()] * scale if form == "table" else codes * scale + -middle * scale

    program = husk.export(lambda x: x @ decode().T, (x,))
    assert not program.report().unfused
    assert error_in_norm(program(x), x.double() @ decode().double().T) < BOUNDS[torch.float32]


@pytest.mark.parametrize("kept", [0.05, 1])
def test_ordinary_inputs_stay_with_the_integers(kept):
    codes = torch.randint(-127, 128, (512, 1024), dtype=torch.int8)
    x = torch.randn(64, 1024) * torch.randn(64, 1024) * (torch.rand(64, 1024) < kept)
    exact = (x.double() @ (codes * 0.1).double().T).view(-1, 16)
    result = husk.export(lambda x: x @ (codes * 0.1).T, (x,))(x).view(-1, 16)
    is_in_floats = (result - exact).norm(dim=1) < 1e-6 * exact.norm(dim=1)
    assert is_in_floats.float().mean() < 0.01


@pytest.mark.parametrize("size", [1e-30, 1e38])
@pytest.mark.parametrize("offset", [0, 1e-4])
def test_one_row_of_any_size_meets_float8(size, offset):
    codes = (torch.rand(40, 128) * 448).to(torch.float8_e4m3fn)
    scale, x = (torch.rand(40, 1) + 1) * 1e-6, (torch.rand(1, 128) + 1) * size

    def decode():
        return codes.float() * scale + offset if offset else codes.float() * scale

    program = husk.export(lambda x: x @ decode().T, (x,))
    assert "e4m3" in program.report().fused[0].kernel
    assert error_in_norm(program(x), x.double() @ decode().double().T) < 1e-6
