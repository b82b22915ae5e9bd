"""Every kind of kernel gives right results, for any format and shape."""

import json

import pytest
import torch

import husk
from cuda_formats import BF16, F16, F32, FP4, LAYOUTS, Coded, tile_packed
from device import DEVICE, IS_REAL, export, make, needs_gpu, randint, randn
from format_trials import check_gradient, check_products
from gguf_files import make_blocks
from libraries import LIBRARIES, quantized
from random_formats import RandomFormat
from random_kinds import KINDS, RandomKind
from support import (
    BOUNDS,
    FORMATS,
    assert_accurate,
    assert_close,
    error_in_norm,
    linear,
    quantized_linear,
)

#: One for each tile, and one that cuBLAS takes.
ROWS = (1, 5, 16, 24, 64, 300)
ODD = (37, 301)
INT4 = range(-8, 8)
#: On a GPU the first has no operator, and the others compile extensions.
_CPU_ONLY = ("int4_opaque", "quanto_int4", "quanto_int2", "quanto_float8")
PORTABLE = [name for name in LIBRARIES if not (IS_REAL and name.startswith(_CPU_ONLY))]


def export_coded(*args, **kwargs):
    model = make(Coded, *args, **kwargs)
    return model, export(model, model.in_features, model.dtype)


def assert_exact_within_bound(program, model, x):
    actual = program(x)
    assert actual.dtype == x.dtype
    assert error_in_norm(actual, model.exact(x)) <= BOUNDS[x.dtype]
    assert not IS_REAL or torch.equal(program(x), actual)


@pytest.mark.parametrize("name", PORTABLE)
def test_libraries(name):
    quantize, dtype, _ = LIBRARIES[name]
    model = make(quantized, quantize, dtype)
    program = export(model, 256, dtype)
    for rows in ROWS:
        x = randn(rows, 256, dtype=dtype)
        assert_close(program(x), model(x))


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("name", FORMATS)
def test_subclasses(name, dtype):
    layer = make(quantized_linear, name, dtype=dtype)
    program = export(layer, 256, dtype)
    for rows in ROWS:
        x = randn(rows, 256, dtype=dtype)
        assert_accurate(program(x), layer, x)


@pytest.mark.parametrize("seed", range(16))
def test_random_formats(seed):
    with DEVICE:  # Their decoding makes tensors of its own.
        model = RandomFormat(seed)
        program = export(model, model.in_features, model.dtype)
        for rows in ROWS[1:]:
            x = randn(rows, model.in_features, dtype=model.dtype)
            assert error_in_norm(program(x), model(x, torch.float64)) <= BOUNDS[model.dtype], model


@pytest.mark.parametrize("seed", [*range(2 * len(KINDS)), 41])
def test_random_kinds(seed):
    with DEVICE:
        model = RandomKind(seed)
        check_products(model, DEVICE)
        if seed < len(KINDS):
            check_gradient(model, DEVICE)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "IQ2_XS", "IQ3_S", "MXFP4"])
def test_two_levels_and_books(kind):
    blocks = torch.from_numpy(make_blocks(kind, 136, 1024))
    layer = linear(husk.formats.GGUFTensor.from_blocks(blocks, kind, BF16)).to(DEVICE)
    program = export(layer, 1024, BF16)
    for rows in ROWS:
        x = randn(rows, 1024, dtype=BF16)
        assert_accurate(program(x), layer, x)


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name):
    model, program = export_coded(ODD, *LAYOUTS[name])
    assert program.report().fused[0].kernel.endswith(name)
    for rows in (0, 3, *ROWS):
        x = randn(rows, model.in_features, dtype=model.dtype)
        if rows:
            assert_exact_within_bound(program, model, x)
        else:
            assert program(x).shape == (0, ODD[0])

    indices = torch.tensor([[0, 36, 5], [6, 7, 31]], device=DEVICE)
    lookup = husk.export(model, (indices,))
    assert [product.kind for product in lookup.report().fused] == ["embedding"]
    assert_close(lookup(indices), model(indices))


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (17, 5), (131, 136), (33, 1031), (260, 640)])
def test_shapes_that_no_tile_divides(shape, dtype):
    model, program = export_coded(shape, dtype, INT4, 32, (dtype, None, None))
    for rows in (5, 33, 129):
        assert_exact_within_bound(program, model, randn(rows, shape[1], dtype=dtype))


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize(
    ("levels", "group", "planes"),
    [
        (INT4, 128, (F32, None, None)),
        (range(8), 32, (F32, F32, F32)),
        (range(-128, 128), 0, (F32, None, None)),
        (FP4, 16, (F32, None, None)),
    ],
)
def test_exact_sums_give_exact_bits(levels, group, planes, dtype):
    model, program = export_coded((45, 520), dtype, levels, group, planes, is_exact=True)
    for rows in ROWS:
        x = randint(-2, 3, (rows, 520)).to(dtype)
        assert torch.equal(program(x), model.exact(x).to(dtype))


@pytest.mark.parametrize("outputs", [37, 40])
def test_integer_products_are_exact(outputs):
    codes = randint(-128, 128, (1100, outputs), dtype=torch.int8)
    codes[:, 0] = -128
    layer = linear(codes)
    program = export(lambda x: torch._int_mm(x, layer.weight), 1100, torch.int8)
    for rows in (2, 37, 130):
        x = randint(-128, 128, (rows, 1100), dtype=torch.int8)
        x[0] = -128
        assert torch.equal(program(x), (x.double() @ codes.double()).int())


@pytest.mark.parametrize("dtype", BOUNDS)
def test_inputs_of_any_layout(dtype):
    model, program = export_coded((32, 128), dtype, INT4, 32, (dtype, None, None))
    data = randn(5 * 256 + 1, dtype=dtype)
    for x in (data[1:641].view(5, 128), data[:640].view(128, 5).T, data[:128].expand(3, -1)):
        assert_exact_within_bound(program, model, x)
    for x in (data[:768].view(2, 3, 128), data[:128]):
        assert_exact_within_bound(husk.export(model, (x,)), model, x)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("has_offset", [False, True])
def test_outliers_and_non_finite_values(has_offset, dtype):
    planes = dtype, torch.int8, dtype if has_offset else None
    model, program = export_coded((32, 256), dtype, range(16), 32, planes)
    if not has_offset:  # The outliers meet weights of zero.
        model.codes[:, ::32] = model.zero
    x = randn(4, 256, dtype=dtype)
    x[:, ::32] *= 3000
    assert_exact_within_bound(program, model, x)
    x[:3, 100] = torch.tensor([float("nan"), float("inf"), float("-inf")])
    actual, expected = program(x)[:3], model.exact(x).to(dtype)[:3]
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_table_beyond_float16(unit):
    model, program = export_coded((32, 128), F16, torch.tensor(FP4) * unit, 32, (F32, None, None))
    assert_exact_within_bound(program, model, randn(3, 128, dtype=F16))


@pytest.mark.short
def test_pytorchs_own_int4_layout():
    layer, dense = make(tile_packed, 43, 1100, 128)
    program = export(layer, 1100, BF16)
    for rows in ROWS:
        x = randn(rows, 1100, dtype=BF16)
        assert error_in_norm(program(x), x.double() @ dense.T + layer.bias) <= BOUNDS[BF16]


@pytest.mark.parametrize(("tile", "stages", "splits"), [(8, 2, 5), (16, 8, 1), (64, 3, 200)])
def test_any_schedule_of_a_table(tile, stages, splits, tmp_path, monkeypatch):
    line = {"codes": "int4", "outputs": 150, "inputs": 1160, "rows": 70}
    line |= {"tile": tile, "stages": stages, "splits": splits}
    monkeypatch.setenv("HUSK_GPU_TUNING", str(table := tmp_path / "a table.json"))
    table.write_text(json.dumps({"schedules": [line]}), encoding="utf-8-sig")
    model, program = export_coded((150, 1160), BF16, INT4, 128, (BF16, None, None))
    assert program.report().fused[0].kernel.startswith(f"multiply{tile}x{stages}_")
    for rows in (1, 70, 71):
        assert_exact_within_bound(program, model, randn(rows, 1160, dtype=BF16))

    table.write_text(json.dumps({"schedules": [line | {"tile": 7}]}))
    with pytest.raises(husk.CompileError, match=r"a table.json.*expected 8, .*schedules\[0\].tile"):
        export(model, 1160, BF16)


@needs_gpu
@pytest.mark.parametrize("shape", [(1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)])
@pytest.mark.parametrize(("levels", "group"), [(INT4, 128), (FP4, 64), (range(-128, 128), 0)])
def test_the_sizes_of_a_real_model(levels, group, shape):
    model, program = export_coded(shape, BF16, levels, group, (BF16, None, None))
    for rows in (1, 16, 17, 33, 100, 200, 600):
        assert_exact_within_bound(program, model, randn(rows, shape[1], dtype=BF16))


@needs_gpu
@pytest.mark.parametrize("rows", [1, 40])
def test_a_chain_of_products_in_one_graph(rows):
    """Each kernel starts while the one before it still writes its input."""
    layers = [make(quantized_linear, "gptq_int4", 2048, 2048, BF16, bias=False) for _ in range(6)]
    for layer in layers:
        layer.weight.scale.div_(45)
    fast, x = husk.jit(torch.nn.Sequential(*layers)), randn(rows, 2048, dtype=BF16)
    fast(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fast(x)
    steps = list(map(husk.jit, layers))
    for _ in range(30):
        expected = x.normal_()
        for step in steps:
            expected = step(expected)
            torch.cuda.synchronize()
        graph.replay()
        assert torch.equal(result, expected)
