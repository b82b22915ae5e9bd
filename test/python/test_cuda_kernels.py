"""The shipped PTX does the intended work, as the simulator counts it."""

import re

import pytest
import torch

import husk
from cuda_formats import BF16, F16, LAYOUTS, Coded, edited_ptx
from husk._simulator import SimulatedDriver
from husk.testing import SimulationError, profile
from support import (
    ANY_ROWS,
    assert_close,
)

INT4 = range(-8, 8)


def export(model, inputs, dtype, target="cuda:sm_90"):
    example = torch.zeros(2, inputs, dtype=dtype)
    program = husk.export(model, (example,), dynamic_shapes=ANY_ROWS, target=target)
    assert len(program.report().fused) == 1, program.report()
    return program


def export_coded(*args, **kwargs):
    model = Coded(*args, **kwargs)
    return model, export(model, model.in_features, model.dtype)


def test_the_split_of_k_fills_the_chip_and_is_deterministic():
    _, program = export_coded((256, 2048), F16, INT4, 128, (F16, None, None))
    x = torch.randn(8, 2048, dtype=F16)
    whole, (multiply,) = profile(program, x)
    assert multiply.grid == (1, 2, 8)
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


def test_a_decoded_weight_is_stored_in_whole_vectors():
    _, program = export_coded((130, 256), BF16, INT4, 128, (BF16, None, None))
    _, (launch,) = profile(program, torch.randn(600, 256, dtype=BF16))
    stores = [count for count in launch.counts if count.global_bytes_written]
    assert all(count.global_bytes_written == 16 * count.executed for count in stores)
    assert (launch.global_bytes_written, launch.bank_conflicts) == (130 * 256 * 2, 0)


@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90"])
@pytest.mark.parametrize("rows", [128, 512])
def test_a_weight_is_decoded_once_for_128_rows(rows, target):
    model, x = (
        Coded((128, 256), BF16, INT4, 128, (BF16, None, None)),
        torch.randn(rows, 256, dtype=BF16),
    )
    program = husk.export(model, (x,), target=target)
    result, (launch,) = profile(program, x)
    assert_close(result, model(x))
    assert launch.bank_conflicts == 0
    # Each of these makes two weights.
    decoded = 2 * sum(count.executed for count in launch.counts if count.opcode.startswith("lop3"))
    assert 1 <= decoded / (128 * 256) <= rows / 128
    assert any("wgmma" in count.opcode for count in launch.counts) == (target == "cuda:sm_90")


def test_mma_takes_over_from_a_wrong_wgmma():
    model, x = Coded((40, 128), F16, INT4, 128, (F16, None, None)), torch.randn(70, 128).half()
    with edited_ptx(r", 1, 1, 1, 0;", ", 1, -1, 1, 0;", kind="multiply128"):
        program = husk.export(model, (x,), target="cuda:sm_90")
    with pytest.warns(husk.HuskWarning, match="the CUDA kernel multiply128.* differs"):
        result, (launch,) = profile(program, x)
    assert launch.kernel.startswith("multiply32")
    assert_close(result, model(x))


def test_a_missing_wait_for_wgmma_is_caught():
    model, x = Coded((40, 384), F16, INT4, 128, (F16, None, None)), torch.randn(70, 384).half()
    with edited_ptx(r"wgmma\.wait_group\S* 0;", "", kind="multiply128"):
        program = husk.export(model, (x,), target="cuda:sm_90")
    with pytest.raises(SimulationError, match="a wgmma is still reading"):
        profile(program, x)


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
    driver = SimulatedDriver(0)
    with torch.enable_grad():
        result = program._simulate(driver, (x,), {})
    before = len(driver.records())
    return torch.autograd.grad(result, x, tangent)[0], driver.records()[before:]


@pytest.mark.parametrize("name", [name for name in LAYOUTS if not name.startswith("f32")][::3])
def test_transposed_products_have_no_bank_conflicts(name):
    model, program = export_coded((165, 141), *LAYOUTS[name])
    _, launches = simulate_gradient(program, torch.randn(3, 165, dtype=model.dtype), 141)
    kernel, _, counts = launches[-1]
    assert kernel.startswith("transposed")
    assert not sum(row[-1] for row in counts)
