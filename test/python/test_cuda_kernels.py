"""The shipped PTX, in the simulator: right results, and the intended work."""

import re

import pytest
import torch

import husk
from cuda_formats import BF16, F16, F32, FP4, LAYOUTS, Coded, edited_ptx
from husk._native import native
from husk.testing import SimulationError, profile, simulate
from libraries import LIBRARIES, quantized
from random_formats import RandomFormat
from support import (
    ANY_ROWS,
    BOUNDS,
    FORMATS,
    assert_accurate,
    assert_close,
    error_in_norm,
    linear,
    quantized_linear,
)

#: One in each tier of kernels.
ROWS = (1, 5, 16, 64, 200)
ODD = (37, 301)
INT4 = range(-8, 8)


def export(model, inputs, dtype, target="cuda:sm_90"):
    example = torch.zeros(2, inputs, dtype=dtype)
    program = husk.export(model, (example,), dynamic_shapes=ANY_ROWS, target=target)
    assert len(program.report().fused) == 1, program.report()
    return program


def export_coded(*args, **kwargs):
    model = Coded(*args, **kwargs)
    return model, export(model, model.in_features, model.dtype)


def assert_exact_within_bound(program, model, x):
    actual = simulate(program, x)
    assert actual.dtype == x.dtype
    assert error_in_norm(actual, model.exact(x)) <= BOUNDS[x.dtype]


@pytest.mark.parametrize("name", LIBRARIES)
def test_libraries(name):
    quantize, dtype, _ = LIBRARIES[name]
    model = quantized(quantize, dtype)
    program = export(model, 256, dtype)
    for rows in ROWS:
        x = torch.randn(rows, 256, dtype=dtype)
        assert_close(simulate(program, x), model(x))


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("name", FORMATS)
def test_subclasses(name, dtype):
    layer = quantized_linear(name, dtype=dtype)
    program = export(layer, 256, dtype)
    for rows in ROWS:
        x = torch.randn(rows, 256, dtype=dtype)
        assert_accurate(simulate(program, x), layer, x)


@pytest.mark.parametrize("seed", range(16))
def test_random_formats(seed):
    model = RandomFormat(seed)
    program = export(model, model.in_features, model.dtype)
    for rows in ROWS[1:]:
        x = torch.randn(rows, model.in_features, dtype=model.dtype)
        error = error_in_norm(simulate(program, x), model(x, torch.float64))
        assert error <= BOUNDS[model.dtype], model


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name):
    model, program = export_coded(ODD, *LAYOUTS[name])
    assert program.report().fused[0].kernel.endswith(name)
    for rows in (0, 3, *ROWS):
        x = torch.randn(rows, model.in_features, dtype=model.dtype)
        if rows:
            assert_exact_within_bound(program, model, x)
        else:
            assert simulate(program, x).shape == (0, ODD[0])

    indices = torch.tensor([[0, 36, 5], [6, 7, 31]])
    lookup = husk.export(model, (indices,), target="cuda:sm_80")
    assert [product.kind for product in lookup.report().fused] == ["embedding"]
    assert_close(simulate(lookup, indices), model(indices))


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (17, 5), (131, 136), (33, 1031), (260, 640)])
def test_shapes_that_no_tile_divides(shape, dtype):
    model, program = export_coded(shape, dtype, INT4, 32, (dtype, None, None))
    for rows in (5, 33, 129):
        assert_exact_within_bound(program, model, torch.randn(rows, shape[1], dtype=dtype))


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
        x = torch.randint(-2, 3, (rows, 520)).to(dtype)
        assert torch.equal(simulate(program, x), model.exact(x).to(dtype))


@pytest.mark.parametrize("outputs", [37, 40])
def test_integer_products_are_exact(outputs):
    codes = torch.randint(-128, 128, (1100, outputs), dtype=torch.int8)
    codes[:, 0] = -128
    layer = linear(codes)
    program = export(lambda x: torch._int_mm(x, layer.weight), 1100, torch.int8)
    for rows in (2, 37, 130):
        x = torch.randint(-128, 128, (rows, 1100), dtype=torch.int8)
        x[0] = -128
        assert torch.equal(simulate(program, x), x.int() @ codes.int())


@pytest.mark.parametrize("dtype", BOUNDS)
def test_inputs_of_any_layout(dtype):
    model, program = export_coded((32, 128), dtype, INT4, 32, (dtype, None, None))
    data = torch.randn(5 * 256 + 1, dtype=dtype)
    for x in (data[1:641].view(5, 128), data[:640].view(128, 5).T, data[:128].expand(3, -1)):
        assert_exact_within_bound(program, model, x)
    for x in (data[:768].view(2, 3, 128), data[:128]):
        assert_exact_within_bound(husk.export(model, (x,), target="cuda:sm_90"), model, x)


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("has_offset", [False, True])
def test_outliers_and_non_finite_values(has_offset, dtype):
    planes = dtype, torch.int8, dtype if has_offset else None
    model, program = export_coded((32, 256), dtype, range(16), 32, planes)
    if not has_offset:  # The outliers meet weights of zero.
        model.codes[:, ::32] = model.zero
    x = torch.randn(4, 256, dtype=dtype)
    x[:, ::32] *= 3000
    assert_exact_within_bound(program, model, x)
    x[:3, 100] = torch.tensor([float("nan"), float("inf"), float("-inf")])
    actual, expected = simulate(program, x)[:3], model.exact(x).to(dtype)[:3]
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_table_beyond_float16(unit):
    model, program = export_coded((32, 128), F16, torch.tensor(FP4) * unit, 32, (F32, None, None))
    assert_exact_within_bound(program, model, torch.randn(3, 128, dtype=F16))


def test_the_split_of_k_fills_the_chip_and_is_deterministic():
    _, program = export_coded((256, 2048), F16, INT4, 128, (F16, None, None))
    x = torch.randn(8, 2048, dtype=F16)
    whole, (multiply, reduce) = profile(program, x)
    assert (multiply.grid, reduce.kernel) == ((1, 2, 8), "reduce_f16")
    # Blocks and threads run in another order, and the row has no neighbours.
    assert torch.equal(profile(program, x[:2])[0], whole[:2])

    large = Coded((4096, 4096), F16, INT4, 128, (F16, None, None))
    text = husk.export(large, (x.new_zeros(1, 4096),), target="cuda:sm_90").mlir("kernels")
    grid = re.search(r"@multiply\w+\(.*\) grid\(%\w+, %c(\d+)\w+, %c(\d+)", text)
    assert int(grid[1]) * int(grid[2]) >= 2 * 132


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90"])
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("extra", ["", "zero", "offset"])
def test_the_work_for_int4(extra, dtype, rows, target):
    planes = dtype, torch.int8 if extra == "zero" else None, dtype if extra == "offset" else None
    outputs, instructions = 128, []
    for inputs in (256, 384):
        model = Coded((outputs, inputs), dtype, INT4, 128, planes)
        x = torch.randn(rows, inputs, dtype=dtype)
        program = husk.export(model, (x,), target=target)
        _, (launch,) = profile(program, x)
        instructions.append(launch.instructions)
        assert launch.bank_conflicts == 0

    # Besides the bias, there is one read of the packed weight and one of the input.
    report, lines = program.report(), program.assembly()[launch.kernel].splitlines()
    assert report.packed_bytes * 8 == report.fused[0].bits * outputs * inputs
    copies = [count for count in launch.counts if count.opcode.startswith("cp.async.cg")]
    assert all(re.search(r"\], 16[,;]", lines[count.line - 1]) for count in copies)
    assert sum(count.global_bytes_read for count in copies) == report.packed_bytes + x.nbytes
    assert launch.global_bytes_read == report.packed_bytes + x.nbytes + rows * model.bias.nbytes

    # One more tile is one more round of the main loop, with its copies.
    assert 1.5 < (instructions[1] - instructions[0]) / (outputs * 128) <= 3


def run_edited(pattern, replacement, count=0):
    """A product of five tiles in one block, so that stages are used again."""
    model, x = Coded((128, 640), F16, INT4, 128, (F16, None, None)), torch.randn(200, 640).half()
    with edited_ptx(pattern, replacement, count):
        program = husk.export(model, (x[:16],), target="cuda:sm_90")
        return profile(program, x[:16])


@pytest.mark.parametrize(
    ("pattern", "replacement", "fault"),
    [
        (r"bar\.sync\s+0;", "", "race|before any write|missing wait"),
        (r"cp\.async\.wait_group\s+\d;", "", "missing wait"),
        (r"cp\.async\.wait_group\s+2;", "cp.async.wait_group 3;", "missing wait"),
    ],
)
def test_a_missing_barrier_or_wait_is_caught(pattern, replacement, fault):
    with pytest.raises(SimulationError, match=fault):
        run_edited(pattern, replacement)


def test_a_broken_swizzle_is_caught():
    # The only exclusive ors are those of the swizzle.
    without = r"xor\.b32\s+(%\w+), (%\w+), %\w+;", r"mov.b32 \1, \2;"
    with pytest.warns(husk.HuskWarning, match="differs from the unfused"):
        run_edited(*without, count=1)


def simulate_gradient(program, tangent, inputs):
    """The gradient of the input, and the kernels that gave it."""
    x = torch.zeros(len(tangent), inputs, dtype=tangent.dtype, requires_grad=True)
    driver = native.SimulatedDriver(0)
    with torch.enable_grad():
        result = program._simulate(driver, (x,), {})
    before = len(driver.records())
    return torch.autograd.grad(result, x, tangent)[0], driver.records()[before:]


@pytest.mark.parametrize("name", LAYOUTS)
def test_transposed_products(name):
    model, program = export_coded((165, 141), *LAYOUTS[name])
    for rows in (3, 70, 130):
        tangent = torch.randn(rows, 165, dtype=model.dtype)
        actual, launches = simulate_gradient(program, tangent, 141)
        exact = tangent.double() @ model.dequantize().double()
        assert error_in_norm(actual, exact) <= BOUNDS[model.dtype]
        kernel, _, counts = launches[-1]
        assert kernel.startswith(("transposed", "decode") if rows > 32 else "transposed")
        assert model.dtype == F32 or not sum(row[-1] for row in counts), "bank conflicts"


@pytest.mark.parametrize("name", ["nf4_bfloat16", "int8", "quanto_int4"])
def test_gradients_of_libraries(name):
    quantize, dtype, _ = LIBRARIES[name]
    model = quantized(quantize, dtype).requires_grad_(False)
    program, x = export(model, 256, dtype), torch.randn(5, 256, dtype=dtype, requires_grad=True)
    with torch.enable_grad():
        actual, expected = (
            torch.autograd.grad(result.square().sum(), x)[0]
            for result in (simulate(program, x), model(x))
        )
    assert_close(actual, expected)
